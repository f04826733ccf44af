"""The equations of the LSTM."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.recurrent.cells.options import CellOptions, dropped

Weights = tuple[Array, Array, Array, Array | None]  # kernel, recurrent_kernel, bias, peephole
Carry = tuple[Array, Array]  # c in at least float32, and h in the type of x and the weights.


class CellStep(NamedTuple):
    """Everything that one step computes, in the type of `c`."""

    i: Array
    f: Array
    g: Array
    o: Array
    c: Array
    activated_c: Array
    h: Array


def cell(
    options: CellOptions, weights: Weights, carry: Carry, x: Array, keep: Array | None = None
) -> tuple[Carry, Array]:
    new = step(options, weights, (carry[0], dropped(carry[1], keep)), x)
    h = new.h.astype(x.dtype)
    return (new.c, h), h


def step(options: CellOptions, weights: Weights, carry: Carry, x: Array) -> CellStep:
    (kernel, recurrent_kernel, bias, peephole), (c, h) = weights, carry
    wide = c.dtype

    def gate(total: Array, row: int, c: Array) -> Array:
        return options.gate(total if peephole is None else total + peephole[row].astype(wide) * c)

    bias = bias.astype(wide)
    if options.forget_bias:
        bias += np.repeat(np.array([0, options.forget_bias, 0, 0], wide), len(c))
    i, f, g, o = jnp.split(options.dot(x, kernel) + options.dot(h, recurrent_kernel) + bias, 4)
    i, f, g = gate(i, 0, c), gate(f, 1, c), options.activate(g)
    c = f * c + i * g
    if bound := options.cell_clip:  # Unlike `jnp.clip`, this passes no gradient at the bound.
        c = jnp.where(jnp.abs(c) >= bound, jnp.where(c > 0, bound, -bound), c)
    o, activated_c = gate(o, 2, c), options.activate(c)
    return CellStep(i, f, g, o, c, activated_c, o * activated_c)
