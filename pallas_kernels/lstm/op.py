"""The LSTM as a `custom_vjp`: two kernels for the time loop, and XLA for the large matmuls."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import tf32
from pallas_kernels.lstm import backward, flags, forward
from pallas_kernels.lstm.cell import GATES, CellOptionsLike
from pallas_kernels.lstm.config import UNITS, LSTMConfig, LSTMKernelOptions, tiles_for

Weights = tuple[Array, Array, Array, Array | None]  # Kernel, recurrent kernel, bias, peephole.
Carry = tuple[Array, Array]
Result = tuple[Carry, Array, Array | None]


def lstm(
    weights: Weights,
    carry: Carry,
    x: Array,
    live: Array | None,
    clear: Array | None,
    *,
    cell: CellOptionsLike,
    reverse: bool,
    return_cells: bool,
    config: LSTMConfig,
) -> Result:
    """Run an LSTM over `[T, B, I]`. Return the final carry, each `h`, and each `c` or None."""
    kernel, recurrent, bias, peephole = weights
    hidden = len(recurrent)
    extra = tiles_for(hidden) * UNITS - hidden

    def pad(array: Array, parts: int = 1) -> Array:
        """Add hidden units with zero weights, which cannot affect the other units."""
        split = array.reshape(*array.shape[:-1], parts, hidden)
        padded = jnp.pad(split, [(0, 0)] * (split.ndim - 1) + [(0, extra)])
        return padded.reshape(*array.shape[:-1], -1)

    bias = bias.astype(jnp.float32).at[hidden : 2 * hidden].add(cell.forget_bias)
    weights = (
        pad(kernel, GATES),
        jnp.pad(pad(recurrent, GATES), [(0, extra), (0, 0)]),
        pad(bias, GATES),
        None if peephole is None else pad(peephole.astype(jnp.float32)).ravel(),
    )
    if live is not None:
        x = jnp.where(live[..., None], x, 0)  # A NaN here would reach the weights' gradient.
    options = LSTMKernelOptions(cell, reverse, return_cells, hidden, config)
    codes = flags.encode(live, clear, x.dtype)
    result = _padded_lstm(options, weights, (pad(carry[0]), pad(carry[1])), x, codes)
    return jax.tree.map(lambda array: array[..., :hidden], result)


def _forward(
    options: LSTMKernelOptions,
    weights: Weights,
    carry: Carry,
    x: Array,
    codes: Array | None,
    *,
    save: bool,
) -> tuple[Result, Any]:
    kernel, recurrent, bias, peephole = weights
    bias, peephole = _for_each_row((bias, peephole), x)
    projected = jnp.dot(x, tf32.round_in_xla(kernel), precision=options.cell.precision)
    panels = forward.to_panels(recurrent)
    inputs = forward.ForwardInputs(panels, bias, peephole, *carry, projected, codes)
    out = forward.run(inputs, options, save=save)
    return ((out.c, out.h), out.ys, out.cs), (weights, x, codes, out.saved)


def _backward(
    options: LSTMKernelOptions, residuals: Any, cotangents: Result
) -> tuple[Weights, Carry, Array, None]:
    (kernel, recurrent, _, peephole), x, codes, (gates, c_prev, h_prev) = residuals
    (dc, dh), dys, dcs = cotangents
    panels, peephole = backward.to_panels(recurrent), _for_each_row(peephole, x)
    inputs = backward.BackwardInputs(panels, peephole, gates, c_prev, codes, dc, dh, dys, dcs)
    grads = backward.run(inputs, options)
    einsum = functools.partial(jnp.einsum, precision=options.cell.precision)
    weight_grads = (
        einsum("tbi,tbg->ig", x, grads.gates),
        einsum("tbh,tbg->hg", h_prev, grads.gates),
        grads.bias.sum(0),
        None if peephole is None else grads.peephole.sum(0),
    )
    dx = einsum("tbg,ig->tbi", grads.gates, tf32.round_in_xla(kernel))
    return weight_grads, (grads.c, grads.h), dx, None


def _for_each_row(vectors: Any, x: Array) -> Any:
    return jax.tree.map(lambda v: jnp.broadcast_to(v, (x.shape[1], len(v))), vectors)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _padded_lstm(
    options: LSTMKernelOptions, weights: Weights, carry: Carry, x: Array, codes: Array | None
) -> Result:
    return _forward(options, weights, carry, x, codes, save=False)[0]


_padded_lstm.defvjp(functools.partial(_forward, save=True), _backward)
