"""Layers of LSTMs, each in one direction or both, with dropout between them."""

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import Implementation
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent.lstm import lstm
from jaxops._ops.recurrent.options import check_sequences
from jaxops._ops.recurrent.weights import (
    LSTMCarry,
    LSTMWeights,
    check_carry,
    check_reset_carry,
    check_weights,
    split_key,
)

Layers = tuple[tuple[LSTMWeights, ...], ...]
LayersLike = Sequence[Sequence[LSTMWeights]]
Carries = Sequence[Sequence[LSTMCarry]]
CarriesLike = Sequence[Sequence[tuple[ArrayLike, ArrayLike] | None]]


def stacked_lstm(
    layers: LayersLike,
    x: ArrayLike,
    *,
    dropout: float = 0.0,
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
) -> tuple[Carries, Array]:
    """Layers of `lstm`, each in one direction or both. The other options go to every one of them.

    A layer reads the outputs of the one before, whose directions are joined along the last axis,
    forward first. Layers may differ in size, in their number of directions and in having peepholes.

    Args:
        layers: For each layer, `(forward,)` or `(forward, backward)`, each an `LSTMWeights`.
        x: The inputs [*batch, T, I], or [T, *batch, I] if `time_major`.
        dropout: The chance of zeroing each output of every layer but the last. The rest are scaled
            up to keep their mean. Static, so pass 0 to evaluate. With one layer it warns.
        key: From `jax.random.key`. Needed unless `dropout` is 0.
        initial_carry: A `(c, h)` for each direction of each layer, nested like `layers`. None, for
            one or for all, is its `reset_carry`.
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
    nesting = layers if initial_carry is None else initial_carry
    layers = check_layers(layers)
    x, carries = check_inputs("x", x, initial_carry, layers, time_major)
    fresh = check_carries("reset_carry", reset_carry, layers, None)
    reverse = check.boolean("reverse", reverse)
    dropout = check_dropout(dropout)
    if dropout and key is None:
        raise ValueError(f"dropout={dropout} needs a key; to evaluate, pass dropout=0")
    warn_of_unused_dropout(dropout, len(layers))
    keys = split_key(key, len(layers) - 1) if dropout else None
    run = functools.partial(
        lstm,
        seq_lengths=seq_lengths,
        mask=mask,
        resets=resets,
        time_major=time_major,
        checkpoint_every=checkpoint_every,
        forget_bias=forget_bias,
        cell_clip=cell_clip,
        gate_fn=gate_fn,
        activation_fn=activation_fn,
        precision=precision,
        implementation=implementation,
    )

    last = []
    for n, layer in enumerate(layers):
        if n > 0 and keys is not None:
            x = _drop(x, keys[n - 1], dropout)
        results = [
            run(w, x, initial_carry=carries[n][d], reset_carry=fresh[n][d], reverse=reverse != d)
            for d, w in enumerate(layer)
        ]
        last.append([carry for carry, _ in results])
        x = jnp.concatenate([outputs for _, outputs in results], axis=-1)
    return nest_like(nesting, last), x


def check_layers(layers: Any) -> Layers:
    """`layers` as tuples of weights, each of which reads what the layer before it writes."""
    if not _is_sequence(layers):
        raise TypeError(
            f"layers must be a list such as [(forward, backward)], got {type(layers).__name__}"
        )
    if not layers:
        raise ValueError("layers must hold at least one layer, got none")
    checked = tuple(_check_layer(f"layers[{n}]", layer) for n, layer in enumerate(layers))

    features, source = checked[0][0].kernel.shape[0], "the inputs of layers[0][0]"
    for n, layer in enumerate(checked):
        for d, weights in enumerate(layer):
            shape = features, weights.kernel.shape[1]
            check.shaped(f"layers[{n}][{d}].kernel", weights.kernel, shape, f"to take {source}")
        features, source = sum(map(hidden_size, layer)), f"the outputs of layers[{n}]"
    return checked


def check_inputs(
    name: str, x: Any, carries: Any, layers: Layers, time_major: Any
) -> tuple[Array, list[list[LSTMCarry | None]]]:
    """The inputs, and a carry or None for each direction of each layer."""
    x = check_sequences(name, x, time_major)
    shape = (*x.shape[:-1], layers[0][0].kernel.shape[0])
    x = check.shaped(name, x, shape, "a feature for each row of the first layer's kernel")
    batch_shape = x.shape[1:-1] if time_major else x.shape[:-2]
    return x, check_carries("initial_carry", carries, layers, batch_shape)


def check_carries(
    name: str, carries: Any, layers: Layers, batch_shape: check.Shape | None
) -> list[list[LSTMCarry | None]]:
    """A carry or None for each direction of each layer. Reset carries have no `batch_shape`."""
    rows = _one_for_each("layer", name, carries, len(layers))
    for n, layer in enumerate(layers):
        rows[n] = _one_for_each("direction", f"{name}[{n}]", rows[n], len(layer))
        for d, carry in enumerate(rows[n]):
            leaf, hidden = f"{name}[{n}][{d}]", hidden_size(layer[d])
            if batch_shape is None:
                rows[n][d] = check_reset_carry(leaf, carry, hidden)
            elif carry is not None:
                rows[n][d] = check_carry(leaf, carry, (*batch_shape, hidden))
    return rows


def check_dropout(dropout: Any) -> float:
    """A static probability."""
    dropout = check.number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
    return dropout


def warn_of_unused_dropout(dropout: float, num_layers: int) -> bool:
    """Whether it warned. The warning points past Flax's constructors, at the caller's own line."""
    if not dropout or num_layers > 1:
        return False
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("flax", "jax", "jaxops"):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"dropout={dropout} does nothing in an LSTM of one layer, since it comes only between "
        "layers. Pass dropout=0, and apply dropout to the outputs if you want it there.",
        stacklevel=level,
    )
    return True


def hidden_size(weights: LSTMWeights) -> int:
    return weights.recurrent_kernel.shape[0]


def nest_like(model: Sequence[Any], rows: list[list[Any]]) -> Any:
    """Nest `rows` in lists or tuples as `model` is nested. `lax.scan` tells the two apart."""

    def like(model: Any, items: list[Any]) -> Sequence[Any]:
        return items if isinstance(model, list) else tuple(items)

    return like(model, list(map(like, model, rows)))


def _check_layer(name: str, layer: Any) -> tuple[LSTMWeights, ...]:
    expected = f"{name} must be (forward,) or (forward, backward)"
    if not _is_sequence(layer):
        raise TypeError(f"{expected}, got {type(layer).__name__}")
    if len(layer) not in (1, 2):
        raise ValueError(f"{expected}, got {len(layer)} items")
    return tuple(check_weights(weights, f"{name}[{d}]") for d, weights in enumerate(layer))


def _one_for_each(part: str, name: str, items: Any, count: int) -> list[Any]:
    if items is None:
        return [None] * count
    argument = name.partition("[")[0]
    expected = f"{name} must hold an item for each {part}, as in {argument}[layer][direction]"
    if not _is_sequence(items):
        raise TypeError(f"{expected}, got {type(items).__name__}")
    if len(items) != count:
        raise ValueError(f"{expected}: {count} in all, got {len(items)}")
    return list(items)


def _is_sequence(value: Any) -> bool:
    """Our records are tuples too, but one where a list belongs means a level is missing."""
    return isinstance(value, tuple | list) and not isinstance(value, LSTMWeights | LSTMCarry)


@functools.partial(jax.jit, static_argnames="rate")
def _drop(x: Array, key: Array, rate: float) -> Array:
    keep = jax.random.bernoulli(key, 1 - rate, x.shape, out_sharding=jax.typeof(x).sharding)
    scale = 1 / (1 - rate) if rate < 1 else 0
    # Rounded to 16 bits, the scale would shift every output's mean.
    return jnp.where(keep, x.astype(dtypes.accumulator(x.dtype)) * scale, 0).astype(x.dtype)
