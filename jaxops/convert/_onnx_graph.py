"""The nodes of an ONNX model, and which of their inputs it stores. Importing this imports onnx."""

import copy
import dataclasses
import enum
import os
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import onnx
import onnx.external_data_helper
import onnx.inliner
from onnx.reference import ReferenceEvaluator

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_READS_NO_VALUES = {("Shape", 0), ("Size", 0), ("CastLike", 1)}  # An operator and its input.


class Needs(enum.IntEnum):
    """What a value needs from a run of the model."""

    NOTHING = 0
    SHAPES = 1
    INPUTS = 2


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A named tensor. It comes from an initializer, from a node, or with no source from a run."""

    name: str
    needs: Needs
    source: Any = None
    inputs: dict[str, "Value"] = dataclasses.field(default_factory=dict)
    type: onnx.TypeProto | None = None


def load(model: Any) -> onnx.ModelProto:
    """A copy of the model, with its functions inlined and the shapes that onnx can infer."""
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise TypeError(f"model must be a path or an onnx.ModelProto, got {type(model).__name__}")
    name = "model" if isinstance(model, onnx.ModelProto) else f"model {os.fspath(model)!r}"
    try:
        proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        if not (proto.HasField("graph") and proto.opset_import):
            raise ValueError("it is empty or cut short, with no graph or no operator set")
        return onnx.shape_inference.infer_shapes(_inlined(proto) if proto.functions else proto)
    except OSError as error:
        raise type(error)(f"{name} cannot be read: {error}") from error
    except Exception as error:  # Those of onnx and protobuf share no other base.
        raise ValueError(f"{name} cannot be read as an ONNX model: {error}") from error


def nodes(
    graph: onnx.GraphProto, outer: MutableMapping[str, Value]
) -> Iterator[tuple[onnx.NodeProto, dict[str, Value]]]:
    """Each node, in subgraphs too, with the values that it reads."""
    types = {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
    scope = ChainMap({}, outer)

    def define(name: str, *fields: Any) -> None:
        scope[name] = dataclasses.replace(Value(name, *fields), type=types.get(name))

    for info in graph.input:
        define(info.name, Needs.INPUTS)
    for tensor in graph.initializer:  # Old exporters list these among the inputs too.
        define(tensor.name, Needs.NOTHING, tensor)
    for sparse in graph.sparse_initializer:
        define(sparse.values.name, Needs.NOTHING, sparse)
    for node in graph.node:
        if isinstance(node.op_type, bytes):  # What protobuf gives for a string that is not UTF-8.
            raise ValueError(f"model is damaged: it has the operator {node.op_type!r}")
        if unknown := [name for name in node.input if name and name not in scope]:
            raise ValueError(
                f"model is not valid: a {node.op_type} node reads {unknown[0]!r}, which nothing "
                "before it defines"
            )
        reads = [(scope[name], most) for name, most in _reads(node) if name in scope]
        inputs = {value.name: value for value, _ in reads}
        yield node, inputs
        for subgraph in _subgraphs(node):
            yield from nodes(subgraph, scope)
        needs = max((min(value.needs, most) for value, most in reads), default=Needs.NOTHING)
        for name in filter(None, node.output):
            define(name, Needs.INPUTS if node.op_type.startswith(_RANDOM) else needs, node, inputs)


def evaluate(value: Value, opsets: dict[str, int], size: int) -> np.ndarray:
    """What onnx computes for it, if each axis that only a run would fix has this `size`."""
    known: dict[Value, Any] = {}

    def get(value: Value) -> Any:
        if value not in known:
            known[value] = compute(value)
        return known[value]

    def compute(value: Value) -> Any:
        if value.needs is Needs.INPUTS:
            return _stand_in(value.type, size)
        if not isinstance(value.source, onnx.NodeProto):
            return _stored(value.source)
        feeds = {name: get(other) for name, other in value.inputs.items()}
        untyped = onnx.helper.make_empty_tensor_value_info
        ends = [*map(untyped, feeds)], [untyped(value.name)]
        graph = onnx.helper.make_graph([value.source], "constant", *ends)
        (result,) = ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)
        return result

    try:
        return np.asarray(get(value))
    except Exception as error:  # An operator may raise anything.
        raise ValueError(f"onnx cannot evaluate {value.name!r}: {error}") from error


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Left to itself, onnx drops default attributes, and skips a function of another opset."""
    model = copy.deepcopy(model)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    bodies = [model.graph, *model.functions]
    while bodies:
        for node in bodies.pop().node:
            given = {attribute.name for attribute in node.attribute}
            own = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(attribute for attribute in own if attribute.name not in given)
            bodies += _subgraphs(node)
    # In a valid model, a function's operators are the same in its opset as in the model's.
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            opset.version = versions.setdefault(opset.domain, opset.version)
    return onnx.inliner.inline_local_functions(model)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[tuple[str, Needs]]:
    """The names that it or its subgraphs read, and the most that each can make it need."""
    for n, name in enumerate(node.input):
        yield name, Needs.SHAPES if (node.op_type, n) in _READS_NO_VALUES else Needs.INPUTS
    for graph in _subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        reads = [read for inner in graph.node for read in _reads(inner)]
        reads += [(info.name, Needs.INPUTS) for info in graph.output]
        yield from (read for read in reads if read[0] not in own)


def _stored(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    if isinstance(tensor, onnx.SparseTensorProto):
        raise ValueError(f"{tensor.values.name!r} is a sparse initializer")
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"the external data of {tensor.name!r} is not loaded; pass the path")
    return onnx.numpy_helper.to_array(tensor)


def _stand_in(declared: onnx.TypeProto | None, size: int) -> np.ndarray:
    """An array of which only the shape or type is read. With no known rank, it is a sequence."""
    tensor = (declared or onnx.TypeProto()).tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else size for axis in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return np.broadcast_to(np.zeros((), dtype), shape if tensor.HasField("shape") else [size] * 3)
