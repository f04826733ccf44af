"""The parameters of Flax's LSTM and GRU cells, alone or in an `RNN` or a `Bidirectional`."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import GRU, LSTM, Kind, Weights, hidden_size, kind_of
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops.convert._reading import listing, read_weights, weight
from jaxops.convert._writing import (
    copied,
    only_layer,
    refuse_biases,
    refuse_peepholes,
    refuse_reset_before,
)

FlaxCellName = Literal[
    "linen.LSTMCell",
    "linen.OptimizedLSTMCell",
    "nnx.LSTMCell",
    "nnx.OptimizedLSTMCell",
    "linen.GRUCell",
    "nnx.GRUCell",
]


class _Layout(NamedTuple):
    """The names of the dense layers that hold the parts of each array."""

    kind: Kind
    kernel: str
    recurrent_kernel: str
    bias: str
    recurrent_bias: str = ""

    def fields(self) -> list[list[str]]:
        """The paths of the parts of each array that the cell has."""
        leaves = zip(self[1:], ("kernel", "kernel", "bias", "bias"), strict=True)
        return [[f"{name}/{leaf}" for name in names.split()] for names, leaf in leaves if names]

    def paths(self) -> list[str]:
        return [path for field in self.fields() for path in field]


_CELLS = {
    "linen.LSTMCell": _Layout(LSTM, "ii if ig io", "hi hf hg ho", "hi hf hg ho"),
    "linen.OptimizedLSTMCell": _Layout(LSTM, "ii if ig io", "hi hf hg ho", "hi hf hg ho"),
    "nnx.LSTMCell": _Layout(LSTM, "ii if_ ig io", "hi hf hg ho", "hi hf hg ho"),
    "nnx.OptimizedLSTMCell": _Layout(LSTM, "dense_i", "dense_h", "dense_h"),
    "linen.GRUCell": _Layout(GRU, "ir iz in", "hr hz hn", "ir iz in", "hn"),
    "nnx.GRUCell": _Layout(GRU, "dense_i", "dense_h", "dense_i"),
}
_DIRECTIONS = ("forward_rnn", "backward_rnn")
_WRAPPERS = ("params", "cell", "value")  # Of Linen's variables, an RNN, and NNX in a checkpoint.


def from_flax(params: Mapping[str, Any]) -> Layers:
    """The one layer of a Flax LSTM or GRU cell, or of an `RNN` or a `Bidirectional` of such cells.

    The cells are `LSTMCell`, `OptimizedLSTMCell` and `GRUCell`, of NNX or of Linen. Any parameter
    that they do not have raises `ValueError`. Pass the cell's `gate_fn` and `activation_fn` to the
    call.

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


def to_flax(layers: LayersLike, cell: FlaxCellName | None = None) -> dict[str, Any]:
    """The parameters of a Flax cell, or for two directions those of a `Bidirectional`.

    They go under "params" in Linen, and to `nnx.update` in NNX. Peepholes raise `ValueError`, as
    does a GRU that resets before the recurrent product. NNX's `GRUCell` has no `recurrent_bias`,
    so for that cell it must be zero.

    Args:
        layers: One layer, as for `stacked_lstm` or `stacked_gru`.
        cell: The class of the cell, or None for Linen's, whose two LSTM cells have the same
            parameters.

    >>> from flax import nnx
    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2),)]
    >>> cell = nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(0))
    >>> nnx.update(cell, jaxops.convert.to_flax(layers, "nnx.OptimizedLSTMCell"))
    >>> bool((cell.dense_i.kernel[...] == layers[0][0].kernel).all())
    True
    """
    layers = check_layers(layers)
    kind = kind_of(layers[0][0])
    name = f"linen.{kind.name}Cell" if cell is None else cell
    check.one_of("cell", name, [name for name, layout in _CELLS.items() if layout.kind is kind])
    refuse_peepholes(layers, "Flax's LSTM")
    refuse_reset_before(layers, "Flax's GRU")
    if not _CELLS[name].recurrent_bias:
        refuse_biases(layers, f"{name}, which has none,", ["recurrent_bias"])
    cells = [_write_cell(weights, _CELLS[name]) for weights in only_layer(layers, "a Flax cell")]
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


def _read_cell(name: str, tree: Any) -> Weights:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not isinstance(node, dict))
    arrays = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    layout = max(_CELLS.values(), key=lambda layout: len(arrays.keys() & layout.paths()))
    kind, expected = layout.kind, layout.paths()
    if arrays.keys().isdisjoint(expected):
        raise ValueError(
            f"{name} must be the parameters of one LSTM or GRU cell, RNN or Bidirectional; "
            f"take those out of what it has: {listing(arrays) or 'nothing'}"
        )
    if unknown := [path for path in arrays if path not in expected]:
        raise ValueError(
            f"{name} has {listing(unknown)}, which Flax's {kind.name} cells do not have"
        )
    if missing := [path for path in expected if path not in arrays]:
        raise ValueError(f"{name} lacks {listing(missing)}")

    def join(paths: list[str]) -> tuple[str, Array]:
        parts = [weight(f"{path} in {name}", arrays[path], ["*inputs", "H"]) for path in paths]
        for path, part in zip(paths, parts, strict=True):
            check.shaped(f"{path} in {name}", part, parts[0].shape, f"that of {paths[0]}")
        return f"{' | '.join(paths)} in {name}", jnp.concatenate(parts, axis=-1)

    kernel, recurrent_kernel, bias, *inside = map(join, layout.fields())
    weights = read_weights(kernel, recurrent_kernel, bias)
    hidden = hidden_size(weights)
    check.shaped(*recurrent_kernel, (hidden, kind.gates * hidden), f"as in Flax's {kind.name}")
    if inside:
        return weights._replace(recurrent_bias=check.shaped(*inside[0], (hidden,), "[H]"))
    return weights


def _write_cell(weights: Any, layout: _Layout) -> dict[str, dict[str, Array]]:
    params = {}
    for paths, array in zip(layout.fields(), weights, strict=False):
        for path, part in zip(paths, jnp.split(array, len(paths), axis=-1), strict=True):
            layer, leaf = path.split("/")
            params.setdefault(layer, {})[leaf] = part
    return params
