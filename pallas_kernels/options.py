"""The static options that more than one kernel is handed, and which of them it can take."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# The values of `jax_default_matmul_precision` that ask for no more than TF32.
_COARSE = (None, "default", "high", "bfloat16", "tensorfloat32", "BF16_BF16_F32", "TF32_TF32_F32")


class Activation(Protocol):
    """A function, and its backward pass in terms of its output. A caller's own has no name."""

    @property
    def name(self) -> str | None: ...
    def forward(self, x: Array, /) -> Array: ...
    def backward(self, grad: Array, y: Array, /) -> Array: ...


def reason_against_type(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.float32, jnp.bfloat16, jnp.float16):
        return None
    return f"the GPU kernel takes float32, bfloat16 and float16, not {jnp.dtype(dtype)}"


def reason_against_layer(
    dtype: DTypeLike, precision: lax.Precision | None, *activations: Activation
) -> str | None:
    """Why a kernel cannot multiply on the tensor cores and apply these activations, if so."""
    if any(activation.name is None for activation in activations):
        return "the GPU kernel takes only the activations in jaxops.ACTIVATIONS"
    if jnp.dtype(dtype) == jnp.float32 and not _allows_tf32(precision):
        return "the GPU kernel multiplies float32 as TF32, and a higher precision was asked for"
    return reason_against_type(dtype)


def _allows_tf32(precision: lax.Precision | None) -> bool:
    if precision is None:
        return jax.config.jax_default_matmul_precision in _COARSE
    return precision != lax.Precision.HIGHEST
