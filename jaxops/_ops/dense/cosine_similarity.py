"""The cosine of the angle between rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops.reduce import rowwise


def cosine_similarity(a: ArrayLike, b: ArrayLike, *, scale: ArrayLike = 1.0) -> Array:
    """`scale * dot(a, b) / (|a| * |b|)` along the last axis.

    There is no epsilon, so rows of any magnitude give the true cosine. Where either row is all
    zeros, the result and both gradients are 0.

    Args:
        a: [*batch, N].
        b: [*batch, N]. The batch axes broadcast, so [N] or [1, N] is one row shared by all.
        scale: A scalar, which may be traced.

    Returns:
        [*batch].

    >>> a = jnp.array([[1e30, 0.0], [0.0, 1.0], [0.0, 0.0]])
    >>> [round(c, 3) for c in jaxops.cosine_similarity(a, jnp.array([3.0, 4.0])).tolist()]
    [0.6, 0.8, 0.0]
    """
    a, b = check.ranked("a", a, ("*batch", "N")), check.ranked("b", b, ("*batch", "N"))
    batch = zip(reversed(a.shape[:-1]), reversed(b.shape[:-1]), strict=False)
    if a.shape[-1] != b.shape[-1] or any(m != n and 1 not in (m, n) for m, n in batch):
        raise ValueError(
            f"b must have the last axis of a, which has shape {a.shape}, and batch axes that "
            f"broadcast with it, got {b.shape}"
        )
    return _cosine_similarity(a, b, check.shaped("scale", scale, (), "a scalar"))


@jax.jit
def _cosine_similarity(a: Array, b: Array, scale: Array) -> Array:
    dtype, rank = jnp.result_type(a, b, scale, float), max(a.ndim, b.ndim)
    wide = dtypes.accumulator(dtype)
    a = record_no_kernel("cosine_similarity", a)
    rows = [lax.broadcast_to_rank(x.astype(dtype), rank) for x in (a, b)]
    return (scale.astype(wide) * _cosine(*sharding.vary_alike(rows))).astype(dtype)


class _Sums(NamedTuple):
    """The dot products of two rows, after each row was multiplied by its factor."""

    ab: Array
    aa: Array
    bb: Array
    a_factor: Array
    b_factor: Array


def _widened(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))


def _dot(a: Array, b: Array) -> Array:
    return rowwise.total(lambda a, b: _widened(a) * _widened(b), a, b)


def _rescaled_sums(a: Array, b: Array) -> _Sums:
    largest = [_widened(rowwise.largest(jnp.abs, x)) for x in (a, b)]
    tiny = jnp.finfo(largest[0].dtype).tiny
    a_factor, b_factor = (1 / jnp.clip(x, tiny, 1 / tiny) for x in largest)
    a, b = a * a_factor, b * b_factor
    return _Sums(_dot(a, b), _dot(a, a), _dot(b, b), a_factor, b_factor)


def _sums(a: Array, b: Array) -> _Sums:
    """Rescaling doubles the cost, so it is done only if some square is near the type's limits."""
    aa, bb = _dot(a, a), _dot(b, b)
    plain = _Sums(_dot(a, b), aa, bb, jnp.ones_like(aa), jnp.ones_like(bb))
    low = jnp.finfo(aa.dtype).tiny ** 0.25
    a_is_safe, b_is_safe = (jnp.all((x > low) & (x < 1 / low)) for x in (aa, bb))
    return lax.cond(a_is_safe & b_is_safe, lambda: plain, lambda: _rescaled_sums(a, b))


def _inverse_norm(squares: Array) -> Array:
    return jnp.where(squares == 0, 0, lax.rsqrt(jnp.where(squares == 0, 1, squares)))


def _in_range(cosine: Array) -> Array:
    """Clip the value and not the derivative. Rounding can exceed 1, where `arccos` is NaN."""
    return cosine + lax.stop_gradient(jnp.clip(cosine, -1, 1) - cosine)


@jax.custom_jvp
def _cosine(a: Array, b: Array) -> Array:
    sums = _sums(a, b)
    return _in_range(sums.ab * _inverse_norm(sums.aa) * _inverse_norm(sums.bb))[..., 0]


@_cosine.defjvp
def _cosine_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    sums = _sums(*primals)
    over_a, over_b = _inverse_norm(sums.aa), _inverse_norm(sums.bb)
    cosine = sums.ab * over_a * over_b
    a, b = lax.optimization_barrier(primals)  # Or XLA would store 16-bit rows widened.
    a, b = a * sums.a_factor, b * sums.b_factor
    da, db = tangents[0] * sums.a_factor, tangents[1] * sums.b_factor

    def dot(x: Array, y: Array) -> Array:
        return jnp.sum(x * y, -1, keepdims=True)

    turn = (dot(da, b) + dot(a, db)) * (over_a * over_b)
    growth = dot(da, a) * over_a**2 + dot(db, b) * over_b**2
    return _in_range(cosine)[..., 0], (turn - cosine * growth)[..., 0]
