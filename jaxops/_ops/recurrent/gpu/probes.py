"""Probes for each dtype and activation, all options and none, and each placement of the weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._dispatch.target import Target
from jaxops._ops.dense.activations import Activation
from jaxops._ops.recurrent import run as loop
from jaxops._ops.recurrent.cells import gru, lstm
from jaxops._ops.recurrent.cells.options import CellOptions
from jaxops._ops.recurrent.options import Flags, LoopOptions
from pallas_kernels.probing import with_gradients


def run(sigmoid: Activation, relu: Activation, tanh: Activation, linear: Activation) -> list[Any]:
    return [
        _lstm("float32", 385, relu, linear, options=True),
        _lstm("float16", 64, sigmoid, tanh, options=False),
        _lstm("bfloat16", 513, sigmoid, tanh, options=True),
        _gru("float16", 33, sigmoid, tanh),
    ]


def _lstm(dtype: str, hidden: int, gate: Activation, output: Activation, *, options: bool) -> Any:
    zeros, gates = functools.partial(jnp.zeros, dtype=dtype), 4 * hidden
    peephole = zeros((3, hidden)) if options else None
    weights = zeros((3, gates)), zeros((hidden, gates)), zeros(gates), peephole
    cell = CellOptions(1.0, 1.0 if options else None, gate, output, None)
    carry = jnp.zeros(hidden, jnp.float32), zeros(hidden)
    return _probe(functools.partial(lstm.cell, cell), weights, carry, options=options)


def _gru(dtype: str, hidden: int, gate: Activation, output: Activation) -> Any:
    zeros, gates = functools.partial(jnp.zeros, dtype=dtype), 3 * hidden
    weights = zeros((3, gates)), zeros((hidden, gates)), zeros(gates), zeros(hidden)
    cell = functools.partial(gru.cell, CellOptions(0.0, None, gate, output, None))
    return _probe(cell, weights, jnp.zeros(hidden, jnp.float32), options=True)


def _probe(cell: Callable[..., Any], weights: Any, row: Any, *, options: bool) -> Any:
    """The target names no GPU, so that no tuning table is read."""
    target = Target("gpu", "", jax.sharding.get_abstract_mesh())
    static = LoopOptions("probe", target, "pallas", reverse=options, rough_logistic=True)
    mask = jnp.zeros((19, 11), bool) if options else None
    flags = Flags(mask=mask, resets=mask)
    carry = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [11]), row)
    x = jnp.zeros((19, 11, 3), weights[0].dtype)
    function = functools.partial(loop.run, cell, flags=flags, options=static)
    return with_gradients(function, weights, carry, row, x)
