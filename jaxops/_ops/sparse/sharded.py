"""The three products of `contraction.py` on a mesh, where no device needs all of `inner`.

If the rows of `inner` are sharded, each device treats indices into other shards as padding, and the
partial results are added up. The columns of `inner` and the batch axes of bags may be sharded too.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._dispatch import partitioning
from jaxops._dispatch.sharding import MeshAxes

INNER = ("inner", "width")  # The names of its axes.


class Operands(NamedTuple):
    """The operands of one product. `first` and `second` are the two given parts, in order."""

    indices: Array
    offsets: Array | None  # None for bags, whose indices are [*batch, length].
    first: Array | None  # None for values of 1.
    second: Array
    initial: Array | None = None
    # A column of `inner`, never read. It makes XLA shard the gradient's rows like those of `inner`.
    column: Array | None = None


def run(
    product: Callable[[Operands, jax.ShapeDtypeStruct], Array],
    operands: Operands,
    like: jax.ShapeDtypeStruct,
    partition: partitioning.Partition | None,
    *,
    want: str,
    gather_batch: bool,
) -> Array:
    """`product(operands, like)`, from its results on each device's shards."""
    batch = partitioning.batch_names(operands.indices.ndim - 1)
    parts = {
        "values": (*batch, "entry"),
        "outer": (*(batch or ("outer",)), "width"),
        "inner": INNER,
    }
    given = [names for part, names in parts.items() if part != want]
    names = parts["values"], ("offset",), *given, INNER, INNER[:1]
    args, tree = jax.tree.flatten(operands)
    signature = partitioning.Signature(
        operands=tuple(axes for axes, x in zip(names, operands, strict=True) if x is not None),
        results=(parts[want],),
        shardable=INNER if gather_batch else INNER + batch,
        like=(like,),
    )
    inner_size = (like if want == "inner" else operands.second).shape[0]

    def on_one_device(axes: Mapping[str, MeshAxes], *args: Array) -> list[Array]:
        local: Operands = tree.unflatten(args)
        if axes["inner"]:
            local = local._replace(indices=_local_indices(local.indices, axes["inner"], inner_size))
        sizes = zip(like.shape, parts[want], strict=True)
        shape = tuple(size // lax.axis_size(axes.get(name, ())) for size, name in sizes)
        summed = tuple(axis for name in axes if name not in parts[want] for axis in axes[name])
        if not summed:
            return [product(local, jax.ShapeDtypeStruct(shape, like.dtype))]
        wide = jax.ShapeDtypeStruct(shape, dtypes.accumulator(like.dtype))
        total = lax.psum(product(local._replace(initial=None), wide), summed)
        if local.initial is not None:
            total += local.initial.astype(total.dtype)
        return [total.astype(like.dtype)]

    return partitioning.on_shards(on_one_device, signature, partition, *args)[0]


def _local_indices(indices: Array, axes: MeshAxes, inner_size: int) -> Array:
    """Indices into this device's shard. An index past the end stays past the end, everywhere."""
    count = inner_size // lax.axis_size(axes)
    start = lax.axis_index(axes) * count
    own = jnp.where((start <= indices) & (indices < start + count), indices - start, -1)
    return jnp.where(indices < inner_size, own, indices)
