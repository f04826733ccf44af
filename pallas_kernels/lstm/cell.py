"""The arithmetic of one step, on tiles of float32 in registers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.options import Activation

GATES = 4  # In the order i, f, g, o.


class Cell(Protocol):
    """The static options, as the caller supplies them."""

    @property
    def forget_bias(self) -> float: ...
    @property
    def cell_clip(self) -> float | None: ...
    @property
    def precision(self) -> lax.Precision | None: ...
    @property
    def gate_fn(self) -> Activation: ...
    @property
    def activation_fn(self) -> Activation: ...


class Step(NamedTuple):
    """Everything that a step computes. The backward kernel computes it again."""

    c_prev: Array
    i: Array
    f: Array
    g: Array
    o: Array
    c: Array
    squashed: Array  # The activation of `c`.
    h: Array


class Slopes(NamedTuple):
    """The derivatives of the unclipped `c` by the first four, and of `h` by the last two."""

    i: Array
    f: Array
    g: Array
    c_prev: Array
    o: Array
    c: Array


def advance(cell: Cell, gates: Sequence[Array], c_prev: Array, peephole: Sequence[Array]) -> Step:
    """Take a step from the gates' pre-activations. `peephole` is empty or has three tiles."""
    i, f, g, o = gates
    if peephole:
        i, f = i + peephole[0] * c_prev, f + peephole[1] * c_prev
    i, f, g = _apply(cell.gate_fn, i), _apply(cell.gate_fn, f), _apply(cell.activation_fn, g)
    c = f * c_prev + i * g
    if cell.cell_clip is not None:
        c = jnp.minimum(jnp.maximum(c, -cell.cell_clip), cell.cell_clip)
    o = _apply(cell.gate_fn, o + peephole[2] * c if peephole else o)
    squashed = _apply(cell.activation_fn, c)
    return Step(c_prev, i, f, g, o, c, squashed, o * squashed)


def slopes(cell: Cell, step: Step, peephole: Sequence[Array]) -> Slopes:
    """Differentiate a step. None of this has to wait for the gradient of `h`."""
    gate, activation = cell.gate_fn.backward, cell.activation_fn.backward
    i, f, g = gate(step.g, step.i), gate(step.c_prev, step.f), activation(step.i, step.g)
    o, c, c_prev = gate(step.squashed, step.o), activation(step.o, step.squashed), step.f
    if peephole:
        c, c_prev = c + o * peephole[2], c_prev + i * peephole[0] + f * peephole[1]
    return Slopes(i, f, g, c_prev, o, c)


def retreat(
    cell: Cell, step: Step, slope: Slopes, dc: Array, dh: Array
) -> tuple[list[Array], Array]:
    """The gradients of the pre-activations and of `c_prev`, from those of `c` and `h`."""
    dc = dc + dh * slope.c
    if cell.cell_clip is not None:
        dc = jnp.where(jnp.abs(step.c) < cell.cell_clip, dc, 0.0)
    return [dc * slope.i, dc * slope.f, dc * slope.g, dh * slope.o], dc * slope.c_prev


def _apply(activation: Activation, x: Array) -> Array:
    if activation.name == "sigmoid":
        # One special-function instruction, where an exponential and a reciprocal take two.
        return 0.5 * jnp.tanh(0.5 * x) + 0.5
    return activation.forward(x)
