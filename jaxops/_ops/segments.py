"""Give each position of a flat array the sum or the maximum of its segment.

A scatter does that one value at a time. Here the array is cut into blocks, and every pair of
positions in a block is compared, which is more work but all of it vectorised. Only a block's first
and last segments can go on in its neighbours, so two values a block are left for the scatter.
No value is ever combined with one from another segment.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BLOCK = 8

_MOST_BLOCKS = 2**18  # The scatter's running sum over more would lose too many digits.


class Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: float
    scatter: Callable[..., Array]


SUM = Reduction(lax.add, 0.0, jax.ops.segment_sum)
# It may drop a NaN, and takes one instruction where `lax.max` takes several.
MAX = Reduction(lambda a, b: lax.select(a > b, a, b), -np.inf, jax.ops.segment_max)


class Segments(NamedTuple):
    """Where segments start. If the blocks are too many, their ends form a level of their own."""

    levels: tuple[Array, ...]  # An integer a block, whose bit i is set if one starts in lane i.
    ids: Array  # A number for the segment at each edge between the last level's blocks.


def in_blocks(x: Array, fill: float = 0) -> Array:
    """The vector `x` as [blocks, BLOCK]."""
    count = _count_blocks(x.size)
    return jnp.pad(x, (0, count * BLOCK - x.size), constant_values=fill).reshape(count, BLOCK)


def starting_at(offsets: Array, size: int) -> Segments:
    """Cut `size` positions at each of the ascending `offsets`."""
    is_new = offsets != jnp.pad(offsets[:-1], (1, 0), constant_values=-1)
    bits = jnp.where(is_new, 1 << (offsets & (BLOCK - 1)), 0)
    levels = [jax.ops.segment_sum(bits, lax.div(offsets, np.int32(BLOCK)), _count_blocks(size))]
    while not jax.export.is_symbolic_dim(size) and levels[-1].size > _MOST_BLOCKS:
        cuts = jnp.stack([jnp.zeros_like(levels[-1]), jnp.minimum(levels[-1], 1)], 1)
        levels.append(jnp.sum(in_blocks(cuts.ravel()) << _lanes(), 1, dtype=jnp.int32))
    return Segments(tuple(levels), jnp.pad(jnp.cumsum(jnp.minimum(levels[-1], 1)), (1, 0)))


def totals(blocks: Array, segments: Segments, reduction: Reduction) -> Array:
    """For each position of an array that is `in_blocks`, the reduction of its segment."""
    starts, columns = segments.levels[0][:, None], jnp.split(blocks, BLOCK, 1)
    up_to_each = (2 << _lanes()) - 1  # Lane i has the bits 0 to i set.

    def reduce_where(belongs: Callable[[int], Array]) -> Array:
        masks = (belongs((2 << lane) - 1) for lane in range(BLOCK))
        terms = (jnp.where(m, c, reduction.identity) for m, c in zip(masks, columns, strict=True))
        return functools.reduce(reduction.combine, terms)

    # Two lanes share a segment if none starts between them. A block with no start is all `first`.
    within = reduce_where(lambda up_to: starts & (up_to ^ up_to_each) == 0)
    first = reduce_where(lambda up_to: starts & up_to == 0)
    last = jnp.where(starts == 0, reduction.identity, reduce_where(lambda up_to: starts <= up_to))
    first, last = _across_blocks(first[:, 0], last[:, 0], segments, reduction)
    seen = starts & up_to_each
    return jnp.where(seen == 0, first[:, None], jnp.where(seen == starts, last[:, None], within))


def _across_blocks(
    first: Array, last: Array, segments: Segments, reduction: Reduction
) -> tuple[Array, Array]:
    """Complete the totals of each block's first and last segments."""
    (_, *deeper), ids = segments
    if deeper:
        ends = in_blocks(jnp.stack([first, last], 1).ravel(), reduction.identity)
        ends = totals(ends, Segments(tuple(deeper), ids), reduction).reshape(-1, 2)
        return ends[: first.size, 0], ends[: first.size, 1]
    scatter = functools.partial(reduction.scatter, num_segments=ids.size, indices_are_sorted=True)
    by_id = reduction.combine(scatter(first, ids[:-1]), scatter(last, ids[1:]))
    edges = by_id.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return edges[:-1], edges[1:]


def _lanes() -> Array:
    """Not a constant: inside `shard_map`, JAX cannot `vmap` a branch that closes over one."""
    return lax.broadcasted_iota(jnp.int32, (1, BLOCK), 1)


def _count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK
