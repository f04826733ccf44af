"""The kernel that finds each group's best entry, spreading a few long rows over the whole GPU."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.top_k import rows

_LOADS = 4  # Loads in flight in each thread.


def maxima(x: Array, group_size: int, order: rows.KeyOrder, vector: int, interpret: bool) -> Array:
    """The best of every `group_size` entries in each row's body, padded to whole vectors."""
    threads = group_size // vector  # For each group.
    groups = pl.cdiv(x.shape[1], group_size * vector) * vector
    blocks = pl.cdiv(groups * threads, _LOADS * lanes.THREADS)  # For each row.

    def kernel(x: Ref, out: Ref) -> None:
        number, block = lanes.divide(lanes.full(lax.axis_index("block")), blocks)
        row, thread = rows.row(x, number, vector), lanes.thread_idx()
        places = [(block * _LOADS + n) * lanes.THREADS + thread for n in range(_LOADS)]
        loaded = [row.load(p * vector, p < row.length // vector, vector, order) for p in places]
        keys = lanes.reduce(jnp.maximum, list(map(order.best_key, loaded)), threads)
        for place, key in zip(places, keys, strict=True):
            group, lane = lanes.divide(place, threads)
            lanes.store(out, (number, group), [order.bits(key)], (lane == 0) & (group < groups))

    return lanes.launch(
        kernel,
        [x],
        jax.ShapeDtypeStruct((x.shape[0], groups), x.dtype),
        grid={"block": x.shape[0] * blocks},
        name="top_k_maxima",
        interpret=interpret,
    )
