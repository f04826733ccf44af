"""The `LSTM` and `GRU` nodes of a whole ONNX model, as weights and options."""

import os
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxops._ops.recurrent.stack import Layers

if TYPE_CHECKING:
    import onnx


class ONNXNode(NamedTuple):
    """An `LSTM` or `GRU` node, from `from_onnx_model`.

    `stacked_lstm(node.layers, x, **node.options)`, or `stacked_gru`, gives the node's outputs, with
    the directions joined along the features.

    Attributes:
        name: The node's name, or that of its first output if it has none.
        kind: "lstm" or "gru".
        layers: Its one layer.
        options: `time_major`, and those of `reverse`, `gate_fn`, `activation_fn`, `seq_lengths`
            and the initial state that the model sets. A stored state that is not all zeros is
            `initial_carry`, or `reset_carry` if the model repeats it for each sequence.

    >>> layers = ((jaxops.gru_init(jax.random.key(0), 3, 2),),)
    >>> node = jaxops.convert.ONNXNode("encoder", "gru", layers, {"time_major": True})
    >>> jaxops.stacked_gru(node.layers, jnp.ones((5, 1, 3)), **node.options)[1].shape
    (5, 1, 2)
    """

    name: str
    kind: Literal["lstm", "gru"]
    layers: Layers
    options: dict[str, Any]


def from_onnx_model(model: "str | os.PathLike[str] | onnx.ModelProto") -> tuple[ONNXNode, ...]:
    """Every `LSTM` and `GRU` node of an ONNX model, in the order of the file. It needs `onnx`.

    It looks in subgraphs and functions too. The weights may be initializers, `Constant` nodes or
    external data, or be computed from those. States and lengths that arrive at run time are the
    caller's to pass.

    It raises `ValueError` if there is no such node, or if one has what jaxops cannot express:
    `clip`, `input_forget`, weights that arrive at run time, or activations that differ between the
    directions or between an LSTM's g and h.

    Args:
        model: A path, or an `onnx.ModelProto`, which is left as it is.

    >>> import onnx.parser
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     tiny (float[T, B, 1] x) => (float[T, 1, B, 1] y) <float[1, 3, 1] w = {1, 2, 3}> {
    ...         y = GRU <hidden_size = 1, direction = "reverse"> (x, w, w)
    ...     }''')
    >>> (node,) = jaxops.convert.from_onnx_model(model)
    >>> node.kind, node.options
    ('gru', {'time_major': True, 'reverse': True})
    """
    try:
        from jaxops.convert._onnx_node import read_nodes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"from_onnx_model needs the onnx package: pip install onnx ({error})", name=error.name
        ) from error
    return tuple(ONNXNode(*fields) for fields in read_nodes(model))
