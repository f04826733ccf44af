"""Small ONNX models around one `LSTM` or `GRU` node, with random weights."""

import numpy as np
import onnx
import onnx.parser

from tests.convert.stacks import FEATURES, HIDDEN


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape, scale=0.5).astype(np.float32)


def random_weights(operator, directions=1):
    gates = {"LSTM": 4, "GRU": 3}[operator] * HIDDEN
    shapes = {"w": (gates, FEATURES), "r": (gates, HIDDEN), "b": (2 * gates,)}
    return {name: normal(directions, *shape) for name, shape in shapes.items()}


def tensors(arrays):
    return [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items()]


def make_model(body, arrays, inputs="", functions=""):
    """`body` computes y from x and the other `inputs`, with the `arrays` as initializers."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 16, "local": 1]>
        model (float[T, N, {FEATURES}] x {inputs}) => (float[?, ?, ?, ?] y) {{ {body} }}
        {functions}
    """)
    model.graph.initializer.extend(tensors(arrays))
    return model


def one_node(operator="GRU", before="", inputs="", optional="", arrays=(), **attributes):
    """`before` holds nodes to come first, and `optional` the node's inputs after B."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    body = f"{before} y = {operator} (x, w, r, b {optional})"
    arrays = random_weights(operator, directions) | dict(arrays)
    model = make_model(body, {name: a for name, a in arrays.items() if a is not None}, inputs)
    for name, value in ({"hidden_size": HIDDEN} | attributes).items():
        model.graph.node[-1].attribute.append(onnx.helper.make_attribute(name, value))
    return model


# Nodes that give `shape` = [1, N, 1], as exporters write to fit a state to the batch.
BATCH_SHAPE = """
    one = Constant <value_ints = [1]> ()
    sizes = Shape (x)
    batch = Gather (sizes, one)
    shape = Concat <axis = 0> (one, batch, one)
"""
