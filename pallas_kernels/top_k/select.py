"""The kernel that narrows each row down, level by level, to its k best entries."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.top_k import network
from pallas_kernels.top_k.levels import Level, candidates, levels
from pallas_kernels.top_k.network import Item, Run
from pallas_kernels.top_k.rows import KeyOrder
from pallas_kernels.top_k.tiling import TopKTiling

_HALF = 0xFFFF


def select(
    pyramid: Mapping[int, Array], k: int, order: KeyOrder, tiling: TopKTiling, interpret: bool
) -> tuple[Array, Array]:
    """The bits and the column indices of the k best entries in each row of `pyramid[1]`."""
    height, width = pyramid[1].shape
    items, threads = tiling.items, tiling.threads
    run_threads = pl.cdiv(pl.next_power_of_2(k), items)  # The threads that hold the k best items.
    block_rows = lanes.THREADS // threads
    packed = order.size == 16 and width <= _HALF  # One word then holds a key and its position.
    sentinel = _HALF if packed else jnp.iinfo(jnp.int32).max

    def pack(key: Array, position: Array) -> Item:
        """The position is complemented, so that the lower position wins a tie."""
        return ((key << 16) | (position ^ _HALF),) if packed else (key, ~position)

    def unpack(item: Item) -> tuple[Array, Array]:
        return (item[0] >> 16, ~item[0] & _HALF) if packed else (item[0], ~item[1])

    def kernel(pyramid: Mapping[int, Ref], outputs: tuple[Ref, Ref], winners: Ref) -> None:
        own, lane = lanes.divide(lanes.thread_idx(), threads)
        number = lax.axis_index("block") * block_rows + own
        path = levels(pyramid, jnp.minimum(number, height - 1), k, tiling)
        steps = [pl.cdiv(level.inside + level.outside, items * threads) for level in path]
        zero = lanes.full(0, jnp.int32)
        initial = [pack(zero, zero)] * items

        def fetch(level: Level, step: Array) -> Run:
            return [pack(*c) for c in candidates(level, step, winners, sentinel, order, tiling)]

        # The levels differ only in what they fetch, so a loop lets them share the network's code.
        def narrow(depth: Array, _: Run) -> Run:
            count = lax.switch(depth, [functools.partial(jnp.int32, n) for n in steps])
            branches = [functools.partial(fetch, level) for level in path]
            fetch_here = functools.partial(lax.switch, depth, branches)
            run = network.best(fetch_here, count, initial, run_threads, threads)
            if len(path) > 1:
                lanes.syncthreads()
                _store(winners, own, lane, [unpack(item)[1] for item in run])
                lanes.syncthreads()
            return run

        run = lax.fori_loop(jnp.int32(0), jnp.int32(len(path)), narrow, initial)
        keys, columns = zip(*map(unpack, run), strict=True)
        _store(outputs[0], number, lane, list(map(order.bits, keys)))
        _store(outputs[1], number, lane, columns)

    return lanes.launch(
        kernel,
        [pyramid],
        tuple(jax.ShapeDtypeStruct((height, k), dtype) for dtype in (pyramid[1].dtype, jnp.int32)),
        grid={"block": pl.cdiv(height, block_rows)},
        scratch=[plgpu.SMEM((block_rows, run_threads * items), jnp.int32)],
        name="top_k_select",
        interpret=interpret,
    )


def _store(matrix: Ref, number: Array, lane: Array, values: Sequence[Array]) -> None:
    """Write as much of a sorted run as a row of `matrix` holds."""
    height, width = matrix.shape
    vector = math.gcd(width, len(values), 4)
    for n in range(0, min(len(values), width), vector):
        rank = lane * len(values) + n
        mask = (number < height) & (rank < width)
        lanes.store(matrix, (number, rank), values[n : n + vector], mask)
