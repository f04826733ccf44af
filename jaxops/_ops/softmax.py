"""Softmax along an axis, and over each sequence of a flat array."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._dispatch import sharding
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.derivatives import with_reference
from jaxops._ops import checks, dtypes, ids, rowwise, segments

_NEEDS_NO_SHIFT = 30  # Exponentials of scores up to this size are far from float32's limits.


def softmax(x: ArrayLike, axis: int = -1, *, where: ArrayLike | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, computed in at least float32.

    Args:
        x: Scores of any shape.
        axis: The axis along which the result adds up to 1.
        where: Booleans that broadcast to `x`, or None. A False place gets 0, and what `x` holds
            there reaches no output and no gradient. A fully masked row gives zeros.

    >>> jaxops.softmax(jnp.array([1.0, jnp.nan, 1.0]), where=[True, False, True]).tolist()
    [0.5, 0.0, 0.5]
    """
    x = checks.array("x", x)
    axis = checks.axis("axis", axis, x)
    return _softmax(x, None if where is None else _mask(where, x), axis=axis)


def sequence_softmax(x: ArrayLike, offsets: ArrayLike) -> Array:
    """The softmax of each sequence `x[offsets[s] : offsets[s + 1]]`.

    A NaN or an infinity affects only its own sequence.

    Args:
        x: Scores [N]. For several sets of scores, such as attention heads, use `jax.vmap`.
        offsets: Ascending integers [S + 1] between 0 and N. Sequences may be empty.

    Returns:
        [N], with zeros at the positions before the first offset and from the last one on.

    >>> jaxops.sequence_softmax(jnp.zeros(4), [0, 1, 1, 3]).tolist()
    [1.0, 0.5, 0.5, 0.0]
    """
    x = checks.ranked("x", x, ("N",))
    checks.within_int32("the length of x", x.size)
    return _sequence_softmax(x, ids.offsets("offsets", offsets, x.size))


def _mask(where: ArrayLike, x: Array) -> Array | None:
    where = checks.array("where", where)
    sizes = zip(reversed(where.shape), reversed(x.shape), strict=False)
    if where.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"where must broadcast to the shape of x, {x.shape}, got {where.shape}")
    return checks.flags("where", where, where.shape, "its own")


@functools.partial(jax.jit, static_argnames="axis")
def _softmax(x: Array, where: Array | None, *, axis: int) -> Array:
    x = record_no_kernel("softmax", x).astype(jnp.result_type(x, float))
    return _along_axis(x, None if where is None else lax.broadcast_to_rank(where, x.ndim), axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _along_axis(x: Array, where: Array | None, axis: int) -> Array:
    x, wide = _masked(x, where, -np.inf), dtypes.accumulator(x.dtype)
    weights = jnp.exp(x.astype(wide) - rowwise.largest(jnp.positive, x, axis=axis).astype(wide))
    y = weights / rowwise.total(jnp.positive, weights, axis=axis)
    return _masked(y, where, 0).astype(x.dtype)


@_along_axis.defjvp
def _along_axis_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, where = primals
    y = _along_axis(x, where, axis)
    wide = y.astype(dtypes.accumulator(y.dtype))
    moved = wide * _masked(tangents[0], where, 0).astype(wide.dtype)
    dy = moved - wide * jnp.sum(moved, axis, keepdims=True)
    return y, _masked(dy, where, 0).astype(y.dtype)


def _masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)


@jax.jit
def _sequence_softmax(x: Array, offsets: Array) -> Array:
    dtype = jnp.result_type(x, float)
    x = record_no_kernel("sequence_softmax", x).astype(dtypes.accumulator(dtype))
    offsets = ids.reported_offsets("offsets", offsets, x.size)
    if x.size == 0:
        return x.astype(dtype)
    like_x = jax.typeof(x).sharding
    return sharding.partitioned_by_xla(_by_offsets, like_x.mesh, like_x.spec)(x, offsets).astype(
        dtype
    )


class _Sequences(NamedTuple):
    start: Array  # Of the first one.
    stop: Array  # Of the last one.
    cuts: segments.Segments  # The positions before `start`, and after `stop`, are segments too.


def _by_offsets(x: Array, offsets: Array) -> Array:
    sequences = _Sequences(offsets[0], offsets[-1], segments.starting_at(offsets, x.size))
    args = segments.in_blocks(x), sequences
    y = with_reference(_fast, _reference)(*sharding.vary_alike(args, like=args))
    return y.ravel()[: x.size]


def _inside(blocks: Array, sequences: _Sequences) -> Array:
    block, lane = (lax.broadcasted_iota(jnp.int32, blocks.shape, axis) for axis in (0, 1))
    position = block * segments.BLOCK + lane
    return (position >= sequences.start) & (position < sequences.stop)


def _weights(x: Array, sequences: _Sequences) -> Array:
    """`exp(x)`, scaled in each sequence that needs it. Both branches give the same bits."""

    def shifted(x: Array) -> Array:
        largest = segments.totals(lax.stop_gradient(x), sequences.cuts, segments.MAX)
        return jnp.exp(x - jnp.where(jnp.abs(largest) <= _NEEDS_NO_SHIFT, 0, largest))

    moderate = jnp.max(jnp.abs(lax.stop_gradient(x))) <= _NEEDS_NO_SHIFT
    return lax.cond(moderate, jnp.exp, shifted, x)


def _by_segment(x: Array, sequences: _Sequences) -> Array:
    weights = _weights(x, sequences)
    y = weights / segments.totals(weights, sequences.cuts, segments.SUM)
    return jnp.where(_inside(x, sequences), y, 0)


def _reference(x: Array, sequences: _Sequences) -> Array:
    return _by_segment(jnp.where(_inside(x, sequences), x, 0), sequences)


@jax.custom_vjp
def _fast(x: Array, sequences: _Sequences) -> Array:
    return _unless_empty(lambda x: _by_segment(x, sequences), x, sequences)


def _forward(x: Array, sequences: _Sequences) -> tuple[Array, tuple]:
    y = _fast(x, sequences)
    return y, (y, sequences)


def _backward(saved: tuple, grad: Array) -> tuple[Array, None]:
    """The sum by segment is its own transpose, and much faster than the one JAX would derive."""
    y, sequences = saved

    def pull_back(grad: Array) -> Array:
        mean = segments.totals(y * grad, sequences.cuts, segments.SUM)
        return jnp.where(y == 0, 0, y * (grad - mean))

    return _unless_empty(pull_back, grad, sequences), None


_fast.defvjp(_forward, _backward)


def _unless_empty(function: Callable[[Array], Array], x: Array, sequences: _Sequences) -> Array:
    """The branch also keeps XLA from fusing blocks with flat arrays, which ends vectorisation."""
    return lax.cond(sequences.start < sequences.stop, function, jnp.zeros_like, x)
