"""The public GRU: its initial weights, one step, a whole sequence, and a stack."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent import kinds, layer, stack
from jaxops._ops.recurrent.kinds import GRU
from jaxops._ops.recurrent.options import check_cell
from jaxops._ops.recurrent.weights import GRUWeights


def gru_init(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    reset_after: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> GRUWeights:
    """New weights, drawn as Linen draws them.

    The kernel is LeCun normal, each gate's recurrent kernel is orthogonal, and the rest is zero.

    Args:
        key: From `jax.random.key`.
        in_features: I, the width of the inputs.
        hidden_features: H, the number of hidden units.
        reset_after: Whether the reset gate acts after the recurrent product, as in PyTorch and
            Flax, or before it. `gru_cell` gives both forms.
        dtype: The type of the weights.

    >>> [w.shape for w in jaxops.gru_init(jax.random.key(0), 3, 5)]
    [(3, 15), (5, 15), (15,), (5,)]
    """
    return kinds.init(GRU, key, in_features, hidden_features, reset_after, dtype)


def gru_cell(
    weights: GRUWeights,
    h: ArrayLike | None,
    x: ArrayLike,
    *,
    reset: ArrayLike | None = None,
    reset_carry: ArrayLike | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One step of a GRU. The options not listed here are those of `lstm_cell`.

    With `Ur`, `Uz` and `Un` for the thirds of `recurrent_kernel`::

        xr, xz, xn = split(x @ kernel + bias, 3)
        r, z = gate_fn(xr + h @ Ur), gate_fn(xz + h @ Uz)
        n = activation_fn(xn + r * (h @ Un + recurrent_bias))  # Reset after,
        n = activation_fn(xn + (r * h) @ Un)                   # or before, if that bias is None.
        h' = z * h + (1 - z) * n

    Args:
        weights: From `gru_init`.
        h: The carry `[*batch, H]`, or None to start from `reset_carry`.
        x: The input `[*batch, I]`.
        reset: Booleans `[*batch]`. Where True, the step starts from `reset_carry`.
        reset_carry: `[H]`, or None for zeros. It has a gradient.

    Returns:
        The new carry, in at least float32, and the output: the same values in the type of `x`
        and the weights.

    >>> weights = jaxops.gru_init(jax.random.key(0), 3, 5)
    >>> h, y = jaxops.gru_cell(weights, None, jnp.ones((2, 3)))
    >>> h, y = jaxops.gru_cell(weights, h, jnp.ones((2, 3)), reset=[True, False])
    >>> y.shape
    (2, 5)
    """
    cell = check_cell(0.0, None, gate_fn, activation_fn, precision)
    options = {"reset": reset, "reset_carry": reset_carry, "implementation": implementation}
    return layer.one_step(GRU, cell, weights, h, x, **options)


def gru(
    weights: GRUWeights,
    x: ArrayLike,
    *,
    initial_carry: ArrayLike | None = None,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_carry: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """A GRU over whole sequences: `gru_cell` at every step, with the options of `lstm`.

    Args:
        weights: From `gru_init`.
        x: The inputs `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`.
        initial_carry: `[*batch, H]`, or None to start from `reset_carry`.
        reset_carry: `[H]`, or None for zeros. It has a gradient.

    Returns:
        The last carry, in at least float32, and the outputs `[*batch, T, H]` or `[T, *batch, H]`.

    >>> weights = jaxops.gru_init(jax.random.key(0), 3, 5)
    >>> h, outputs = jaxops.gru(weights, jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> outputs.any(axis=-1).tolist()
    [[True, True, True, True], [True, False, False, False]]
    """
    return layer.sequence(
        GRU,
        check_cell(0.0, None, gate_fn, activation_fn, precision),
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


def stacked_gru(
    layers: Sequence[Sequence[GRUWeights]],
    x: ArrayLike,
    *,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
    initial_carry: Sequence[Sequence[ArrayLike | None]] | None = None,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_carry: Sequence[Sequence[ArrayLike | None]] | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    gate_fn: ActivationLike = "sigmoid",
    activation_fn: ActivationLike = "tanh",
    precision: check.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Sequence[Sequence[Array]], Array]:
    """A stack of GRU layers, each in one direction or both.

    The arguments and results are those of `stacked_lstm`, with `GRUWeights` in `layers` and one
    array for each carry. The layers may also differ in whether they reset after the recurrent
    product or before it.

    >>> keys = iter(jax.random.split(jax.random.key(0), 4))
    >>> layers = [[jaxops.gru_init(next(keys), i, 5) for _ in range(2)] for i in (3, 10)]
    >>> carries, outputs = jaxops.stacked_gru(layers, jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> outputs.shape, carries[-1][1].shape
    ((2, 4, 10), (2, 5))
    """
    return stack.run(
        GRU,
        check_cell(0.0, None, gate_fn, activation_fn, precision),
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
