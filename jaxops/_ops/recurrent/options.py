"""Checks of the static options that the LSTM's public functions share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._checks import check
from jaxops._dispatch import user_functions
from jaxops._ops.dense import activations
from jaxops._ops.recurrent.reference import CellOptions


def check_cell(
    forget_bias: Any,
    cell_clip: Any,
    gate_fn: Any = "sigmoid",
    activation_fn: Any = "tanh",
    precision: Any = None,
) -> CellOptions:
    """The options of one step, normalised so that equal options share a compilation."""
    clip = 0.0 if cell_clip is None else check.number("cell_clip", cell_clip)
    return CellOptions(
        forget_bias=check.number("forget_bias", forget_bias),
        cell_clip=clip if 0 < clip < math.inf else None,
        gate_fn=activations.resolve("gate_fn", gate_fn),
        activation_fn=activations.resolve("activation_fn", activation_fn),
        precision=check.precision(precision),
    )


def snapshot(cell: CellOptions, hidden: int) -> user_functions.Snapshot:
    """Check the caller's own activation functions, and describe what they compute now."""
    functions = {"gate_fn": cell.gate_fn, "activation_fn": cell.activation_fn}
    custom = {name: entry.forward for name, entry in functions.items() if entry.name is None}

    def call(name: str, x: Array) -> Array:
        result = custom[name](x)
        if (shapes := [jnp.shape(y) for y in jax.tree.leaves(result)]) != [x.shape]:
            raise ValueError(
                f"{name} must keep its input's shape, but for {x.shape} it gives {shapes}"
            )
        return result

    if not custom:
        return b""
    row = jax.ShapeDtypeStruct((1, hidden), jnp.float32)
    return user_functions.snapshot(lambda x: [call(name, x) for name in custom], row)
