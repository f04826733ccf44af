"""The static options of a cell's step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._ops.dense.activations import Activation, CustomActivation


class CellOptions(NamedTuple):
    forget_bias: float  # This and the next are the LSTM's alone.
    cell_clip: float | None
    gate_fn: Activation | CustomActivation
    activation_fn: Activation | CustomActivation
    precision: lax.Precision | None

    @property
    def is_custom(self) -> bool:
        return None in (self.gate_fn.name, self.activation_fn.name)

    def dot(self, vector: Array, matrix: Array) -> Array:
        """It reads the matrix's type, and gives at least float32."""
        wide, vector = dtypes.accumulator(matrix.dtype), vector.astype(matrix.dtype)
        return jnp.dot(vector, matrix, precision=self.precision, preferred_element_type=wide)

    def gate(self, x: Array) -> Array:
        return _apply("gate_fn", self.gate_fn, x)

    def activate(self, x: Array) -> Array:
        return _apply("activation_fn", self.activation_fn, x)


def dropped(h: Array, keep: Array | None) -> Array:
    """`h` as it enters a recurrent product. `keep` is the scaled mask of recurrent dropout."""
    return h if keep is None else keep * h.astype(keep.dtype)


def _apply(name: str, activation: Activation | CustomActivation, x: Array) -> Array:
    if activation.name:
        return activation.forward(x)
    y: Any = activation.forward(x[None])  # A caller's own function sees a batch of one row.
    if (shapes := [jnp.shape(leaf) for leaf in jax.tree.leaves(y)]) != [(1, *x.shape)]:
        raise ValueError(
            f"{name} must keep its input's shape, but for {(1, *x.shape)} it gives {shapes}"
        )
    return y.reshape(x.shape).astype(x.dtype)
