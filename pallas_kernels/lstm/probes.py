"""Probes for each dtype and activation, all options and none, and each placement of the weights."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.lstm import candidates, lstm
from pallas_kernels.options import ActivationProtocol
from pallas_kernels.probing import with_gradients


class _ProbeCellOptions(NamedTuple):
    gate_fn: ActivationProtocol
    activation_fn: ActivationProtocol
    cell_clip: float | None
    forget_bias: float = 1.0
    precision: None = None


def run(
    sigmoid: ActivationProtocol,
    relu: ActivationProtocol,
    tanh: ActivationProtocol,
    linear: ActivationProtocol,
) -> list[Any]:
    return [
        _probe("float32", 385, relu, linear, options=True),
        _probe("float16", 64, sigmoid, tanh, options=False),
        _probe("bfloat16", 513, sigmoid, tanh, options=True),
    ]


def _probe(
    dtype: str, hidden: int, gate: ActivationProtocol, output: ActivationProtocol, *, options: bool
) -> Any:
    zeros, gates = functools.partial(jnp.zeros, dtype=dtype), 4 * hidden
    peephole, flags = (zeros((3, hidden)), jnp.zeros((19, 11), bool)) if options else (None, None)
    loop = functools.partial(
        lstm,
        live=flags,
        clear=flags,
        cell=_ProbeCellOptions(gate, output, 1.0 if options else None),
        reverse=options,
        return_cells=options,
        config=candidates(hidden, dtype)[0],
    )
    weights = zeros((3, gates)), zeros((hidden, gates)), zeros(gates), peephole
    carry = jnp.zeros((11, hidden), jnp.float32), zeros((11, hidden))
    return with_gradients(loop, weights, carry, zeros((19, 11, 3)))
