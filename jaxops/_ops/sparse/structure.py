"""Where a sparse matrix has its entries.

The *outer* axis is the compressed one: the rows of a CSR, the columns of a CSC, or a batch of bags.
The indices point along the *inner* axis.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._ops import ids
from jaxops._ops.checks import INT32_MAX


class Structure(NamedTuple):
    """The entries of outer row `i` are `offsets[i] <= e < offsets[i + 1]`. Others are spare."""

    indices: Array  # int32 [capacity]. A negative one is padding.
    offsets: Array  # int32 [outer + 1]

    @property
    def outer_size(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def capacity(self) -> int:
        return self.indices.shape[0]


def of_bags(bags: Array) -> Structure:
    """One outer row for each row of the ids `bags` [outer, length]."""
    count, length = bags.shape
    return Structure(bags.ravel(), jnp.arange(count + 1, dtype=jnp.int32) * length)


def coordinates(structure: Structure) -> tuple[Array, Array]:
    """Each entry's outer and inner index. Both are INT32_MAX for padding and spare entries."""
    outer = ids.segments(structure.offsets, structure.capacity)
    real = (outer >= 0) & (outer < structure.outer_size) & (structure.indices >= 0)
    return jnp.where(real, outer, INT32_MAX), jnp.where(real, structure.indices, INT32_MAX)


def count_offsets(outer: Array, outer_size: int) -> Array:
    """The offsets that entries with these outer indices have, once they are sorted."""
    counts = jnp.zeros_like(outer, shape=(outer_size,)).at[outer].add(1, mode="drop")
    return jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)


def sort(outer: Array, inner: Array) -> tuple[Array, Array, Array]:
    """The coordinates in order, and where each came from. Equal ones keep their order."""
    entries = outer, inner, jnp.arange(outer.shape[0], dtype=jnp.int32)
    ties_ascend = (outer[:-1] == outer[1:]) & (inner[:-1] <= inner[1:])
    in_order = ((outer[:-1] < outer[1:]) | ties_ascend).all()  # Usual, and sorting is slow.
    return lax.cond(in_order, lambda xs: xs, lambda xs: tuple(lax.sort(xs, num_keys=2)), entries)


def is_first(outer: Array, inner: Array) -> Array:
    """Whether each of these sorted entries is the first at its position."""
    differs = (outer != jnp.roll(outer, 1)) | (inner != jnp.roll(inner, 1))
    return differs | (jnp.arange(outer.shape[0]) == 0)
