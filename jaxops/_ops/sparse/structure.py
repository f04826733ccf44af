"""Where a sparse matrix has its entries.

The *outer* axis is the compressed one: the rows of a CSR, the columns of a CSC, or a batch of bags.
The indices point along the *inner* axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._checks import ids, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch.sharding import vary_alike


class Structure(NamedTuple):
    """The entries of outer row `i` are `offsets[i] <= e < offsets[i + 1]`. Others are spare.

    Bags, which all have one length, need no offsets: their `indices` are [outer, length]. The
    products also take [*batch, length], and merge those axes on each device.
    """

    indices: Array  # int32 [capacity]. A negative one is padding.
    offsets: Array  # int32 [outer + 1]

    @property
    def is_bags(self) -> bool:
        return self.indices.ndim > 1

    @property
    def outer_size(self) -> int:
        return self.indices.shape[0] if self.is_bags else self.offsets.shape[0] - 1


def of_bags(indices: Array) -> Structure:
    """One outer row for each row of `indices` [*batch, length]."""
    return Structure(indices, jnp.zeros(0, jnp.int32))


def is_broken(offsets: Array | np.ndarray, capacity: int) -> Any:
    """Whether a matrix's offsets are invalid. That is also how it shows that it lost an entry."""
    return (offsets[0] != 0) | ~ids.are_ascending(offsets, capacity)


def broken_if(lost: Array, offsets: Array) -> Array:
    """The offsets, with -1 for the first if an entry was lost."""
    return jnp.where(lost & (jnp.arange(offsets.size, dtype=jnp.int32) == 0), -1, offsets)


def coordinates(structure: Structure) -> tuple[Array, Array]:
    """Each entry's outer and inner index. Both are INT32_MAX for padding and spare entries."""
    inner = structure.indices.ravel()
    if structure.is_bags:
        outer = lax.broadcasted_iota(jnp.int32, structure.indices.shape, 0).ravel()
    else:
        outer = ids.segments(structure.offsets, inner.size)
    real = (outer >= 0) & (outer < structure.outer_size) & (inner >= 0)
    return jnp.where(real, outer, INT32_MAX), jnp.where(real, inner, INT32_MAX)


def stack(indices: Array, offsets: Array | None, inner_size: int | None) -> Structure:
    """Stack a batch of structures vertically, or block-diagonally if `inner_size` is given."""
    count, capacity = indices.shape[:2]
    member = lax.broadcasted_iota(jnp.int32, indices.shape, 0)
    if inner_size is not None:
        moved = jnp.where(indices < inner_size, indices + member * inner_size, INT32_MAX)
        indices = jnp.where(indices < 0, -1, moved)
    if offsets is None:
        return of_bags(lax.collapse(indices, 0, 2))
    # One member's spare entries end up inside a row, so they become padding.
    offsets = jax.vmap(lambda offsets: ids.repaired(offsets, capacity))(offsets)
    entry = lax.broadcasted_iota(jnp.int32, indices.shape, 1)
    indices = jnp.where((offsets[:, :1] <= entry) & (entry < offsets[:, -1:]), indices, -1)
    first_entries = capacity * jnp.arange(count, dtype=jnp.int32)[:, None]
    starts = offsets.at[:, 0].set(0)[:, :-1] + first_entries
    return Structure(indices.ravel(), jnp.pad(starts.ravel(), (0, 1), constant_values=indices.size))


def count_offsets(outer: Array, outer_size: int) -> Array:
    """The offsets that entries with these outer indices have, once they are sorted."""
    counts = indexing.add(
        jnp.zeros_like(outer, shape=(outer_size,)), (outer,), jnp.ones_like(outer)
    )
    return jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)


def sort(outer: Array, inner: Array) -> tuple[Array, Array, Array]:
    """The coordinates in order, and where each came from. Equal ones keep their order."""
    entries = outer, inner, jnp.arange(outer.shape[0], dtype=jnp.int32)
    entries = vary_alike(entries)  # Or the two branches differ inside `shard_map`.
    ties_ascend = (outer[:-1] == outer[1:]) & (inner[:-1] <= inner[1:])
    in_order = ((outer[:-1] < outer[1:]) | ties_ascend).all()  # Common, and sorting is slow.
    return lax.cond(in_order, lambda xs: xs, lambda xs: tuple(lax.sort(xs, num_keys=2)), entries)


def is_first(outer: Array, inner: Array) -> Array:
    """Whether each of these sorted entries is the first at its position."""
    differs = (outer != jnp.roll(outer, 1)) | (inner != jnp.roll(inner, 1))
    return differs | (jnp.arange(outer.shape[0]) == 0)
