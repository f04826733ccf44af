"""The equations of the LSTM."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.dense.activations import Activation, CustomActivation

Weights = tuple[Array, Array, Array, Array | None]  # kernel, recurrent_kernel, bias, peephole
Carry = tuple[Array, Array]  # c in at least float32, and h in the type of x and the weights.


class CellOptions(NamedTuple):
    """The static options of one step."""

    forget_bias: float
    cell_clip: float | None
    gate_fn: Activation | CustomActivation
    activation_fn: Activation | CustomActivation
    precision: lax.Precision | None

    @property
    def is_custom(self) -> bool:
        return None in (self.gate_fn.name, self.activation_fn.name)


class CellStep(NamedTuple):
    """Everything that one step computes, in the type of `c`."""

    i: Array
    f: Array
    g: Array
    o: Array
    c: Array
    activated_c: Array
    h: Array


def cell(options: CellOptions, weights: Weights, carry: Carry, x: Array) -> tuple[Carry, Array]:
    new = step(options, weights, carry, x)
    h = new.h.astype(x.dtype)
    return (new.c, h), h


def step(options: CellOptions, weights: Weights, carry: Carry, x: Array) -> CellStep:
    (kernel, recurrent_kernel, bias, peephole), (c, h) = weights, carry
    wide = c.dtype

    def dot(a: Array, b: Array) -> Array:
        return jnp.dot(a, b, precision=options.precision, preferred_element_type=wide)

    def peep(total: Array, row: int, c: Array) -> Array:
        return total if peephole is None else total + peephole[row].astype(wide) * c

    bias = bias.astype(wide)
    if options.forget_bias:
        bias += np.repeat(np.array([0, options.forget_bias, 0, 0], wide), len(c))
    i, f, g, o = jnp.split(dot(x, kernel) + dot(h, recurrent_kernel) + bias, 4)
    i, f = _apply(options, "gate_fn", peep(i, 0, c)), _apply(options, "gate_fn", peep(f, 1, c))
    g = _apply(options, "activation_fn", g)
    c = f * c + i * g
    if bound := options.cell_clip:  # Unlike `jnp.clip`, this passes no gradient at the bound.
        c = jnp.where(jnp.abs(c) >= bound, jnp.where(c > 0, bound, -bound), c)
    o = _apply(options, "gate_fn", peep(o, 2, c))
    activated_c = _apply(options, "activation_fn", c)
    return CellStep(i, f, g, o, c, activated_c, o * activated_c)


def _apply(options: CellOptions, name: str, x: Array) -> Array:
    activation = getattr(options, name)
    if activation.name:
        return activation.forward(x)
    y: Any = activation.forward(x[None])  # A caller's own function sees a batch of one row.
    if (shapes := [jnp.shape(leaf) for leaf in jax.tree.leaves(y)]) != [(1, *x.shape)]:
        raise ValueError(
            f"{name} must keep its input's shape, but for {(1, *x.shape)} it gives {shapes}"
        )
    return y.reshape(x.shape).astype(x.dtype)
