"""Checks of the static options that the LSTM's public functions share."""

import math
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import ClosedJaxpr
from jaxops._ops.dense import activations
from jaxops._ops.recurrent.reference import CellOptions


def check_cell(
    forget_bias: Any,
    cell_clip: Any,
    gate_fn: Any = "sigmoid",
    activation_fn: Any = "tanh",
    precision: Any = None,
) -> CellOptions:
    """The options of one step, with one spelling for each meaning."""
    clip = 0.0 if cell_clip is None else check.number("cell_clip", cell_clip)
    return CellOptions(
        forget_bias=check.number("forget_bias", forget_bias),
        cell_clip=clip if 0 < clip < math.inf else None,
        gate_fn=activations.resolve("gate_fn", gate_fn),
        activation_fn=activations.resolve("activation_fn", activation_fn),
        precision=check.precision(precision),
    )


def check_implementation(implementation: Any) -> Implementation | None:
    """The name of an implementation, or None for the best one."""
    check.implementation(implementation, Implementation)
    return implementation


def custom_state(cell: CellOptions, hidden: int) -> bytes | None:
    """Check the caller's own functions, and describe what they compute now.

    JAX caches by a function's identity, but a module's parameters may change between two calls.
    The result is None if a function holds a traced value, such as a slope that is being learned.
    """
    functions = {"gate_fn": cell.gate_fn, "activation_fn": cell.activation_fn}
    traces = [
        _trace(name, activation.forward, (1, hidden))
        for name, activation in functions.items()
        if activation.name is None
    ]
    if any(isinstance(constant, Tracer) for trace in traces for constant in trace.consts):
        return None
    return b"".join(str(trace).encode() + pickle.dumps(trace.consts) for trace in traces)


def _trace(name: str, function: Callable[[Array], Array], shape: check.Shape) -> ClosedJaxpr:
    # The lambda keeps the function, and so its tracers, out of JAX's caches.
    row = jax.ShapeDtypeStruct(shape, jnp.float32)
    traced, result = jax.make_jaxpr(lambda x: function(x), return_shape=True)(row)
    shapes = [output.shape for output in jax.tree.leaves(result)]
    if shapes != [shape]:
        raise ValueError(f"{name} must keep its input's shape, but for {shape} it gives {shapes}")
    return traced
