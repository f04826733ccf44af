"""The parameters of Flax's four LSTM cells, alone or in an `RNN` or a `Bidirectional`."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import LSTMWeights
from jaxops.convert._reading import listing, lstm_weights, weight
from jaxops.convert._writing import copied, only_layer, refuse_peepholes

FlaxCellName = Literal[
    "linen.LSTMCell", "linen.OptimizedLSTMCell", "nnx.LSTMCell", "nnx.OptimizedLSTMCell"
]

# The dense layers that read x and those that read h. Only the latter have biases.
_LINEN = ("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")
_DENSE_LAYERS = {
    "linen.LSTMCell": _LINEN,
    "linen.OptimizedLSTMCell": _LINEN,
    "nnx.LSTMCell": (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    "nnx.OptimizedLSTMCell": (("dense_i",), ("dense_h",)),
}
_DIRECTIONS = ("forward_rnn", "backward_rnn")
_WRAPPERS = ("params", "cell", "value")  # Of Linen's variables, an RNN, and NNX in a checkpoint.


def from_flax(params: Mapping[str, Any]) -> Layers:
    """The one layer of a Flax LSTM cell, or of an `RNN` or a `Bidirectional` of such cells.

    The cells are `LSTMCell` and `OptimizedLSTMCell`, of NNX or of Linen. Any parameter that they
    do not have raises `ValueError`. `gate_fn` and `activation_fn` go to the call.

    Args:
        params: Linen's variables or their "params", or an `nnx.State` or its pure dict.

    >>> from flax import nnx
    >>> cell = nnx.LSTMCell(3, 2, rngs=nnx.Rngs(0))
    >>> ((forward,),) = jaxops.convert.from_flax(nnx.state(cell))
    >>> forward.kernel.shape
    (3, 8)
    """
    if not isinstance(params, Mapping):
        raise TypeError(
            "params must be a mapping, such as Linen's variables or nnx.state(module), "
            f"got {type(params).__name__}"
        )
    tree = _bare(params)
    if set(tree) == set(_DIRECTIONS):
        return check_layers([[_read_cell(f"params[{d!r}]", tree[d]) for d in _DIRECTIONS]])
    return ((_read_cell("params", tree),),)


def to_flax(layers: LayersLike, cell: FlaxCellName = "linen.LSTMCell") -> dict[str, Any]:
    """The parameters of a Flax cell, or for two directions those of a `Bidirectional`.

    They go under "params" in Linen, and to `nnx.update` in NNX. Peepholes raise `ValueError`.

    Args:
        layers: One layer, as for `stacked_lstm`.
        cell: The class of the cell. Linen's two have the same parameters.

    >>> from flax import nnx
    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2),)]
    >>> cell = nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(0))
    >>> nnx.update(cell, jaxops.convert.to_flax(layers, "nnx.OptimizedLSTMCell"))
    >>> bool((cell.dense_i.kernel[...] == layers[0][0].kernel).all())
    True
    """
    layers = check_layers(layers)
    check.one_of("cell", cell, get_args(FlaxCellName))
    refuse_peepholes(layers, "Flax's LSTM")
    cells = [_write_cell(weights, cell) for weights in only_layer(layers, "a Flax cell")]
    cells = copied(cells)
    if len(cells) == 1:
        return cells[0]
    return {name: {"cell": params} for name, params in zip(_DIRECTIONS, cells, strict=True)}


def _bare(tree: Any) -> Any:
    """Nested dicts of arrays, without wrappers, boxes and NNX's random number generators."""
    if not isinstance(tree, Mapping):
        leaves = jax.tree.leaves(tree)
        return leaves[0] if len(leaves) == 1 else tree
    tree = {key: value for key, value in tree.items() if key != "rngs" and jax.tree.leaves(value)}
    if len(tree) == 1 and (key := next(iter(tree))) in _WRAPPERS:
        return _bare(tree[key])
    return {str(key): _bare(value) for key, value in tree.items()}


def _fields(cell: str) -> list[list[str]]:
    """The paths of the parts of the kernel, of the recurrent kernel and of the bias."""
    of_x, of_h = _DENSE_LAYERS[cell]
    kinds = (of_x, "kernel"), (of_h, "kernel"), (of_h, "bias")
    return [[f"{layer}/{kind}" for layer in dense_layers] for dense_layers, kind in kinds]


def _read_cell(name: str, tree: Any) -> LSTMWeights:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not isinstance(node, dict))
    arrays = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}

    def expected(cell: str) -> list[str]:
        return [path for field in _fields(cell) for path in field]

    cell = max(_DENSE_LAYERS, key=lambda cell: len(arrays.keys() & expected(cell)))
    if arrays.keys().isdisjoint(expected(cell)):
        raise ValueError(
            f"{name} must be the parameters of one LSTM cell, RNN or Bidirectional; "
            f"take those out of what it has: {listing(arrays) or 'nothing'}"
        )
    if unknown := [path for path in arrays if path not in expected(cell)]:
        raise ValueError(f"{name} has {listing(unknown)}, which Flax's LSTM cells do not have")
    if missing := [path for path in expected(cell) if path not in arrays]:
        raise ValueError(f"{name} lacks {listing(missing)}")

    def join(paths: list[str]) -> tuple[str, Array]:
        parts = [weight(f"{path} in {name}", arrays[path], ["*inputs", "H"]) for path in paths]
        for path, part in zip(paths, parts, strict=True):
            check.shaped(f"{path} in {name}", part, parts[0].shape, f"that of {paths[0]}")
        return f"{' | '.join(paths)} in {name}", jnp.concatenate(parts, axis=-1)

    return lstm_weights(*map(join, _fields(cell)))


def _write_cell(weights: LSTMWeights, cell: str) -> dict[str, dict[str, Array]]:
    params = {}
    for paths, array in zip(_fields(cell), weights[:3], strict=True):
        for path, part in zip(paths, jnp.split(array, len(paths), axis=-1), strict=True):
            layer, kind = path.split("/")
            params.setdefault(layer, {})[kind] = part
    return params
