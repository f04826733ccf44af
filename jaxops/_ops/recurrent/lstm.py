"""The public LSTM: one step, and a whole sequence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch import user_functions
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.target import find_target
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent.options import check_cell, snapshot
from jaxops._ops.recurrent.run import LoopOptions, run
from jaxops._ops.recurrent.weights import LSTMCarry, LSTMWeights, check_carry, check_weights


def lstm_cell(
    weights: LSTMWeights,
    carry: tuple[ArrayLike, ArrayLike] | None,
    x: ArrayLike,
    *,
    reset: ArrayLike | None = None,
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
        carry: `(c, h)`, each [*batch, H], or None for zeros.
        x: The input [*batch, I].
        reset: Booleans [*batch]. Where True, the step starts from zeros.
        forget_bias: Added to the forget gate. Static.
        cell_clip: The bound on `|c|`. None, zero or less is no bound. Static.
        gate_fn: A name in `ACTIVATIONS`, or any function, which then runs on XLA.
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
    key = snapshot(cell, hidden)
    options = LoopOptions(
        op="lstm_cell",
        cell=cell,
        target=find_target((x, carry, weights)),
        implementation=check.implementation(implementation, Implementation),
        holds_tracer=key is None,
    )
    return _one_step_jit(key, weights, carry, x, reset, options=options)


def lstm(
    weights: LSTMWeights,
    x: ArrayLike,
    *,
    initial_carry: tuple[ArrayLike, ArrayLike] | None = None,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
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
        initial_carry: `(c, h)`, each [*batch, H], or None for zeros.
        seq_lengths: Integers [*batch]. The steps from each length on are padding. Lists and NumPy
            arrays must lie in [0, T]; a JAX array is clamped to it.
        mask: Booleans, like `x` without its last axis. False is padding.
        resets: Booleans of that shape too. True marks the first step of a segment, in input order.
            Each segment starts from zeros and nothing crosses between two, in either direction.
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
    steps, batch_shape = (x.shape[0], x.shape[1:-1]) if time_major else (x.shape[-2], x.shape[:-2])
    hidden = weights.recurrent_kernel.shape[0]
    if initial_carry is not None:
        initial_carry = check_carry("initial_carry", initial_carry, (*batch_shape, hidden))
    lengths = check.lengths(
        "seq_lengths", seq_lengths, batch_shape, "the batch axes of x", steps=steps
    )
    mask = check.flags("mask", mask, x.shape[:-1], "x without its last axis")
    resets = check.flags("resets", resets, x.shape[:-1], "x without its last axis")
    if checkpoint_every is not None:
        checkpoint_every = check.integer("checkpoint_every", checkpoint_every, at_least=1)
    cell = check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision)
    key = snapshot(cell, hidden)
    options = LoopOptions(
        op="lstm",
        cell=cell,
        target=find_target((x, initial_carry, weights)),
        implementation=check.implementation(implementation, Implementation),
        time_major=bool(time_major),
        reverse=check.boolean("reverse", reverse),
        checkpoint_every=checkpoint_every,
        holds_tracer=key is None,
    )
    return _sequence_jit(key, weights, initial_carry, x, lengths, mask, resets, options=options)


def check_sequences(name: str, x: ArrayLike, time_major: bool) -> Array:
    """`x` as an array with an axis of time and one of features."""
    time_major = check.boolean("time_major", time_major)
    return check.ranked(name, x, ("T", "*batch", "I") if time_major else ("*batch", "T", "I"))


def _check_features(x: Array, weights: LSTMWeights) -> Array:
    shape = (*x.shape[:-1], weights.kernel.shape[0])
    return check.shaped("x", x, shape, "a feature for each row of weights.kernel")


def _one_step(
    weights: LSTMWeights,
    carry: LSTMCarry | None,
    x: Array,
    reset: Array | None,
    options: LoopOptions,
) -> tuple[LSTMCarry, Array]:
    resets = None if reset is None else reset[None]
    (c, h), _, _ = run(weights, carry, x[None], None, resets, options)
    return LSTMCarry(c, h), h


def _sequence(
    weights: LSTMWeights,
    carry: LSTMCarry | None,
    x: Array,
    lengths: Array | None,
    mask: Array | None,
    resets: Array | None,
    options: LoopOptions,
) -> tuple[LSTMCarry, Array]:
    time_axis = 0 if options.time_major else x.ndim - 2
    x, live, resets = jax.tree.map(lambda a: jnp.moveaxis(a, time_axis, 0), (x, mask, resets))
    if lengths is not None:
        within = check.steps_within("seq_lengths", lengths, x.shape[0])
        live = within if live is None else live & within
    last, ys, _ = run(weights, carry, x, live, resets, options)
    return LSTMCarry(*last), jnp.moveaxis(ys, 0, time_axis)


_one_step_jit = user_functions.jit(_one_step, "options")
_sequence_jit = user_functions.jit(_sequence, "options")
