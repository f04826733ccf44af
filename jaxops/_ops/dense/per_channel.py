"""`prelu` and `add_shared_bias`: one parameter for each block of adjacent features."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import record_no_kernel


def prelu(x: ArrayLike, slope: ArrayLike) -> Array:
    """`x` where it is positive and `slope * x` elsewhere. The derivative at 0 is the slope.

    Args:
        x: `[*batch, N]`.
        slope: A scalar, or `[K]` for K equal blocks of the last axis. K must divide N.

    >>> jaxops.prelu(jnp.array([-2.0, 3.0, -2.0, -4.0]), jnp.array([0.5, 0.25])).tolist()
    [-1.0, 3.0, -0.5, -1.0]
    """
    x = check.array("x", x)
    return _prelu(x, _one_per_block("slope", slope, x))


def add_shared_bias(x: ArrayLike, bias: ArrayLike, *, scale: ArrayLike = 1.0) -> Array:
    """`x + scale * bias`, where each bias covers a block of the last axis.

    Args:
        x: `[*batch, N]`.
        bias: A scalar, or `[K]` for K equal blocks of the last axis. K must divide N.
        scale: A scalar, which may be traced. Pass `scale=1` to keep integers as integers.

    >>> jaxops.add_shared_bias(jnp.zeros((1, 4)), jnp.array([1.0, 2.0]), scale=10).tolist()
    [[10.0, 10.0, 20.0, 20.0]]
    """
    x = check.array("x", x)
    bias = _one_per_block("bias", bias, x)
    return _add_shared_bias(x, bias, check.shaped("scale", scale, (), "a scalar"))


def _one_per_block(name: str, values: ArrayLike, x: Array) -> Array:
    values = check.array(name, values)
    if values.ndim == 0:
        return values
    if values.ndim == 1 and x.ndim > 0:
        blocks, width = values.size, x.shape[-1]
        if blocks == width or (blocks != 0 and width % blocks == 0):
            return values
    raise ValueError(
        f"{name} must be a scalar or have shape [K], where K divides the last axis of x, "
        f"which has shape {x.shape}, got {values.shape}"
    )


def _per_feature(values: Array, x: Array) -> Array:
    """One of `values` for each position on the last axis of `x`, ready to broadcast."""
    if values.ndim == 0:
        return values
    if values.size != x.shape[-1]:
        blocks = values.size, x.shape[-1] // values.size
        values = jnp.broadcast_to(values[:, None], blocks).ravel()
    return jnp.expand_dims(values, range(x.ndim - 1))


@jax.jit
def _prelu(x: Array, slope: Array) -> Array:
    dtype = jnp.result_type(x, slope)
    wide = dtypes.accumulator(dtype)
    x = record_no_kernel("prelu", x).astype(wide)
    return _leaky(x, _per_feature(slope.astype(wide), x)).astype(dtype)


@jax.custom_jvp
def _leaky(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


@_leaky.defjvp
def _leaky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX's own rule would multiply a positive x by zero, which is NaN if it is infinite."""
    (x, slope), (dx, dslope) = primals, tangents
    return _leaky(x, slope), jnp.where(x > 0, dx, slope * dx) + jnp.where(x > 0, 0, x) * dslope


@jax.jit
def _add_shared_bias(x: Array, bias: Array, scale: Array) -> Array:
    dtype = jnp.result_type(x, bias, scale)
    wide = dtypes.accumulator(dtype)
    x = record_no_kernel("add_shared_bias", x).astype(wide)
    return (x + _per_feature(scale.astype(wide) * bias.astype(wide), x)).astype(dtype)
