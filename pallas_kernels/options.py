"""The static options that several kernels share, and the checks on them."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# The values of `jax_default_matmul_precision` that ask for no more than TF32.
_TF32_OR_LOWER = (
    None,
    "default",
    "high",
    "bfloat16",
    "tensorfloat32",
    "BF16_BF16_F32",
    "TF32_TF32_F32",
)


class KernelConfig(NamedTuple):
    """The configuration of every kernel but the time loop. These tile by their operands' shapes."""

    interpret: bool = False


class ActivationProtocol(Protocol):
    """An activation, and its VJP in terms of its output. A user's own activation has no name."""

    @property
    def name(self) -> str | None: ...
    def forward(self, x: Array, /) -> Array: ...
    def backward(self, grad: Array, y: Array, /) -> Array: ...


def reason_against_dtype(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.float32, jnp.bfloat16, jnp.float16):
        return None
    return f"the GPU kernel takes float32, bfloat16 and float16, not {jnp.dtype(dtype)}"


def reason_against_layer(
    dtype: DTypeLike, precision: lax.Precision | None, *activations: ActivationProtocol
) -> str | None:
    """Why a tensor-core kernel cannot run a layer with these options, or None if it can."""
    if any(activation.name is None for activation in activations):
        return "the GPU kernel takes only the activations in jaxops.ACTIVATIONS"
    if jnp.dtype(dtype) == jnp.float32 and not _allows_tf32(precision):
        return "the GPU kernel multiplies float32 as TF32, and a higher precision was asked for"
    return reason_against_dtype(dtype)


def _allows_tf32(precision: lax.Precision | None) -> bool:
    if precision is None:
        return jax.config.jax_default_matmul_precision in _TF32_OR_LOWER
    return precision != lax.Precision.HIGHEST
