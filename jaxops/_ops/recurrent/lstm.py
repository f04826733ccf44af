"""The public LSTM: its initial weights and carry, one step, a whole sequence, and a stack."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent import kinds, layer, stack
from jaxops._ops.recurrent.kinds import LSTM
from jaxops._ops.recurrent.options import check_cell
from jaxops._ops.recurrent.weights import LSTMCarry, LSTMWeights

CarriesLike = Sequence[Sequence[tuple[ArrayLike, ArrayLike] | None]]


def lstm_init(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    peephole: bool = False,
    dtype: DTypeLike = jnp.float32,
) -> LSTMWeights:
    """New weights, drawn as Flax draws them.

    The kernel is LeCun normal, each gate's recurrent kernel is orthogonal, and the rest is zero.

    Args:
        key: From `jax.random.key`.
        in_features: I, the width of the inputs.
        hidden_features: H, the number of hidden units.
        peephole: Whether the gates i, f and o also read the cell state.
        dtype: The type of the weights.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5, peephole=True)
    >>> [w.shape for w in weights]
    [(3, 20), (5, 20), (20,), (3, 5)]
    """
    return kinds.init(LSTM, key, in_features, hidden_features, peephole, dtype)


def lstm_zero_carry(
    weights: LSTMWeights, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
) -> LSTMCarry:
    """A carry of zeros, with the types that `lstm_cell` returns, so that `lax.scan` accepts it.

    Args:
        weights: The LSTM's weights.
        batch_shape: The axes before H.
        dtype: The type of the inputs to come, if it is wider than that of the weights.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5, dtype=jnp.bfloat16)
    >>> jaxops.lstm_zero_carry(weights, (2,))
    LSTMCarry(c=float32[2,5], h=bfloat16[2,5])
    """
    weights = kinds.check_weights(LSTM, weights)
    inputs = None if dtype is None else check.float_dtype("dtype", dtype)
    dtype = jnp.result_type(*jax.tree.leaves((weights, inputs)))
    return kinds.zero_carry(LSTM, batch_shape, kinds.hidden_size(weights), dtype)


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
        carry: `(c, h)`, each `[*batch, H]`, or None to start from `reset_carry`.
        x: The input `[*batch, I]`.
        reset: Booleans `[*batch]`. Where True, the step starts from `reset_carry`.
        reset_carry: `(c, h)`, each `[H]`, or None for zeros. It has a gradient.
        forget_bias: Added to the forget gate. Static.
        cell_clip: The bound on `|c|`. None, or a value of zero or less, is no bound. Static.
        gate_fn: The gates' activation: a name in `ACTIVATIONS`, or any function of one sequence's
            row, `[1, H]`.
        activation_fn: The activation of `g` and of `c'`, given in the same way.
        precision: Of the matrix products: a `lax.Precision`, or its name.
        implementation: "xla", "simd" (the CPU kernel), "pallas" (the GPU kernel), "interpret" (that
            kernel, interpreted), or None to choose. A named one that cannot run raises
            `ValueError`.

    Returns:
        The new carry, and its `h`.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5)
    >>> carry, h = jaxops.lstm_cell(weights, None, jnp.ones((2, 3)))
    >>> carry, h = jaxops.lstm_cell(weights, carry, jnp.ones((2, 3)), reset=[True, False])
    >>> h.shape
    (2, 5)
    """
    cell = check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision)
    options = {"reset": reset, "reset_carry": reset_carry, "implementation": implementation}
    return layer.one_step(LSTM, cell, weights, carry, x, **options)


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
    """An LSTM over whole sequences.

    Each step is `lstm_cell`, which gives the equations and describes `forget_bias`, `cell_clip`,
    `gate_fn`, `activation_fn`, `precision` and `implementation`.

    A padded step leaves the carry alone and outputs zeros. Whatever the padding holds, even NaN,
    reaches no output and no gradient.

    Args:
        weights: From `lstm_init`.
        x: The inputs `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`.
        initial_carry: `(c, h)`, each `[*batch, H]`, or None to start from `reset_carry`.
        seq_lengths: Integers `[*batch]`. The steps from each length on are padding. Lists and NumPy
            arrays must lie in `[0, T]`; a JAX array is clamped to it.
        mask: Booleans, like `x` without its last axis. False is padding.
        resets: Booleans of that shape too. True marks the first step of a segment, in input order.
            Each segment starts from `reset_carry`, and nothing crosses between two.
        reset_carry: `(c, h)`, each `[H]`, or None for zeros. It has a gradient.
        reverse: Run from each row's last real step to its first. Outputs stay in input order.
        time_major: Whether time is the first axis of `x`, `mask`, `resets` and the outputs.
        checkpoint_every: Save only one carry for every so many steps, and recompute the rest in
            the backward pass.

    Returns:
        The last carry, and the outputs `[*batch, T, H]` or `[T, *batch, H]`.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5)
    >>> carry, outputs = jaxops.lstm(weights, jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> outputs.shape
    (2, 4, 5)
    >>> outputs.any(axis=-1).tolist()
    [[True, True, True, True], [True, False, False, False]]
    """
    return layer.sequence(
        LSTM,
        check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision),
        weights,
        x,
        initial_carry=initial_carry,
        seq_lengths=seq_lengths,
        mask=mask,
        resets=resets,
        reset_carry=reset_carry,
        reverse=reverse,
        time_major=time_major,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )


def stacked_lstm(
    layers: Sequence[Sequence[LSTMWeights]],
    x: ArrayLike,
    *,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
    initial_carry: CarriesLike | None = None,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_carry: CarriesLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Sequence[Sequence[LSTMCarry]], Array]:
    """A stack of LSTM layers, each in one direction or both.

    A layer reads the outputs of the one before, whose directions are joined along the last axis,
    forward first. Layers may differ in size, in their number of directions and in having peepholes.
    The options not listed here are those of `lstm`, and apply to every layer.

    Args:
        layers: For each layer, `(forward,)` or `(forward, backward)`, each an `LSTMWeights`.
        x: The inputs `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`.
        dropout: The chance of zeroing each output of every layer but the last. The rest are scaled
            up to keep their mean. Static, so pass 0 to evaluate. With one layer it warns.
        recurrent_dropout: The chance of zeroing each unit of the `h` that enters the recurrent
            product. Each sequence, layer and direction keeps one mask for all its steps, across
            resets too. The rest are scaled up. Static.
        key: From `jax.random.key`. Needed unless both rates are 0.
        initial_carry: A `(c, h)` for each direction of each layer, nested like `layers`. None, for
            one or for all, starts from the matching `reset_carry`.
        reset_carry: Nested in that way too, each a `(c, h)` with no batch axes, from which every
            segment starts. None, for one or for all, is zeros. It has a gradient.
        reverse: Turn every direction round, so that the forward weights start at each row's end.
            Outputs stay in input order.

    Returns:
        The last carries, and the outputs of the last layer. The carries come in lists or tuples
        as `initial_carry` does, or else as `layers` does. A direction that runs backwards ends
        at its row's first real step.

    >>> keys = iter(jax.random.split(jax.random.key(0), 4))
    >>> layers = [[jaxops.lstm_init(next(keys), i, 5) for _ in range(2)] for i in (3, 10)]
    >>> carries, outputs = jaxops.stacked_lstm(layers, jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> forward, backward = carries[-1]
    >>> outputs.shape, backward.h.shape
    ((2, 4, 10), (2, 5))
    """
    return stack.run(
        LSTM,
        check_cell(forget_bias, cell_clip, gate_fn, activation_fn, precision),
        layers,
        x,
        dropout=dropout,
        recurrent_dropout=recurrent_dropout,
        key=key,
        initial_carry=initial_carry,
        seq_lengths=seq_lengths,
        mask=mask,
        resets=resets,
        reset_carry=reset_carry,
        reverse=reverse,
        time_major=time_major,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )
