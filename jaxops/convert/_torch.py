"""PyTorch's `LSTM`, `GRU` and their cells: transposed kernels, two biases, and our gates."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import Weights, hidden_size, kind_of
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops.convert._reading import OTHER_CELLS, listing, read_weights
from jaxops.convert._writing import (
    named_weights,
    refuse_biases,
    refuse_peepholes,
    refuse_reset_before,
    two_biases,
)

_KERNELS, _BIASES = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh")
_DIRECTIONS = ("", "_reverse")
_PARAMETER = re.compile(r"(?:weight|bias)_(?:ih|hh)(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?$")
# What weight dropout, pruning, and weight or spectral normalization compute a parameter from.
_SOURCE = re.compile(
    r"(?:parametrizations\.|raw_)(?:weight|bias)_(?:ih|hh)"
    r"|(?:weight|bias)_(?:ih|hh)(?:_l\d+(?:_reverse)?)?+_[^.]+$"
)


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Layers:
    """The layers of a `torch.nn.LSTM`, `LSTMCell`, `GRU` or `GRUCell`.

    The two biases are summed, except that the last third of a GRU's `bias_hh` becomes its
    `recurrent_bias`. A model without biases gets zeros. A projection raises `ValueError`, as does
    any other key under `prefix` that would be ignored. So do the raw weights of weight dropout,
    pruning or a parametrization, even in a wrapper around the module.

    Args:
        state_dict: Tensors or arrays by name, as from `state_dict()` or a safetensors file.
        prefix: What comes before the module's own keys, with any final dot, such as
            "encoder.lstm.".

    >>> state_dict = {"rnn.weight_ih_l0": jnp.ones((8, 3)), "rnn.weight_hh_l0": jnp.ones((8, 2))}
    >>> ((forward,),) = jaxops.convert.from_torch(state_dict, "rnn.")
    >>> forward.kernel.shape, forward.bias.shape
    ((3, 8), (8,))
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping from names to tensors, such as model.state_dict(), "
            f"got {type(state_dict).__name__}"
        )
    _check_prefix(prefix)
    keys = [key for key in map(str, state_dict) if key.startswith(prefix)]
    if quantized := [key for key in keys if key.startswith(f"{prefix}_all_weight_values.")]:
        raise TypeError(
            f"state_dict has quantized weights, which jaxops cannot hold: {listing(quantized)}; "
            "convert the model as it was before quantization"
        )
    _refuse_sources(state_dict, prefix)
    found = [match for key in keys if (match := _PARAMETER.match(key, len(prefix)))]
    if not found:
        raise ValueError(
            f"state_dict has no LSTM or GRU at prefix {prefix!r}. {_contents(state_dict)}"
        )
    if projections := [key for key in keys if key.startswith(f"{prefix}weight_hr")]:
        raise ValueError(
            f"state_dict has a projection (proj_size), which LSTMWeights cannot hold: "
            f"{listing(projections)}. {OTHER_CELLS}"
        )

    suffixes = _suffixes(found)
    has_bias = any(match[0].startswith("bias") for match in found)
    names = _KERNELS + _BIASES * has_bias
    expected = [prefix + name + suffix for layer in suffixes for suffix in layer for name in names]
    if unknown := [key for key in keys if key not in expected]:
        raise ValueError(
            f"state_dict has keys under prefix {prefix!r} that a plain LSTM or GRU does not "
            f"have: {listing(unknown)}. Remove them if they belong to another layer"
        )
    if missing := [key for key in expected if key not in keys]:
        raise ValueError(f"state_dict lacks {listing(missing)}")

    def read(suffix: str) -> Weights:
        keys = [prefix + name + suffix for name in names]
        return read_weights(*((key, state_dict[key]) for key in keys), gates_first=True)

    return check_layers([[read(suffix) for suffix in layer] for layer in suffixes])


def to_torch(
    layers: LayersLike, prefix: str = "", *, bias: bool = True, cell: bool = False
) -> dict[str, np.ndarray]:
    """The `state_dict` of a `torch.nn.LSTM` or `GRU`, as arrays for `torch.from_numpy`.

    The bias goes to `bias_ih`, and a GRU's `recurrent_bias` to `bias_hh`. bfloat16, which
    `from_numpy` refuses, widens to float32. Peepholes raise `ValueError`, as do a GRU that resets
    before the recurrent product, and layers that differ in size or in directions.

    Args:
        layers: As for `stacked_lstm` or `stacked_gru`.
        prefix: Put before each key.
        bias: False for a module built with `bias=False`. The biases must be zero.
        cell: True for the keys of an `LSTMCell` or a `GRUCell`: one direction of one layer.

    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2),)]
    >>> {key: array.shape for key, array in jaxops.convert.to_torch(layers, bias=False).items()}
    {'weight_ih_l0': (8, 3), 'weight_hh_l0': (8, 2)}
    """
    layers = check_layers(layers)
    _check_prefix(prefix)
    target = f"PyTorch's {kind_of(layers[0][0]).name}"
    refuse_peepholes(layers, target)
    refuse_reset_before(layers, target)
    if not check.boolean("bias", bias):
        refuse_biases(layers, "bias=False")
    if check.boolean("cell", cell) and (count := len(list(named_weights(layers)))) != 1:
        raise ValueError(f"cell=True takes one direction of one layer, but layers has {count}")
    sizes = [[hidden_size(weights) for weights in layer] for layer in layers]
    if any(layer != [sizes[0][0]] * len(sizes[0]) for layer in sizes):
        raise ValueError(
            f"layers must all have the same directions and hidden size for {target}, got "
            f"the sizes {sizes}; convert each layers[n : n + 1] to a module of its own"
        )

    state_dict = {}
    for n, layer in enumerate(layers):
        for direction, weights in zip(_DIRECTIONS, layer, strict=False):
            suffix = "" if cell else f"_l{n}{direction}"
            arrays = weights.kernel, weights.recurrent_kernel, *two_biases(weights)
            for name, array in zip(_KERNELS + _BIASES * bias, arrays, strict=False):
                state_dict[prefix + name + suffix] = _transposed(array)
    return state_dict


def _check_prefix(prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string such as 'encoder.lstm.', got {prefix!r}")


def _refuse_sources(state_dict: Mapping[str, Any], prefix: str) -> None:
    """A wrapper keeps the trained weights in itself, which is outside the module's prefix."""
    matches = (_SOURCE.search(key) for key in map(str, state_dict))
    if sources := [m.string for m in matches if m and prefix.startswith(m.string[: m.start()])]:
        raise ValueError(
            f"state_dict has raw weights, which a plain LSTM or GRU does not have: "
            f"{listing(sources)}. The module's own are computed from them, and may be stale or "
            "dropped out. After weight dropout, move each raw weight to the module's key; make "
            "pruning, normalization or a parametrization permanent with its remove function in "
            "torch.nn.utils"
        )


def _suffixes(found: list[re.Match[str]]) -> list[list[str]]:
    """How the keys of each direction of each layer end. Those of a cell have no ending."""
    numbers = {match["layer"] for match in found} - {None}
    if not numbers:
        return [[""]]
    directions = _DIRECTIONS[: 1 + any(match["reverse"] for match in found)]
    return [[f"_l{n}{direction}" for direction in directions] for n in range(len(numbers))]


def _contents(state_dict: Mapping[str, Any]) -> str:
    """Where the layers are, for someone who gave the wrong prefix."""
    found = [match for key in map(str, state_dict) if (match := _PARAMETER.search(key))]
    if not found:
        return (
            f"No key is an LSTM's or a GRU's; it has {listing(map(str, state_dict)) or 'no keys'}"
        )
    prefixes = dict.fromkeys(match.string[: match.start()] for match in found)
    keys = listing(match.string for match in found)
    return f"Try {listing(prefixes)}: its recurrent keys are {keys}"


def _transposed(array: Array) -> np.ndarray:
    dtype = np.float32 if array.dtype == jnp.bfloat16 else array.dtype
    return np.array(np.asarray(array).T, dtype, order="C")
