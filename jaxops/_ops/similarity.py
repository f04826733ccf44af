"""The cosine of the angle between rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops import checks, dtypes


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
    a, b = checks.ranked("a", a, ("*batch", "N")), checks.ranked("b", b, ("*batch", "N"))
    batch = zip(reversed(a.shape[:-1]), reversed(b.shape[:-1]), strict=False)
    if a.shape[-1] != b.shape[-1] or any(m != n and 1 not in (m, n) for m, n in batch):
        raise ValueError(
            f"b must have the last axis of a, which has shape {a.shape}, and batch axes that "
            f"broadcast with it, got {b.shape}"
        )
    return _cosine_similarity(a, b, checks.shaped("scale", scale, (), "a scalar"))


@jax.jit
def _cosine_similarity(a: Array, b: Array, scale: Array) -> Array:
    dtype, rank = jnp.result_type(a, b, scale, float), max(a.ndim, b.ndim)
    wide = dtypes.accumulator(dtype)
    a = record_no_kernel("cosine_similarity", a)
    a, b = (_unit(lax.broadcast_to_rank(x.astype(wide), rank)) for x in (a, b))
    return (scale.astype(wide) * jnp.sum(a * b, -1)).astype(dtype)


def _unit(x: Array) -> Array:
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), -1, keepdims=True, initial=0))
    x = x / jnp.where(largest == 0, 1, largest)
    squares = jnp.sum(x * x, -1, keepdims=True)
    return x * jnp.where(squares == 0, 0, lax.rsqrt(jnp.where(squares == 0, 1, squares)))
