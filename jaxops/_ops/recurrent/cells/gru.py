"""The equations of the GRU, which resets after the recurrent product or before it."""

import jax.numpy as jnp
from jax import Array

from jaxops._ops.recurrent.cells.options import CellOptions, dropped

Weights = tuple[Array, Array, Array, Array | None]  # kernel, recurrent_kernel, bias, recurrent_bias


def cell(
    options: CellOptions, weights: Weights, h: Array, x: Array, keep: Array | None = None
) -> tuple[Array, Array]:
    """The carry `h` is at least float32. The output has the type of x and the weights."""
    kernel, recurrent_kernel, bias, recurrent_bias = weights
    xr, xz, xn = jnp.split(options.dot(x, kernel) + bias.astype(h.dtype), 3)
    if recurrent_bias is None:
        for_gates, for_n = jnp.split(recurrent_kernel, [2 * len(h)], axis=1)
        hr, hz = jnp.split(options.dot(dropped(h, keep), for_gates), 2)
        hn = options.dot(options.gate(xr + hr) * dropped(h, keep), for_n)
    else:
        hr, hz, hn = jnp.split(options.dot(dropped(h, keep), recurrent_kernel), 3)
        hn = options.gate(xr + hr) * (hn + recurrent_bias.astype(h.dtype))
    z, n = options.gate(xz + hz), options.activate(xn + hn)
    h = z * h + (1 - z) * n
    return h, h.astype(x.dtype)
