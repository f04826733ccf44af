"""The arithmetic of one step, on tiles of float32 in registers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.options import ActivationProtocol

GATES = 4  # In the order i, f, g, o.


class CellOptionsLike(Protocol):
    """What the kernels read from jaxops's `CellOptions`, which this package cannot import."""

    @property
    def forget_bias(self) -> float: ...
    @property
    def cell_clip(self) -> float | None: ...
    @property
    def precision(self) -> lax.Precision | None: ...
    @property
    def gate_fn(self) -> ActivationProtocol: ...
    @property
    def activation_fn(self) -> ActivationProtocol: ...


class StepValues(NamedTuple):
    """Everything that a forward step computes. The backward kernel recomputes these values."""

    c_prev: Array
    i: Array
    f: Array
    g: Array
    o: Array
    c: Array
    activated_c: Array
    h: Array


class Derivatives(NamedTuple):
    """The unclipped `c`'s derivatives by i, f, g and `c_prev`, and `h`'s by o and `c`."""

    i: Array
    f: Array
    g: Array
    c_prev: Array
    o: Array
    c: Array


def forward_step(
    cell: CellOptionsLike, gates: Sequence[Array], c_prev: Array, peephole: Sequence[Array]
) -> StepValues:
    """Take a step from the gates' pre-activations. `peephole` is empty or has three tiles."""
    i, f, g, o = gates
    if peephole:
        i, f = i + peephole[0] * c_prev, f + peephole[1] * c_prev
    i, f, g = _apply(cell.gate_fn, i), _apply(cell.gate_fn, f), _apply(cell.activation_fn, g)
    c = f * c_prev + i * g
    if cell.cell_clip is not None:
        c = jnp.minimum(jnp.maximum(c, -cell.cell_clip), cell.cell_clip)
    o = _apply(cell.gate_fn, o + peephole[2] * c if peephole else o)
    activated_c = _apply(cell.activation_fn, c)
    return StepValues(c_prev, i, f, g, o, c, activated_c, o * activated_c)


def derivatives(cell: CellOptionsLike, step: StepValues, peephole: Sequence[Array]) -> Derivatives:
    """The part of a backward step that does not have to wait for the gradient of `h`."""
    gate, activation = cell.gate_fn.backward, cell.activation_fn.backward
    i, f, g = gate(step.g, step.i), gate(step.c_prev, step.f), activation(step.i, step.g)
    o, c, c_prev = gate(step.activated_c, step.o), activation(step.o, step.activated_c), step.f
    if peephole:
        c, c_prev = c + o * peephole[2], c_prev + i * peephole[0] + f * peephole[1]
    return Derivatives(i, f, g, c_prev, o, c)


def backward_step(
    cell: CellOptionsLike, step: StepValues, d: Derivatives, dc: Array, dh: Array
) -> tuple[list[Array], Array]:
    """The gradients of the pre-activations and of `c_prev`, from those of `c` and `h`."""
    dc = dc + dh * d.c
    if cell.cell_clip is not None:
        dc = jnp.where(jnp.abs(step.c) < cell.cell_clip, dc, 0.0)
    return [dc * d.i, dc * d.f, dc * d.g, dh * d.o], dc * d.c_prev


def _apply(activation: ActivationProtocol, x: Array) -> Array:
    if activation.name == "sigmoid":
        # One special-function instruction, where an exponential and a reciprocal take two.
        return 0.5 * jnp.tanh(0.5 * x) + 0.5
    return activation.forward(x)
