"""Either loop on whole arrays: padding to whole tiles, and the shifts in time that it needs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.recurrent import backward, flags, forward
from pallas_kernels.recurrent.config import UNITS, KernelOptions, LoopConfig, tiles_for
from pallas_kernels.recurrent.steps import BackwardStep, ForwardStep, LoopOperands


def recurrent(
    step: ForwardStep | BackwardStep,
    operands: LoopOperands,
    *,
    steps: int,
    reverse: bool,
    config: LoopConfig,
) -> Any:
    """Run `step` over time. `reverse` is the direction of the forward loop, for both.

    All operands but the matrix have been through `pad`, and all results need `unpad`.
    """
    hidden, batch = len(operands.matrix), len(operands.carry[0])
    padded = tiles_for(hidden) * UNITS
    like = jax.ShapeDtypeStruct((steps, batch, padded), operands.matrix.dtype)
    if operands.live is None and not operands.inputs:  # The loop must have a copy to wait for.
        operands = operands._replace(live=jnp.ones((steps, batch), bool))
    operands = operands._replace(
        matrix=jnp.pad(pad(operands.matrix, hidden), [(0, padded - hidden), (0, 0)]),
        vectors=[lax.broadcast(vector, [batch]) for vector in operands.vectors],
    )
    run = _forward if isinstance(step, ForwardStep) else _backward
    return run(operands, KernelOptions(step, reverse, hidden, config), like)


def pad(arrays: Any, hidden: int) -> Any:
    """Fill each part of each array with zeros, up to a whole number of pairs of tiles."""
    return _resize(arrays, hidden, tiles_for(hidden) * UNITS)


def unpad(arrays: Any, hidden: int) -> Any:
    return _resize(arrays, tiles_for(hidden) * UNITS, hidden)


def _forward(operands: LoopOperands, options: KernelOptions, like: Any) -> Any:
    first, carry, clear = -1 if options.reverse else 0, operands.carry, operands.clear
    reset_carry = [lax.broadcast(leaf, like.shape[1:2]) for leaf in operands.reset_carry or ()]

    def from_next_step(array: Array) -> Array:
        return _shift(array, jnp.zeros_like(array[0]), earlier=not options.reverse)

    if clear is not None:
        resets = zip(reset_carry or [0] * len(carry), carry, strict=True)
        carry = [jnp.where(clear[first, :, None], *pair) for pair in resets]
        clear = from_next_step(clear)
    inputs = forward.ForwardInputs(
        panels=forward.to_panels(operands.matrix),
        vectors=operands.vectors,
        carry=carry,
        reset_carry=reset_carry,
        first_ahead=[array[first] for array in operands.ahead],
        inputs=operands.inputs,
        ahead=list(map(from_next_step, operands.ahead)),
        flags=flags.encode(operands.live, clear, like.dtype),
    )
    return forward.run(inputs, options, like)


def _backward(operands: LoopOperands, options: KernelOptions, like: Any) -> Any:
    panels = backward.to_panels(operands.matrix)
    codes = flags.encode(operands.live, operands.clear, like.dtype)
    inputs = backward.BackwardInputs(
        panels, operands.vectors, operands.carry, operands.inputs, codes
    )
    grads = backward.run(inputs, options, like, has_reset_carry=bool(operands.reset_carry))
    on_time = functools.partial(_shift, earlier=options.reverse)

    def over_rows(arrays: Sequence[Array]) -> list[Array]:
        return [array.sum(0) for array in arrays]

    stacks = [*grads.stacks, *map(on_time, grads.closed, grads.last_closed)]
    return grads.d_carry, over_rows(grads.d_reset_carry), stacks, over_rows(grads.totals)


def _shift(array: Array, edge: Array, *, earlier: bool) -> Array:
    """Move every step by one, and put `edge` in the place that this frees."""
    return jnp.concatenate([array[1:], edge[None]] if earlier else [edge[None], array[:-1]])


def _resize(arrays: Any, old: int, new: int) -> Any:
    def resize(array: Array) -> Array:
        split = array.reshape(*array.shape[:-1], -1, old)
        edges = [(0, 0, 0)] * array.ndim + [(0, new - old, 0)]
        return lax.pad(split, jnp.zeros((), array.dtype), edges).reshape(*array.shape[:-1], -1)

    return arrays if old == new else jax.tree.map(resize, arrays)
