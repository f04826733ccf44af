"""Layers of LSTMs or of GRUs, each in one direction or both, with dropout."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._checks import check, dtypes
from jaxops._ops.recurrent import layer as one_layer
from jaxops._ops.recurrent.cells.options import CellOptions
from jaxops._ops.recurrent.kinds import (
    Carry,
    Kind,
    Weights,
    check_carry,
    check_weights,
    hidden_size,
    kind_of,
    split_key,
)
from jaxops._ops.recurrent.options import check_sequences, split_axes
from jaxops._ops.recurrent.weights import LSTMCarry

Layers = tuple[tuple[Any, ...], ...]  # Of `LSTMWeights`, or of `GRUWeights`.
LayersLike = Sequence[Sequence[Weights]]
Carries = Sequence[Sequence[Carry]]


def run(
    kind: Kind,
    cell: CellOptions,
    layers: Any,
    x: Any,
    *,
    dropout: Any,
    recurrent_dropout: Any,
    key: Any,
    initial_carry: Any,
    reset_carry: Any,
    reverse: Any,
    time_major: Any,
    **options: Any,
) -> tuple[Carries, Array]:
    """The other `options` go to each layer."""
    nesting = layers if initial_carry is None else initial_carry
    given = layers  # Checking may turn a constant into a tracer.
    layers = check_layers(layers, kind)
    x, carries = check_inputs("x", x, initial_carry, layers, time_major)
    fresh = check_carries("reset_carry", reset_carry, layers, None)
    reverse = check.boolean("reverse", reverse)
    dropout = _check_active("dropout", dropout, key)
    recurrent_dropout = _check_active("recurrent_dropout", recurrent_dropout, key)
    warn_of_unused_dropout(dropout, len(layers))
    between, within = len(layers) - 1, sum(map(len, layers)) if recurrent_dropout else 0
    keys: Any = split_key(key, between + within) if dropout or recurrent_dropout else None
    numbers = itertools.count(between)

    def direction(n: int, d: int, x: Array) -> tuple[Carry, Array]:
        keep, weights = None, layers[n][d]
        if recurrent_dropout:
            sizes = hidden_size(weights), bool(time_major)
            keep = _recurrent_mask(x, keys[next(numbers)], recurrent_dropout, *sizes)
        own = {"initial_carry": carries[n][d], "reset_carry": fresh[n][d], "reverse": reverse != d}
        return one_layer.sequence(
            kind, cell, given[n][d], x, keep=keep, time_major=time_major, **own, **options
        )

    last = []
    for n, layer in enumerate(layers):
        if n > 0 and dropout:
            x = _drop(x, keys[n - 1], dropout)
        results = [direction(n, d, x) for d in range(len(layer))]
        last.append([carry for carry, _ in results])
        x = jnp.concatenate([outputs for _, outputs in results], axis=-1)
    return nest_like(nesting, last), x


def check_layers(layers: Any, kind: Kind | None = None) -> Layers:
    """`layers` as tuples of weights, each of which reads what the layer before it writes.

    They must all be of the `kind`, which by default is that of the first.
    """
    if not _is_sequence(layers):
        raise TypeError(
            f"layers must be a list such as [(forward, backward)], got {type(layers).__name__}"
        )
    if not layers:
        raise ValueError("layers must hold at least one layer, got none")
    for n, layer in enumerate(layers):
        _check_directions(f"layers[{n}]", layer)
    kind = kind or kind_of(layers[0][0])
    checked = tuple(
        tuple(check_weights(kind, weights, f"layers[{n}][{d}]") for d, weights in enumerate(layer))
        for n, layer in enumerate(layers)
    )

    features, source = checked[0][0].kernel.shape[0], "the inputs of layers[0][0]"
    for n, layer in enumerate(checked):
        for d, weights in enumerate(layer):
            shape = features, weights.kernel.shape[1]
            check.shaped(f"layers[{n}][{d}].kernel", weights.kernel, shape, f"to take {source}")
        features, source = sum(map(hidden_size, layer)), f"the outputs of layers[{n}]"
    return checked


def check_inputs(
    name: str, x: Any, carries: Any, layers: Layers, time_major: Any
) -> tuple[Array, list[list[Carry]]]:
    """The inputs, and a carry or None for each direction of each layer."""
    x = check_sequences(name, x, time_major)
    shape = (*x.shape[:-1], layers[0][0].kernel.shape[0])
    x = check.shaped(name, x, shape, "a feature for each row of the first layer's kernel")
    _, batch_shape = split_axes(x, time_major)
    return x, check_carries("initial_carry", carries, layers, batch_shape)


def check_carries(
    name: str, carries: Any, layers: Layers, batch_shape: check.Shape | None
) -> list[list[Carry]]:
    """A carry or None for each direction of each layer. Reset carries have no `batch_shape`."""
    rows = _one_for_each("layer", name, carries, len(layers))
    for n, layer in enumerate(layers):
        rows[n] = _one_for_each("direction", f"{name}[{n}]", rows[n], len(layer))
        for d, weights in enumerate(layer):
            sizes = batch_shape, hidden_size(weights)
            rows[n][d] = check_carry(kind_of(weights), f"{name}[{n}][{d}]", rows[n][d], *sizes)
    return rows


def check_dropout(rate: Any, name: str = "dropout") -> float:
    """A static probability."""
    rate = check.number(name, rate)
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {rate}")
    return rate


def _check_active(name: str, rate: Any, key: Any) -> float:
    rate = check_dropout(rate, name)
    if rate and key is None:
        raise ValueError(f"{name}={rate} needs a key; to evaluate, pass {name}=0")
    return rate


def warn_of_unused_dropout(dropout: float, num_layers: int) -> bool:
    """Whether it warned. The warning points past Flax's constructors, at the caller's own line."""
    if not dropout or num_layers > 1:
        return False
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("flax", "jax", "jaxops"):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"dropout={dropout} does nothing in a stack of one layer, since it comes only between "
        "layers. Pass dropout=0, and apply dropout to the outputs if you want it there.",
        stacklevel=level,
    )
    return True


def nest_like(model: Sequence[Any], rows: list[list[Any]]) -> Any:
    """Nest `rows` in lists or tuples as `model` is nested. `lax.scan` tells the two apart."""

    def like(model: Any, items: list[Any]) -> Sequence[Any]:
        return items if isinstance(model, list) else tuple(items)

    return like(model, list(map(like, model, rows)))


def _check_directions(name: str, layer: Any) -> None:
    expected = f"{name} must be (forward,) or (forward, backward)"
    if not _is_sequence(layer):
        raise TypeError(f"{expected}, got {type(layer).__name__}")
    if len(layer) not in (1, 2):
        raise ValueError(f"{expected}, got {len(layer)} items")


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
    return isinstance(value, tuple | list) and not isinstance(value, Weights | LSTMCarry)


@functools.partial(jax.jit, static_argnames="rate")
def _drop(x: Array, key: Array, rate: float) -> Array:
    keep = jax.random.bernoulli(key, 1 - rate, x.shape, out_sharding=jax.typeof(x).sharding)
    scale = 1 / (1 - rate) if rate < 1 else 0
    # Rounded to 16 bits, the scale would shift every output's mean.
    return jnp.where(keep, x.astype(dtypes.accumulator(x.dtype)) * scale, 0).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("rate", "hidden", "time_major"))
def _recurrent_mask(x: Array, key: Array, rate: float, hidden: int, time_major: bool) -> Array:
    """[*batch, H], scaled, and sharded as the batch axes of x are."""
    wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    zeros = jnp.zeros_like(x, wide).sum((0 if time_major else -2, -1))
    return _drop(jnp.broadcast_to(zeros[..., None] + 1, (*zeros.shape, hidden)), key, rate)
