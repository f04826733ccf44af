"""Softmax along an axis, and over each sequence of a flat array."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops import checks, dtypes, ids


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
    dtype = jnp.result_type(x, float)
    x = record_no_kernel("softmax", x).astype(dtypes.accumulator(dtype))
    if where is not None:
        where = lax.broadcast_to_rank(where, x.ndim)
    return _along_axis(x, where, axis).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _along_axis(x: Array, where: Array | None, axis: int) -> Array:
    x = _masked(x, where, -jnp.inf)
    weights = jnp.exp(x - jnp.max(x, axis, keepdims=True, initial=-jnp.inf))
    return _masked(weights / jnp.sum(weights, axis, keepdims=True), where, 0)


@_along_axis.defjvp
def _along_axis_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, where = primals
    y, dx = _along_axis(x, where, axis), _masked(tangents[0], where, 0)
    return y, _masked(y * (dx - jnp.sum(y * dx, axis, keepdims=True)), where, 0)


def _masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)


@jax.jit
def _sequence_softmax(x: Array, offsets: Array) -> Array:
    dtype = jnp.result_type(x, float)
    x = record_no_kernel("sequence_softmax", x).astype(dtypes.accumulator(dtype))
    segment = ids.segments(ids.reported_offsets("offsets", offsets, x.size), x.size) + 1
    count = offsets.size + 1
    inside = (segment > 0) & (segment < offsets.size)
    x = jnp.where(inside, x, 0)
    weights = jnp.exp(x - jax.ops.segment_max(lax.stop_gradient(x), segment, count)[segment])
    y = weights / jax.ops.segment_sum(weights, segment, count)[segment]
    return jnp.where(inside, y, 0).astype(dtype)
