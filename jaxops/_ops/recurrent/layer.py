"""One LSTM or GRU, from its public arguments to the time loop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import check, dtypes
from jaxops._dispatch.target import find_target
from jaxops._ops.recurrent import kinds
from jaxops._ops.recurrent.cells.options import CellOptions
from jaxops._ops.recurrent.kinds import Carry, Kind, Weights, check_carry, hidden_size
from jaxops._ops.recurrent.options import (
    Flags,
    LoopOptions,
    are_constants,
    check_flags,
    check_loop,
    check_sequences,
    split_axes,
)
from jaxops._ops.recurrent.run import run


def one_step(
    kind: Kind,
    cell: CellOptions,
    weights: Any,
    carry: Any,
    x: Any,
    *,
    reset: Any,
    reset_carry: Any,
    implementation: Any,
) -> tuple[Carry, Array]:
    given, weights = weights, kinds.check_weights(kind, weights)
    x = _check_features(check.ranked("x", x, ("*batch", "I")), weights)
    name, hidden = "carry" if kind is kinds.LSTM else "h", hidden_size(weights)
    carry = check_carry(kind, name, carry, x.shape[:-1], hidden)
    reset_carry = check_carry(kind, "reset_carry", reset_carry, None, hidden)
    reset = check.flags("reset", reset, x.shape[:-1], "x without its last axis")
    target = find_target((x, carry, weights))
    options = check_loop(f"{kind.name.lower()}_cell", target, implementation)
    options = options._replace(constant_weights=are_constants(given, x))
    function = _one_step if cell.is_custom else _one_step_jit
    return function(weights, carry, reset_carry, x, reset, cell=cell, options=options)


def sequence(
    kind: Kind,
    cell: CellOptions,
    weights: Any,
    x: Any,
    *,
    initial_carry: Any,
    seq_lengths: Any,
    mask: Any,
    resets: Any,
    reset_carry: Any,
    reverse: Any,
    time_major: Any,
    checkpoint_every: Any,
    implementation: Any,
    keep: Array | None = None,
) -> tuple[Carry, Array]:
    """`keep` [*batch, H] is the scaled mask of recurrent dropout."""
    given, weights = weights, kinds.check_weights(kind, weights)
    x = _check_features(check_sequences("x", x, time_major), weights)
    (_, batch_shape), hidden = split_axes(x, time_major), hidden_size(weights)
    carry = check_carry(kind, "initial_carry", initial_carry, batch_shape, hidden)
    reset_carry = check_carry(kind, "reset_carry", reset_carry, None, hidden)
    flags = check_flags(x, time_major, seq_lengths, mask, resets)
    op, target = kind.name.lower(), find_target((x, carry, weights))
    options = check_loop(op, target, implementation, time_major, reverse, checkpoint_every)
    options = options._replace(constant_weights=are_constants(given, x))
    function = _sequence if cell.is_custom else _sequence_jit
    return function(weights, carry, reset_carry, x, flags, keep, cell=cell, options=options)


def promote(
    weights: Weights, carry: Carry, reset_carry: Carry, x: Array, batch_shape: Sequence[int]
) -> tuple[Any, Carry, Carry, Array]:
    """Promote the weights, x and an LSTM's h to one type, and supply a missing carry."""
    hs = [pair[1] for pair in (carry, reset_carry) if isinstance(pair, tuple)]
    dtype = jnp.result_type(*jax.tree.leaves((weights, hs, x)))
    if carry is None and reset_carry is None:
        carry = kinds.zero_carry(kinds.kind_of(weights), batch_shape, hidden_size(weights), dtype)
    elif carry is None:
        carry = jax.tree.map(lambda leaf: lax.broadcast(leaf, batch_shape), reset_carry)
    weights, x = jax.tree.map(lambda a: a.astype(dtype), (weights, x))
    return weights, kinds.typed(carry, dtype), kinds.typed(reset_carry, dtype), x


def _check_features(x: Array, weights: Weights) -> Array:
    shape = (*x.shape[:-1], weights.kernel.shape[0])
    return check.shaped("x", x, shape, "a feature for each row of weights.kernel")


def _one_step(
    weights: Weights, carry: Carry, reset_carry: Carry, x: Array, reset: Array | None, **static: Any
) -> tuple[Carry, Array]:
    flags = Flags(resets=None if reset is None else reset[None])
    new, ys = _sequence(weights, carry, reset_carry, x[None], flags, None, **static)
    return new, new[1] if isinstance(new, tuple) else new.astype(ys.dtype)


def _sequence(
    weights: Weights,
    carry: Carry,
    reset_carry: Carry,
    x: Array,
    flags: Flags,
    keep: Array | None,
    *,
    cell: CellOptions,
    options: LoopOptions,
) -> tuple[Carry, Array]:
    def step(weights: Weights, carry: Carry, inputs: tuple) -> tuple[Carry, Array]:
        new, y = kinds.kind_of(weights).cell(cell, weights, carry, *inputs)
        return kinds.typed(new, y.dtype), y

    _, batch_shape = split_axes(x, options.time_major)
    weights, carry, reset_carry, x = promote(weights, carry, reset_carry, x, batch_shape)
    if keep is not None:
        keep = jnp.expand_dims(
            keep.astype(dtypes.accumulator(x.dtype)), 0 if options.time_major else -2
        )
        keep = jnp.broadcast_to(keep, (*x.shape[:-1], keep.shape[-1]))
    options = options._replace(rough_logistic=not cell.is_custom)
    return run(step, weights, carry, reset_carry, (x, keep), flags, options)


# A caller's own activation is traced at each call, since what it closes over may have changed.
_one_step_jit = jax.jit(_one_step, static_argnames=("cell", "options"))
_sequence_jit = jax.jit(_sequence, static_argnames=("cell", "options"))
