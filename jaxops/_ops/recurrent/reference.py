"""The specification of the time loop: the cell itself under `lax.scan`, with padding and resets.

It runs a cell that cannot be fused, and supplies forward-mode and higher derivatives for the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell.parts import Parts
from jaxops._dispatch import sharding
from jaxops._ops.recurrent import padding
from jaxops._ops.recurrent.padding import after_reset, where

Leaves = Sequence[Array]
Results = tuple[Leaves, Leaves]  # The last carry, and the outputs [T, *batch, ...].


class Shared(NamedTuple):
    """What is the same at every step."""

    constants: Mapping[int, Array]  # By the cell's variable.
    per_sequence: Mapping[int, Array]  # Further constants, with the batch axes in front.
    reset_carry: Leaves | None  # With no batch axes. None is zeros.


def loop(
    shared: Shared,
    carry: Leaves,
    inputs: Leaves,
    live: Array | None,
    clear: Array | None,
    *,
    parts: Parts,
    batch_rank: int,
    reverse: bool,
    recompute: bool = False,
) -> Results:
    """Run the cell over `inputs` [T, *batch, ...], which are the values of `parts.inputs`.

    A step that is not `live` leaves the carry alone and outputs zeros. Where `clear` is set, the
    step starts from the reset carry. None means that every step is live, or that none clears.
    With `recompute`, the backward pass keeps only the carry of each step.
    """
    cell, (constants, per_sequence, reset_carry) = parts.cell, shared
    constants = {v: sharding.typed_like(x, cell.types[v]) for v, x in constants.items()}
    stand_in = None
    if live is not None:
        constants = padding.frozen_if_all_padding(live, constants)
        stand_in = _first_step(shared, carry, inputs, live, clear, reverse)

    def one_sequence(own: Mapping[int, Array], carry: Leaves, x: Leaves) -> Results:
        known = {**constants, **own, **dict(zip(parts.carry, carry, strict=True))}
        # A cell that reads no input is given one all the same, which sets the number of steps.
        known |= {v: a.reshape(cell.types[v].shape) for v, a in zip(parts.inputs, x, strict=False)}
        results = map(jnp.asarray, cell.evaluate(cell.results, known, effects=True))
        results = sharding.vary_alike(([*map(sharding.replicated, results)], x))[0]
        return results[: len(carry)], results[len(carry) :]

    def step(carry: Leaves, here: tuple) -> Results:
        x, live, clear = here
        args = per_sequence, after_reset(clear, carry, reset_carry), x
        if stand_in is not None:
            args = jax.tree.map(lambda rows, real: where(live, rows, real), args, stand_in)
        new, outputs = vmap(one_sequence, batch_rank)(*args)
        new = [where(live, *pair) for pair in zip(new, carry, strict=True)]
        return new, [where(live, y) for y in outputs]

    if recompute:
        step = jax.checkpoint(step, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    sequences = list(inputs), live, clear
    if inputs[0].shape[0] == 1:  # So that a cell which calls `lstm_cell` can be fused in turn.
        last, outputs = step(carry, jax.tree.map(lambda a: a.squeeze(0), sequences))
        return last, [y[None] for y in outputs]
    return lax.scan(step, list(carry), sequences, reverse=reverse)


def vmap(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`function` over so many leading axes."""
    return function if axes == 0 else jax.vmap(vmap(function, axes - 1))


def _first_step(
    shared: Shared, carry: Leaves, inputs: Leaves, live: Array, clear: Array | None, reverse: bool
) -> tuple:
    """The arguments of a real step, for the padded ones to repeat."""
    step = padding.first_step(live, reverse)
    row = step.any(0)
    is_cleared = None if clear is None else (step & clear).any(0)
    by_row = shared.per_sequence, after_reset(is_cleared, carry, shared.reset_carry)
    own, start = jax.tree.map(lambda a: padding.pick(row, a), by_row)
    return own, start, [padding.pick(step, x) for x in inputs]
