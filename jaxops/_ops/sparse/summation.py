"""Scatter-adds in plain JAX whose long sums do not drift.

XLA adds a row's terms one after another, and a float32 sum of n equal terms is then off by up to
n / 2^25. So the terms of a long sum go to several *slots* first, and the slots are added up. Each
function is the plain scatter or gather when there are too few terms for that to matter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._checks import indexing
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch.batching import any_in_batch
from jaxops._dispatch.derivatives import unchecked, with_reference
from jaxops._dispatch.sharding import vary_alike
from jaxops._ops.sparse import structure
from jaxops._ops.sparse.chunks import for_each_chunk, ids_at

_LONGEST = 4096  # A sum of this many equal terms is still within 1e-4.
_BLOCK = 1024  # There is a slot for every so many terms.
_DRAW = 256  # One in so many unsorted ids is sampled.
_CHUNK = 2**13  # The numbers that a CPU sends to their slots at once.
_IN_RANGE: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

Add = Callable[[Any, Array, Array, Array], Any]  # (state, ids, their positions, terms) -> state
Feed = Callable[..., Any]  # (add, state, ids, *operands) -> state. It adds each term once.


def may_drift(count: int, dtype: Any) -> bool:
    """Whether a running sum of `count` terms of this type needs the care taken here."""
    return dtype == jnp.float32 and (jax.export.is_symbolic_dim(count) or count > _LONGEST)


# Sorted ids, all in range. The terms that continue a block's first id go to the block's slot.


def segment_sum(terms: Array, ids: Array, size: int, *, at_most: int = INT32_MAX) -> Array:
    """The sum of the terms of each id. `at_most` bounds their number, which may be symbolic."""
    if at_most <= _LONGEST or not may_drift(ids.size, terms.dtype):
        return jax.ops.segment_sum(terms, ids, size, indices_are_sorted=True)
    slots, firsts = _sorted_slots(ids, size)
    sums = jnp.zeros_like(terms, shape=(size + firsts.size, *terms.shape[1:]))
    sums = sums.at[slots].add(terms, **_IN_RANGE)
    return sums[:size] + segment_sum(sums[size:], firsts, size, at_most=at_most // _BLOCK)


def take_sorted(values: Array, ids: Array) -> Array:
    """`values[ids]`, whose gradient is summed as by `segment_sum`."""
    return _take_sorted(values, ids) if may_drift(ids.size, values.dtype) else values[ids]


@jax.custom_jvp
def _take_sorted(values: Array, ids: Array) -> Array:
    return values.at[ids].get(**_IN_RANGE)


@_take_sorted.defjvp
def _take_sorted_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The tangent is read through the slots, so that its transpose adds through them."""

    def take(values: Array, ids: Array, at_most: int) -> Array:
        if at_most > _LONGEST and may_drift(ids.size, values.dtype):
            ids, firsts = _sorted_slots(ids, values.shape[0])
            values = jnp.concatenate([values, take(values, firsts, at_most // _BLOCK)])
        return values.at[ids].get(**_IN_RANGE)

    return _take_sorted(*primals), take(tangents[0], primals[1], INT32_MAX)


def _sorted_slots(ids: Array, size: int) -> tuple[Array, Array]:
    firsts = lax.slice(ids, (0,), ids.shape, (_BLOCK,))
    first = lax.broadcast_in_dim(firsts, (firsts.size, _BLOCK), (0,)).ravel()[: ids.size]
    block = lax.div(jnp.arange(ids.size, dtype=jnp.int32), jnp.int32(_BLOCK))
    return jnp.where(ids == first, size + block, ids), firsts


# Ids in any order. None is negative, and the terms of one past the end are dropped.


def scatter_add(sums: Array, ids: Array, terms: Array) -> Array:
    """`sums[ids] += terms`, in place where XLA can arrange it."""

    def careful(ids: Array, sums: Array, terms: Array) -> Array:
        return accumulate(_all_at_once, sums, ids, terms, cpu_feed=_in_chunks)

    def plain(ids: Array, sums: Array, terms: Array) -> Array:
        return add_directly(sums, ids, None, terms)

    # A tangent is as long a sum as the value, but the transpose is a plain gather.
    return unchecked(careful if may_drift(ids.size, sums.dtype) else plain, plain)(ids, sums, terms)


def scatter_add_2d(sums: Array, rows: Array, cols: Array, terms: Array) -> Array:
    """`sums[rows, cols] += terms`. A position outside the matrix must be so in its row."""
    if not may_drift(rows.size, sums.dtype):
        return indexing.add(sums, (rows, cols), terms)
    if not jax.export.is_symbolic_dim(sums.size) and sums.size <= INT32_MAX:
        ids = jnp.where(rows < sums.shape[0], rows * sums.shape[1] + cols, INT32_MAX)
        return scatter_add(sums.ravel(), ids, terms).reshape(sums.shape)
    rows, cols, order = structure.sort(rows, cols)
    entry = jnp.arange(rows.size, dtype=jnp.int32)
    first = lax.cummax(jnp.where(structure.is_first(rows, cols), entry, 0))
    return indexing.add(sums, (rows, cols), segment_sum(terms[order], first, rows.size))


def take_broadcast(matrix: Array, rows: Array, cols: Array) -> Array:
    """`matrix[rows, cols]`, clipped. Along an axis of 1, `scatter_add` sums the gradient."""
    if 1 not in matrix.shape or not may_drift(rows.size, matrix.dtype):
        return matrix[
            jnp.minimum(rows, matrix.shape[0] - 1), jnp.minimum(cols, matrix.shape[1] - 1)
        ]
    ids = jnp.minimum(cols if matrix.shape[0] == 1 else rows, matrix.size - 1)
    take = jax.custom_vjp(_clipped)
    take.defvjp(
        lambda values, ids: (_clipped(values, ids), (values, ids)),
        lambda saved, terms: (scatter_add(jnp.zeros_like(saved[0]), saved[1], terms), None),
    )
    return with_reference(take, _clipped)(*vary_alike((matrix.ravel(), ids)))


def accumulate(
    feed: Feed, sums: Array, ids: Array, *operands: Array, cpu_feed: Feed | None = None
) -> Array:
    """`scatter_add` of the terms that `feed` makes. `cpu_feed` replaces it for long sums on a CPU.

    Counting or sorting the ids would cost more than the sums. So a few are drawn, and the slots go
    to the ids in proportion to their draws. Then a slot gets about a block's worth of terms however
    often its id occurs, and an id with no slot is all but certain to have few terms.
    """
    if not may_drift(ids.size, sums.dtype):
        return feed(add_directly, sums, ids, *operands)

    def if_needed(sums: Array, draws: Array, *args: Array) -> Array:
        needed = any_in_batch(_has_long_sum(draws, sums.shape[0]))
        sums = _if(~needed, functools.partial(feed, _add_without_wrapping), sums, *args)
        through_slots = functools.partial(_through_slots, cpu_feed or feed, False)
        return _if(needed, through_slots, sums, draws, *args)

    # Other devices would stop to tell the host which branch to take.
    always = functools.partial(_through_slots, feed, True)
    draw = jnp.arange(-(-ids.size // _DRAW), dtype=jnp.uint32)
    places = draw * _DRAW + _scramble(draw) % _DRAW  # A fixed stride could miss a pattern.
    args = vary_alike((sums, _clipped(ids, places), ids, *operands))
    return lax.platform_dependent(*args, cpu=if_needed, default=always)


def add_directly(sums: Array, ids: Array, _: Any, terms: Array) -> Array:
    """The `Add` for few terms."""
    return sums.at[ids].add(terms, mode="drop")


def _add_without_wrapping(sums: Array, ids: Array, _: Any, terms: Array) -> Array:
    """In a branch, XLA could not fuse the wrapping with what makes the ids, and would copy them."""
    return sums.at[ids].add(terms, mode="drop", wrap_negative_indices=False)


def _all_at_once(add: Add, state: Any, ids: Array, terms: Array) -> Any:
    return add(state, ids, jnp.arange(ids.size, dtype=jnp.uint32), terms)


def _in_chunks(add: Add, state: Any, ids: Array, terms: Array) -> Any:
    """XLA reserves the memory of a branch even if it never runs, so this one takes little."""

    def step(state: Any, entries: Array) -> Any:
        return add(state, ids_at(ids, entries), entries, _clipped(terms, entries))

    chunk = max_dim(1, _CHUNK // max_dim(4, math.prod(terms.shape[1:])))
    return for_each_chunk(step, state, ids.size, min_dim(chunk, ids.size))


def _through_slots(feed: Feed, unroll: bool, sums: Array, draws: Array, *args: Array) -> Array:
    owners = lax.slice(lax.sort(draws, is_stable=False), (0,), draws.shape, (_BLOCK // _DRAW,))
    ends = _search(owners, owners, jnp.less_equal, unroll)

    def add(state: tuple[Array, Array], ids: Array, positions: Array, terms: Array) -> Any:
        first = _search(owners, ids, jnp.less, unroll)
        count = jnp.maximum(_clipped(ends, first) - first, 1)
        slots = first + lax.rem(_scramble(positions).astype(jnp.int32), count)
        has_slot = _clipped(owners, first) == ids
        return (
            _add_without_wrapping(state[0], jnp.where(has_slot, INT32_MAX, ids), None, terms),
            _add_without_wrapping(state[1], jnp.where(has_slot, slots, INT32_MAX), None, terms),
        )

    parts = jnp.zeros_like(sums, shape=(owners.size, *sums.shape[1:]))
    sums, parts = feed(add, (sums, parts), *args)
    if may_drift(owners.size, parts.dtype):
        parts = segment_sum(parts, ends - 1, owners.size)
    return sums.at[owners].add(parts, mode="drop", indices_are_sorted=True)


def _search(owners: Array, ids: Array, is_before: Callable[..., Array], unroll: bool) -> Array:
    """How many sorted owners are before each id. `jnp.searchsorted` takes no symbolic size."""
    most = INT32_MAX // _BLOCK + 1 if jax.export.is_symbolic_dim(owners.size) else owners.size
    steps = most.bit_length()

    def halve(i: Array, count: Array) -> Array:
        tried = count + (jnp.int32(1 << steps - 1) >> i)
        passes = (tried <= owners.size) & is_before(_clipped(owners, tried - 1), ids)
        return jnp.where(passes, tried, count)

    return lax.fori_loop(np.int32(0), np.int32(steps), halve, jnp.zeros_like(ids), unroll=unroll)


def _clipped(array: Array, positions: Array) -> Array:
    return array.at[positions].get(mode="clip", wrap_negative_indices=False)


def _if(flag: Array, update: Callable[..., Array], sums: Array, *args: Array) -> Array:
    """A loop of at most one step, which works in place where a `cond` would copy `sums`."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Or XLA would hoist whatever does not depend on the state, and always run it.
        flag, held = lax.optimization_barrier((state[0], args))
        return ~flag, update(state[1], *held)

    return lax.while_loop(lambda state: state[0], step, (flag, sums))[1]


def _has_long_sum(draws: Array, size: int) -> Array:
    """Ids share the counters, so this may give a false positive."""
    counters = jnp.zeros_like(draws, shape=(2 * draws.size + 1,))
    counts = (draws < size).astype(jnp.int32)
    counters = counters.at[lax.rem(draws, jnp.int32(counters.size))].add(counts)
    return counters.max() >= _LONGEST // _DRAW


def _scramble(x: Array) -> Array:
    """A hash of uint32."""
    x = x * jnp.uint32(0x9E3779B1)
    return (x ^ x >> 15) * jnp.uint32(0x85EBCA6B) >> 8
