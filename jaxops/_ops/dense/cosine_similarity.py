"""The cosine of the angle between rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import any_in_batch
from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops.reduce import rowwise

_BLOCK = 8192


def cosine_similarity(a: ArrayLike, b: ArrayLike, *, scale: ArrayLike = 1.0) -> Array:
    """`scale * dot(a, b) / (|a| * |b|)` along the last axis.

    There is no epsilon, so rows of any magnitude give the true cosine. Where either row is all
    zeros, the result and both gradients are 0.

    Args:
        a: `[*batch, N]`.
        b: `[*batch, N]`. The batch axes broadcast, so `[N]` or `[1, N]` is one row shared by all.
        scale: A scalar, which may be traced.

    Returns:
        `[*batch]`.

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
    cosine, _ = _cosine_and_norms(*sharding.vary_alike(rows))
    return (scale.astype(wide) * cosine).astype(dtype)


class _InverseNorm(NamedTuple):
    """1 / the length of each row, as the product of two numbers, since it may not fit in one."""

    factor: Array
    rest: Array


def _widened(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))


def _dot(a: Array, b: Array) -> Array:
    return rowwise.total(lambda a, b: _widened(a) * _widened(b), a, b)[..., 0]


def _matmul(a: Array, b: Array) -> Array:
    """`_dot` as a matrix product, whose derivative does not hold a row for each pair."""

    def product(a: Array, b: Array) -> Array:
        wide = dtypes.accumulator(a.dtype)
        return jnp.einsum("...n,...n", a, b, precision="highest", preferred_element_type=wide)

    specs = zip(*(sharding.explicit_spec(x)[:-1] for x in (a, b)), strict=True)
    return sharding.auto_sharded(product, jax.P(*(x or y for x, y in specs)))(a, b)


def _blocked_matmul(a: Array, b: Array) -> Array:
    """XLA adds up a matrix product in order, which would drift on long rows."""
    width = a.shape[-1]
    if jax.export.is_symbolic_dim(width) or width <= _BLOCK:
        return _matmul(a, b)
    if any(sharding.explicit_spec(x)[-1] for x in (a, b)):  # Blocks would cross the devices.
        return _dot(a, b)

    def block(start: Array | int, size: int) -> Array:
        return _matmul(*(lax.dynamic_slice_in_dim(x, start, size, x.ndim - 1) for x in (a, b)))

    count, first = divmod(width, _BLOCK)
    return lax.fori_loop(
        0, count, lambda i, total: total + block(first + i * _BLOCK, _BLOCK), block(0, first)
    )


def _is_all_pairs(a: Array, b: Array) -> bool:
    """Whether broadcasting repeats the rows of both."""
    sizes = [(m, n) for m, n in zip(a.shape, b.shape, strict=True) if m != n]
    return any(m == 1 for m, _ in sizes) and any(n == 1 for _, n in sizes)


def _is_matmul(a: Array, b: Array) -> bool:
    """Whether rows are shared, as a lone one may be under `vmap`. One short row gains nothing."""
    return a.ndim == 1 or _is_all_pairs(a, b) or (a.shape != b.shape and not rowwise.is_short(a, b))


def _rescaled(x: Array) -> tuple[Array, _InverseNorm]:
    """Rows of any magnitude as rows of length 1 or 0, and what they were multiplied by."""
    largest = _widened(rowwise.largest(jnp.abs, x))
    info = jnp.finfo(largest.dtype)
    factor = 1 / jnp.clip(largest, info.tiny, 1 / info.tiny)
    # XLA would store any step that these two shared. Apart, it fuses each into its sum or product.
    once, twice = _widened(x) * factor, _widened(lax.optimization_barrier(x)) * (2 * factor)
    squares = _dot(once, once)
    unit = twice * lax.rsqrt(jnp.maximum(_dot(twice, twice), info.tiny))[..., None]
    return unit, _InverseNorm(factor[..., 0], jnp.where(squares == 0, 0, lax.rsqrt(squares)))


@jax.custom_jvp
def _cosine_and_norms(a: Array, b: Array) -> tuple[Array, list[_InverseNorm]]:
    """Rescaling doubles the cost, so it is done only if some square is near the type's limits."""
    cross = _blocked_matmul if _is_matmul(a, b) else _dot
    squares = _dot(a, a), _dot(b, b)

    def plain() -> tuple[Array, list[_InverseNorm]]:
        norms = [_InverseNorm(jnp.ones_like(x), lax.rsqrt(x)) for x in squares]
        return _in_range(cross(a, b) * norms[0].rest * norms[1].rest), norms

    def rescaled() -> tuple[Array, list[_InverseNorm]]:
        (a_unit, a_norm), (b_unit, b_norm) = _rescaled(a), _rescaled(b)
        return _in_range(cross(a_unit, b_unit)), [a_norm, b_norm]

    low = jnp.finfo(squares[0].dtype).tiny ** 0.25
    a_is_extreme, b_is_extreme = (any_in_batch(~((x > low) & (x < 1 / low))) for x in squares)
    return lax.cond(a_is_extreme | b_is_extreme, rescaled, plain)


def _in_range(cosine: Array) -> Array:
    """Rounding can exceed 1, where `arccos` is NaN."""
    return jnp.clip(cosine, -1, 1)


@_cosine_and_norms.defjvp
def _cosine_and_norms_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    cosine, norms = _cosine_and_norms(*primals)
    (a, da, a_growth), (b, db, b_growth) = map(_unit_and_tangents, primals, tangents, norms)
    cross = _matmul if _is_matmul(a, b) else lambda x, y: jnp.sum(x * y, -1)
    if _is_all_pairs(a, b):  # There may be far more pairs than rows.
        tangent = cross(da - a * a_growth[..., None], b) + cross(a, db - b * b_growth[..., None])
    else:
        tangent = cross(da, b) + cross(a, db) - cosine * (a_growth + b_growth)
    norm_tangents = [
        _InverseNorm(jnp.zeros_like(norm.factor), -norm.rest * growth)
        for norm, growth in zip(norms, (a_growth, b_growth), strict=True)
    ]
    return (cosine, norms), (tangent, norm_tangents)


def _unit_and_tangents(x: Array, dx: Array, norm: _InverseNorm) -> tuple[Array, Array, Array]:
    """The unit row, its tangent if the length were fixed, and the length's relative growth."""
    x = lax.optimization_barrier(x)  # Or XLA would store 16-bit rows widened.
    unit = _widened(x) * norm.factor[..., None] * norm.rest[..., None]
    inverse = norm.factor * norm.rest
    dx = _widened(dx) * inverse[..., None]
    return unit, dx, jnp.sum(dx * _widened(lax.optimization_barrier(x)), -1) * inverse
