"""The specification of the LSTM. Every implementation has the signature and results of `lstm` here.

This version also supplies forward-mode and higher derivatives for all the others.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxops._checks import dtypes
from jaxops._ops.dense.activations import Activation, CustomActivation

# kernel, recurrent_kernel, bias, peephole: all of the type of x.
Weights = tuple[
    Float[Array, "I G"], Float[Array, "H G"], Float[Array, " G"], Float[Array, "3 H"] | None
]
Carry = tuple[Float[Array, "B H"], Float[Array, "B H"]]  # c in at least float32, h like x.
Inputs = Float[Array, "T B I"]
Flags = Bool[Array, "T B"] | None
Peephole = Float[Array, "3 H"] | tuple[Float[Array, "B H"], ...] | None  # Shared, or per sequence.
# The last carry, every h, and every c if asked for.
Results = tuple[Carry, Float[Array, "T B H"], Float[Array, "T B H"] | None]


class CellOptions(NamedTuple):
    """The static options of one step."""

    forget_bias: float
    cell_clip: float | None
    gate_fn: Activation | CustomActivation
    activation_fn: Activation | CustomActivation
    precision: lax.Precision | None


class CellStep(NamedTuple):
    """Everything that one step computes."""

    i: Array
    f: Array
    g: Array
    o: Array
    c: Array
    activated_c: Array
    h: Array


def lstm(
    weights: Weights,
    carry: Carry,
    x: Inputs,
    live: Flags,
    clear: Flags,
    *,
    cell: CellOptions,
    reverse: bool,
    return_cells: bool,
) -> Results:
    """Run the LSTM over time.

    A step that is not `live` leaves the carry alone and outputs zeros. Where `clear` is set, the
    step starts from zeros. None means that every step is live, or that none clears.
    """

    def scan_step(carry: Carry, inputs: tuple) -> tuple:
        x, live, clear = inputs
        # A padded step computes on zeros, so that no NaN can enter a gradient through it.
        c, h = (keep_rows(live, drop_rows(clear, state)) for state in carry)
        new = step(weights, c, h, keep_rows(live, x), cell)
        c, h = new.c, new.h.astype(x.dtype)
        outputs = keep_rows(live, h), keep_rows(live, c) if return_cells else None
        return (keep_rows(live, c, carry[0]), keep_rows(live, h, carry[1])), outputs

    carry, (ys, cs) = lax.scan(scan_step, carry, (x, live, clear), reverse=reverse)
    return carry, ys, cs


def step(weights: Weights, c: Array, h: Array, x: Array, cell: CellOptions) -> CellStep:
    """One step, computed in the type of `c`."""
    kernel, recurrent_kernel, bias, peephole = weights
    sums = dot(x, kernel, cell) + dot(h, recurrent_kernel, cell) + bias.astype(c.dtype)[None]
    return apply_gates(sums, c, peephole, cell)


def apply_gates(sums: Array, c: Array, peephole: Peephole, cell: CellOptions) -> CellStep:
    """The part of a step that follows the matrix products, whose `sums` are [B, 4H]."""

    def gate(x: Array) -> Array:
        return cell.gate_fn.forward(x).astype(x.dtype)

    def activate(x: Array) -> Array:
        return cell.activation_fn.forward(x).astype(x.dtype)

    def peep(total: Array, row: int, c: Array) -> Array:
        if peephole is None:
            return total
        return total + lax.broadcast_to_rank(peephole[row], 2).astype(c.dtype) * c

    i, f, g, o = jnp.split(sums, 4, axis=-1)
    i = gate(peep(i, 0, c))
    f = gate(peep(f, 1, c) + cell.forget_bias)
    g = activate(g)
    c = clip(f * c + i * g, cell.cell_clip)
    o = gate(peep(o, 2, c))
    activated_c = activate(c)
    return CellStep(i, f, g, o, c, activated_c, o * activated_c)


def clip(c: Array, bound: float | None) -> Array:
    """Unlike `jnp.clip`, this passes no gradient at the bound itself."""
    return c if bound is None else jnp.where(jnp.abs(c) >= bound, jnp.sign(c) * bound, c)


def dot(a: Array, b: Array, cell: CellOptions) -> Array:
    """A matrix product that accumulates, and returns, at least float32."""
    wide = dtypes.accumulator(a.dtype)
    return jnp.dot(a, b, precision=cell.precision, preferred_element_type=wide)


def keep_rows(flags: Array | None, rows: Array, otherwise: Array | int = 0) -> Array:
    """The rows whose flag is set, or all of them. Unlike a product, a selection stops NaN."""
    return rows if flags is None else jnp.where(flags[..., None], rows, otherwise)


def drop_rows(flags: Array | None, rows: Array) -> Array:
    """Zeros for the rows whose flag is set, if any."""
    return rows if flags is None else jnp.where(flags[..., None], 0, rows)
