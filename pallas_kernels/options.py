"""The static options that more than one kernel is handed."""

from typing import Protocol

import jax
from jax import Array, lax

# The values of `jax_default_matmul_precision` that ask for no more than TF32.
_COARSE = (None, "default", "high", "bfloat16", "tensorfloat32", "BF16_BF16_F32", "TF32_TF32_F32")


class Activation(Protocol):
    """A function, and its backward pass in terms of its output. A caller's own has no name."""

    @property
    def name(self) -> str | None: ...
    def forward(self, x: Array, /) -> Array: ...
    def backward(self, grad: Array, y: Array, /) -> Array: ...


def allows_tf32(precision: lax.Precision | None) -> bool:
    if precision is None:
        return jax.config.jax_default_matmul_precision in _COARSE
    return precision != lax.Precision.HIGHEST
