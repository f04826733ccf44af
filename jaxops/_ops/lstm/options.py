"""Checks of the static options that the LSTM's public functions share."""

import math
import typing
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._dispatch.choice import Implementation
from jaxops._ops import activations, checks
from jaxops._ops.lstm.reference import Cell


def check_cell(
    forget_bias: Any,
    cell_clip: Any,
    gate_fn: Any = "sigmoid",
    activation_fn: Any = "tanh",
    precision: Any = None,
) -> Cell:
    """The options of one step, with one spelling for each meaning."""
    clip = 0.0 if cell_clip is None else checks.number("cell_clip", cell_clip)
    return Cell(
        forget_bias=checks.number("forget_bias", forget_bias),
        cell_clip=clip if 0 < clip < math.inf else None,
        gate_fn=activations.resolve("gate_fn", gate_fn),
        activation_fn=activations.resolve("activation_fn", activation_fn),
        precision=checks.precision(precision),
    )


def check_implementation(implementation: Any) -> Implementation | None:
    """The name of an implementation, or None for the best one."""
    checks.one_of("implementation", implementation, (None, *typing.get_args(Implementation)))
    return implementation


def holds_tracer(cell: Cell, hidden: int) -> bool:
    """Whether one of the cell's functions closes over a traced value."""
    row = jax.ShapeDtypeStruct((1, hidden), jnp.float32)
    return any(activations.closes_over_tracer(f, row) for f in (cell.gate_fn, cell.activation_fn))
