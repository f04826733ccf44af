"""The public LSTM: one step, and a whole sequence."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.target import find_target
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent.cells import lstm as equations
from jaxops._ops.recurrent.cells.lstm import Carry, CellOptions, Weights
from jaxops._ops.recurrent.options import (
    check_cell,
    check_flags,
    check_loop,
    check_sequences,
    split_axes,
)
from jaxops._ops.recurrent.run import Flags, LoopOptions, run
from jaxops._ops.recurrent.weights import (
    LSTMCarry,
    LSTMWeights,
    check_carry,
    check_reset_carry,
    check_weights,
)


def lstm_cell(
    weights: LSTMWeights,
    carry: tuple[ArrayLike, ArrayLike] | None,
    x: ArrayLike,
    *,
    reset: ArrayLike | None = None,
    reset_carry: tuple[ArrayLike, ArrayLike] | None = None,
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[LSTMCarry, Array]:
    """One step of an LSTM.

    With `p` for the peepholes, which are zero if absent::

        i, f, g, o = split(x @ kernel + h @ recurrent_kernel + bias, 4)
        c' = gate_fn(f + p[1] * c + forget_bias) * c + gate_fn(i + p[0] * c) * activation_fn(g)
        c' = clip(c', -cell_clip, cell_clip)
        h' = gate_fn(o + p[2] * c') * activation_fn(c')

    Args:
        weights: From `lstm_init`.
        carry: `(c, h)`, each [*batch, H], or None for `reset_carry`.
        x: The input [*batch, I].
        reset: Booleans [*batch]. Where True, the step starts from `reset_carry`.
        reset_carry: `(c, h)`, each [H], or None for zeros. It has a gradient.
        forget_bias: Added to the forget gate. Static.
        cell_clip: The bound on `|c|`. None, zero or less is no bound. Static.
        gate_fn: A name in `ACTIVATIONS`, or any function of one sequence's row, [1, H].
        activation_fn: Likewise.
        precision: Of the matrix products: a `lax.Precision`, or its name.
        implementation: None for the best one. A named one that cannot run raises `ValueError`.

    Returns:
        The new carry, and its `h`.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5)
    >>> carry, h = jaxops.lstm_cell(weights, None, jnp.ones((2, 3)))
    >>> carry, h = jaxops.lstm_cell(weights, carry, jnp.ones((2, 3)), reset=[True, False])
    >>> h.shape
    (2, 5)
    """
    weights = check_weights(weights)
    x = _check_features(check.ranked("x", x, ("*batch", "I")), weights)
    hidden = weights.recurrent_kernel.shape[0]
    if carry is not None:
        carry = check_carry("carry", carry, (*x.shape[:-1], hidden))
    reset = check.flags("reset", reset, x.shape[:-1], "x without its last axis")
    cell = check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision)
    reset_carry = check_reset_carry("reset_carry", reset_carry, hidden)
    options = check_loop("lstm_cell", find_target((x, carry, weights)), implementation)
    function = _one_step if cell.is_custom else _one_step_jit
    return function(weights, carry, reset_carry, x, reset, cell=cell, options=options)


def lstm(
    weights: LSTMWeights,
    x: ArrayLike,
    *,
    initial_carry: tuple[ArrayLike, ArrayLike] | None = None,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_carry: tuple[ArrayLike, ArrayLike] | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[LSTMCarry, Array]:
    """An LSTM over whole sequences: `lstm_cell` at every step, which has the other options.

    A padded step leaves the carry alone and outputs zeros. Whatever the padding holds, even NaN,
    reaches no output and no gradient.

    Args:
        weights: From `lstm_init`.
        x: The inputs [*batch, T, I], or [T, *batch, I] if `time_major`.
        initial_carry: `(c, h)`, each [*batch, H], or None for `reset_carry`.
        seq_lengths: Integers [*batch]. The steps from each length on are padding. Lists and NumPy
            arrays must lie in [0, T]; a JAX array is clamped to it.
        mask: Booleans, like `x` without its last axis. False is padding.
        resets: Booleans of that shape too. True marks the first step of a segment, in input order.
            Each segment starts from `reset_carry`, and nothing crosses between two.
        reset_carry: `(c, h)`, each [H], or None for zeros. It has a gradient.
        reverse: Run from each row's last real step to its first. Outputs stay in input order.
        time_major: Whether time is the first axis of `x`, `mask`, `resets` and the outputs.
        checkpoint_every: Save only one carry for every so many steps, and recompute the rest in
            the backward pass.

    Returns:
        The last carry, and the outputs [*batch, T, H] or [T, *batch, H].

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5)
    >>> carry, outputs = jaxops.lstm(weights, jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> outputs.shape
    (2, 4, 5)
    >>> outputs.any(axis=-1).tolist()
    [[True, True, True, True], [True, False, False, False]]
    """
    weights = check_weights(weights)
    x = _check_features(check_sequences("x", x, time_major), weights)
    hidden = weights.recurrent_kernel.shape[0]
    if initial_carry is not None:
        shape = (*split_axes(x, time_major)[1], hidden)
        initial_carry = check_carry("initial_carry", initial_carry, shape)
    reset_carry = check_reset_carry("reset_carry", reset_carry, hidden)
    flags = check_flags(x, time_major, seq_lengths, mask, resets)
    cell = check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision)
    target = find_target((x, initial_carry, weights))
    options = check_loop("lstm", target, implementation, time_major, reverse, checkpoint_every)
    function = _sequence if cell.is_custom else _sequence_jit
    return function(weights, initial_carry, reset_carry, x, flags, cell=cell, options=options)


def promote(
    weights: Weights,
    carry: Carry | None,
    reset_carry: Carry | None,
    x: Array,
    batch_shape: Sequence[int],
) -> tuple[Weights, Carry, Carry | None, Array]:
    """Promote the weights, h and x to one type. c gets that type too, but at least float32."""
    dtype = jnp.result_type(
        *jax.tree.leaves((weights, carry and carry[1], reset_carry and reset_carry[1], x))
    )
    if carry is None:
        zeros = jnp.zeros(weights[1].shape[0], dtype)
        c, h = (lax.broadcast(leaf, batch_shape) for leaf in reset_carry or (zeros, zeros))
        carry = c, h

    def cast(carry: Carry) -> Carry:
        return carry[0].astype(dtypes.accumulator(dtype)), carry[1].astype(dtype)

    weights, x = jax.tree.map(lambda a: a.astype(dtype), (tuple(weights), x))
    return weights, cast(carry), reset_carry and cast(reset_carry), x


def _check_features(x: Array, weights: LSTMWeights) -> Array:
    shape = (*x.shape[:-1], weights.kernel.shape[0])
    return check.shaped("x", x, shape, "a feature for each row of weights.kernel")


def _one_step(
    weights: Weights,
    carry: Carry | None,
    reset_carry: Carry | None,
    x: Array,
    reset: Array | None,
    *,
    cell: CellOptions,
    options: LoopOptions,
) -> tuple[LSTMCarry, Array]:
    flags = Flags(resets=None if reset is None else reset[None])
    new, _ = _sequence(weights, carry, reset_carry, x[None], flags, cell=cell, options=options)
    return new, new.h


def _sequence(
    weights: Weights,
    carry: Carry | None,
    reset_carry: Carry | None,
    x: Array,
    flags: Flags,
    *,
    cell: CellOptions,
    options: LoopOptions,
) -> tuple[LSTMCarry, Array]:
    args = promote(weights, carry, reset_carry, x, split_axes(x, options.time_major)[1])
    options = options._replace(rough_logistic=not cell.is_custom)
    last, ys = run(functools.partial(equations.cell, cell), *args, flags, options)
    return LSTMCarry(*last), ys


# A caller's own activation is traced at each call, since what it closes over may have changed.
_one_step_jit = jax.jit(_one_step, static_argnames=("cell", "options"))
_sequence_jit = jax.jit(_sequence, static_argnames=("cell", "options"))
