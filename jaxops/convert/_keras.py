"""Keras's `LSTM` and `Bidirectional`: our own layout, in a list that has no names."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import hidden_size
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import LSTMWeights
from jaxops.convert._reading import lstm_weights, weight
from jaxops.convert._writing import named_weights, refuse_biases, refuse_peepholes

_BY_LAYER = "pass a list for each layer, [layer.get_weights() for layer in lstm_layers]"
_ONLY_LSTMS = "leave out the weights of other kinds of layer"


def from_keras(arrays: Sequence[Any]) -> Layers:
    """The layers of a Keras `LSTM`, `LSTMCell` or `Bidirectional`, or of a stack of them.

    A layer with `use_bias=False` gets zeros.

    Args:
        arrays: What `get_weights()` gives, or a list of that for each layer. In a flat list
            only the shapes tell a second direction from a second layer. Where both would fit,
            it raises `ValueError`, and the list for each layer is needed.

    >>> one = [jnp.ones((3, 8)), jnp.ones((2, 8)), jnp.ones(8)]
    >>> [len(layer) for layer in jaxops.convert.from_keras(one + one)]
    [2]
    """
    if not isinstance(arrays, list | tuple):
        raise TypeError(
            f"arrays must be a list, such as layer.get_weights(), got {type(arrays).__name__}"
        )
    if all(isinstance(item, list | tuple) for item in arrays):
        # A layer without weights, such as Dropout, gives an empty list.
        layers = [_read_layer(f"arrays[{n}]", item) for n, item in enumerate(arrays) if item]
        if not layers:
            raise ValueError("arrays holds no weights; a Keras layer has none until it is built")
        return check_layers(layers)

    lstms = tuple(_read_lstms("arrays", arrays))
    readings = list(itertools.islice(_stacks(lstms, len(lstms[0].kernel)), 2))
    if len(readings) == 1:
        return check_layers(readings[0])
    sizes = ", ".join(f"{len(w.kernel)} -> {hidden_size(w)}" for w in lstms)
    if readings:
        raise ValueError(
            f"arrays holds LSTMs of sizes {sizes}, of which two could be the directions of one "
            f"layer or two layers; {_BY_LAYER}"
        )
    raise ValueError(
        f"arrays holds LSTMs of sizes {sizes}, which do not form a stack: each layer must read "
        "the outputs of the one before, joined as by merge_mode='concat'"
    )


def to_keras(layers: LayersLike, *, use_bias: bool = True) -> list[np.ndarray]:
    """The list for `set_weights` of an `LSTM`, a `Bidirectional` or a model that stacks them.

    Peepholes raise `ValueError`.

    Args:
        layers: As for `stacked_lstm`.
        use_bias: False for layers built with `use_bias=False`. The biases must be zero.

    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2),)]
    >>> [array.shape for array in jaxops.convert.to_keras(layers)]
    [(3, 8), (2, 8), (8,)]
    """
    layers = check_layers(layers)
    refuse_peepholes(layers, "Keras's LSTM")
    if not check.boolean("use_bias", use_bias):
        refuse_biases(layers, "use_bias")
    count = 3 if use_bias else 2
    return [np.array(array) for _, weights in named_weights(layers) for array in weights[:count]]


def _read_layer(name: str, arrays: Sequence[Any]) -> tuple[LSTMWeights, ...]:
    directions = tuple(_read_lstms(name, arrays))
    if len(directions) > 2:
        raise ValueError(f"{name} must be one layer, but holds {len(directions)} LSTMs")
    return directions


def _read_lstms(name: str, arrays: Sequence[Any]) -> Iterator[LSTMWeights]:
    """Each LSTM is a kernel, a recurrent kernel and perhaps a bias, which has one axis."""
    rest = [(f"{name}[{n}]", weight(f"{name}[{n}]", a, ["*axes"])) for n, a in enumerate(arrays)]
    while rest:
        if len(rest) == 1:
            raise ValueError(f"{rest[0][0]} has no recurrent kernel after it; {_ONLY_LSTMS}")
        count = 3 if len(rest) > 2 and rest[2][1].ndim == 1 else 2
        if count == 3:
            _refuse_cudnn(*rest[2], recurrent_kernel=rest[1][1])
        try:
            yield lstm_weights(*rest[:count])
        except ValueError as error:
            raise ValueError(f"{error}; {_ONLY_LSTMS}") from None
        del rest[:count]


def _refuse_cudnn(name: str, bias: Array, *, recurrent_kernel: Array) -> None:
    hidden = len(bias) / 8
    if hidden and recurrent_kernel.shape == (hidden, 4 * hidden):
        raise ValueError(
            f"{name} is a bias of 8H = {len(bias)}, as in the layout of CuDNNLSTM. That orders its "
            "kernels differently too, so adding the halves is not enough: load the saved file "
            "into Keras 2's LSTM, whose load_weights converts it, and pass that layer's weights"
        )


def _stacks(lstms: tuple[LSTMWeights, ...], in_features: int) -> Iterator[Layers]:
    """Every way to group these into layers of which each reads the one before."""
    if not lstms:
        yield ()
    for directions in range(1, min(2, len(lstms)) + 1):
        layer = lstms[:directions]
        if all(len(weights.kernel) == in_features for weights in layer):
            out_features = sum(map(hidden_size, layer))
            for others in _stacks(lstms[directions:], out_features):
                yield (layer, *others)
