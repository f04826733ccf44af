"""Keras's `LSTM`, `GRU` and `Bidirectional`: nearly our own layout, in a list that has no names."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import GRU, LSTM, Weights, hidden_size, kind_of
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops.convert._reading import Named, check_form, read_weights, reordered, weight
from jaxops.convert._writing import (
    named_weights,
    refuse_biases,
    refuse_other_form,
    refuse_peepholes,
    two_biases,
)

_GRU_GATES = "zrn"
_BY_LAYER = "pass a list for each layer, [layer.get_weights() for layer in recurrent_layers]"
_NO_OTHERS = "leave out the weights of other kinds of layer"


def from_keras(arrays: Sequence[Any], *, reset_after: bool | None = None) -> Layers:
    """The layers of a Keras `LSTM`, `GRU`, cell or `Bidirectional`, or of a stack of one kind.

    A layer with `use_bias=False` gets zeros.

    Args:
        arrays: What `get_weights()` gives, or a list of that for each layer. In a flat list
            only the shapes tell a second direction from a second layer. Where both would fit,
            it raises `ValueError`, and the list for each layer is needed.
        reset_after: The GRUs' own `reset_after`. It is required if one has no bias, since only
            the shape of the bias shows the form.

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
        layers = [_read_layer(f"arrays[{n}]", a, reset_after) for n, a in enumerate(arrays) if a]
        if not layers:
            raise ValueError("arrays holds no weights; a Keras layer has none until it is built")
        _one_kind([weights for layer in layers for weights in layer])
        return check_layers(layers)

    cells = _read_cells("arrays", arrays, reset_after, most=len(arrays))
    kind = _one_kind(cells)
    readings = list(itertools.islice(_stacks(cells, len(cells[0].kernel)), 2))
    if len(readings) == 1:
        return check_layers(readings[0])
    sizes = ", ".join(f"{len(w.kernel)} -> {hidden_size(w)}" for w in cells)
    if readings:
        raise ValueError(
            f"arrays holds {kind}s of sizes {sizes}, of which two could be the directions of one "
            f"layer or two layers; {_BY_LAYER}"
        )
    raise ValueError(
        f"arrays holds {kind}s of sizes {sizes}, which do not form a stack: each layer must read "
        "the outputs of the one before, joined as by merge_mode='concat'"
    )


def to_keras(
    layers: LayersLike, *, use_bias: bool = True, reset_after: bool | None = None
) -> list[np.ndarray]:
    """The list for `set_weights` of an `LSTM`, a `GRU`, a `Bidirectional` or a stack of them.

    Build a `GRU` with `reset_after=True`, its default, unless `recurrent_bias` is None: that needs
    `reset_after=False`. Keras refuses a bias of the other form, but with no bias it cannot tell.
    Peepholes raise `ValueError`.

    Args:
        layers: As for `stacked_lstm` or `stacked_gru`.
        use_bias: False for layers built with `use_bias=False`. The biases must be zero.
        reset_after: The Keras `GRU`'s own setting. If given, it is checked against the weights.

    >>> layers = [(jaxops.gru_init(jax.random.key(0), 3, 2),)]
    >>> [array.shape for array in jaxops.convert.to_keras(layers, reset_after=True)]
    [(3, 6), (2, 6), (2, 6)]
    """
    layers = check_layers(layers)
    refuse_peepholes(layers, "Keras's LSTM")
    refuse_other_form(layers, reset_after, "a Keras GRU with reset_after={}")
    if not check.boolean("use_bias", use_bias):
        refuse_biases(layers, "use_bias=False")
    count = 3 if use_bias else 2
    return [np.array(a) for _, weights in named_weights(layers) for a in _write(weights)[:count]]


def _write(weights: Weights) -> Sequence[Any]:
    if kind_of(weights) is LSTM:
        return weights[:3]
    kernel, recurrent_kernel, bias, inside = weights = reordered(weights, "rzn", _GRU_GATES)
    return kernel, recurrent_kernel, bias if inside is None else two_biases(weights)


def _one_kind(cells: Sequence[Weights]) -> str:
    if len({kind_of(weights) for weights in cells}) > 1:
        raise ValueError("arrays holds both LSTMs and GRUs; convert and run each kind by itself")
    return kind_of(cells[0]).name


def _read_layer(name: str, arrays: Sequence[Any], reset_after: Any) -> tuple[Weights, ...]:
    directions = _read_cells(name, arrays, reset_after, most=2)
    if len(directions) > 2:
        raise ValueError(
            f"{name} must be one layer, but holds {len(directions)} {_one_kind(directions)}s"
        )
    return directions


def _read_cells(
    name: str, arrays: Sequence[Any], reset_after: Any, *, most: int
) -> tuple[Weights, ...]:
    """Each cell is a kernel, a recurrent kernel and perhaps a bias."""
    rest = [(f"{name}[{n}]", weight(f"{name}[{n}]", a, ["*axes"])) for n, a in enumerate(arrays)]
    readings = list(itertools.islice(_gru_counts([a.shape for _, a in rest], most), 2))
    if len(readings) > 1:
        raise ValueError(
            f"{name} holds an array of two rows that could be a GRU's bias or the next GRU's "
            f"kernel; {_BY_LAYER}"
        )
    counts, cells = iter(readings[0] if readings else ()), []
    while rest:
        if len(rest) == 1:
            raise ValueError(f"{rest[0][0]} has no recurrent kernel after it; {_NO_OTHERS}")
        count = next(counts, 3 if _has_bias([a.shape for _, a in rest[:3]]) else 2)
        cells.append(_read_cell(*rest[:count], reset_after=reset_after))
        del rest[:count]
    return tuple(cells)


def _is_gru(shape: check.Shape) -> bool:
    return len(shape) == 2 and shape[1] == 3 * shape[0] > 0


def _has_bias(shapes: Sequence[check.Shape]) -> bool:
    """Whether the third of these could be the bias of the first two."""
    if len(shapes) < 3:
        return False
    return len(shapes[2]) == 1 or (_is_gru(shapes[1]) and shapes[2] == (2, shapes[1][1]))


def _gru_counts(shapes: Sequence[check.Shape], most: int) -> Iterator[tuple[int, ...]]:
    """Every way to cut these into GRUs. A bias [2, 3H] looks like a kernel for two inputs."""
    if not shapes:
        yield ()
    elif most and len(shapes) > 1 and _is_gru(shapes[1]) and shapes[0][1:] == shapes[1][1:]:
        for count in (2, 3) if _has_bias(shapes) else (2,):
            yield from ((count, *others) for others in _gru_counts(shapes[count:], most - 1))


def _read_cell(kernel: Named, recurrent_kernel: Named, *biases: Named, reset_after: Any) -> Weights:
    after = reset_after
    if biases:
        ((name, bias),) = biases
        _refuse_cudnn(name, bias, recurrent_kernel[1])
        if after := bias.ndim == 2:
            biases = (name, bias[0]), (name, bias[1])
    try:
        weights = read_weights(kernel, recurrent_kernel, *biases, reset_after=bool(after))
    except ValueError as error:
        raise ValueError(f"{error}; {_NO_OTHERS}") from None
    reset_after = check_form(reset_after, kind_of(weights))
    if kind_of(weights) is LSTM:
        return weights
    if after is None:
        raise ValueError(
            f"{kernel[0]} starts a GRU with no bias, which does not show its form: pass the "
            "layer's own reset_after=True or False"
        )
    if reset_after not in (None, after):
        raise ValueError(
            f"reset_after={reset_after}, but {biases[0][0]} is the bias of a GRU with "
            f"reset_after={after}"
        )
    return reordered(weights, _GRU_GATES, "rzn")


def _refuse_cudnn(name: str, bias: Array, recurrent_kernel: Array) -> None:
    for kind in (LSTM, GRU):
        hidden = len(bias) / (2 * kind.gates)
        if hidden and recurrent_kernel.shape == (hidden, kind.gates * hidden):
            raise ValueError(
                f"{name} is a bias of {2 * kind.gates}H = {len(bias)}, as in the layout of "
                f"CuDNN{kind.name}. That orders its kernels differently too: load the saved file "
                f"into Keras 2's {kind.name}, whose load_weights converts it, and pass that "
                "layer's weights"
            )


def _stacks(cells: tuple[Weights, ...], in_features: int) -> Iterator[Layers]:
    """Every way to group these into layers of which each reads the one before."""
    if not cells:
        yield ()
    for directions in range(1, min(2, len(cells)) + 1):
        layer = cells[:directions]
        if all(len(weights.kernel) == in_features for weights in layer):
            out_features = sum(map(hidden_size, layer))
            for others in _stacks(cells[directions:], out_features):
                yield (layer, *others)
