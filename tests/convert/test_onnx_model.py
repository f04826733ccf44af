"""Where `from_onnx_model` looks, and what it refuses. tests/integration runs onnxruntime."""

import re

import numpy as np
import onnx
import pytest

from jaxops import convert
from tests.convert.onnx_models import (
    BATCH_SHAPE,
    make_model,
    normal,
    one_node,
    random_weights,
    tensors,
)
from tests.convert.stacks import BATCH, HIDDEN, X, run
from tests.support.cases import assert_close, assert_identical

pytestmark = [pytest.mark.optimize(False), pytest.mark.version_independent]

WEIGHTS = random_weights("GRU")
GRU = "GRU <hidden_size = 5, linear_before_reset = 1>"
STATE = normal(1, BATCH, HIDDEN)


def assert_found(model, count=1):
    nodes = convert.from_onnx_model(model)
    assert [(node.kind, node.options) for node in nodes] == [("gru", {"time_major": True})] * count
    for node in nodes:
        assert_identical(node.layers, convert.from_onnx(**WEIGHTS, reset_after=True))
    return nodes


BODIES = {
    "If": f"""
        y = If (flag) <
            then_branch = a () => (float[?, ?, ?, ?] y1) {{ y1 = {GRU} (x, w, r, b) }},
            else_branch = b () => (float[?, ?, ?, ?] y2) {{ y2 = {GRU} (x, w, r, b) }}
        >""",
    "Loop": f"""
        n = Constant <value_int = 2> ()
        last, y = Loop (n, flag, h) <
            body = a (int64 i, bool go, float[1, N, 5] h0) => (bool on, float[1, N, 5] h1, y1) {{
                on = Identity (go)
                y1, h1 = {GRU} (x, w, r, b, "", h0)
            }}
        >""",
    "Scan": f"""
        y = Scan (xs) <
            num_scan_inputs = 1,
            body = a (float[T, N, 3] x1) => (y1) {{ y1 = {GRU} (x1, w, r, b) }}
        >""",
}
INPUTS = ", bool flag, float[S, T, N, 3] xs"


@pytest.mark.parametrize("operator", BODIES)
def test_a_subgraph_reads_the_weights_of_an_outer_scope(operator):
    model = make_model(BODIES[operator], WEIGHTS | {"h": STATE}, INPUTS)
    nodes = assert_found(model, 2 if operator == "If" else 1)
    assert nodes[0].name == "y1"


def test_a_subgraph_may_hide_an_outer_name():
    body = f"r = Neg (w) {BODIES['Scan']}"
    model = make_model(body, {"w": -WEIGHTS["r"], "b": WEIGHTS["b"]}, INPUTS)
    model.graph.node[-1].attribute[-1].g.initializer.extend(tensors({"w": WEIGHTS["w"]}))
    assert_found(model)


@pytest.mark.parametrize("opset", [16, 14])
@pytest.mark.parametrize(("default", "call"), [("", "<form = 1>"), (": int = 1", "")])
def test_each_call_of_a_function_is_a_node(default, call, opset):
    function = f"""
        <domain: "local", opset_import: ["": {opset}]>
        layer <form {default}> (x, w, r, b) => (y) {{
            y = GRU <hidden_size = 5, linear_before_reset: int = @form> (x, w, r, b)
        }}"""
    body = f"z = local.layer {call} (x, w, r, b) y = local.layer {call} (x, w, r, b)"
    model = make_model(body, WEIGHTS, functions=function)
    before = model.SerializeToString()
    assert_found(model, 2)
    assert model.SerializeToString() == before


def test_weights_in_constant_nodes_and_behind_other_nodes():
    body = f"""
        top, bottom = Split <axis = 2> (swapped)
        b = Concat <axis = 2> (bottom, top)
        first = Constant <value_ints = [0]> ()
        flat = Squeeze (b, first)
        true = Constant <value = bool {{1}}> ()
        turned = If (true) <
            then_branch = a () => (r1) {{ r1 = Transpose <perm = [0, 2, 1]> (transposed) }},
            else_branch = b () => (r2) {{ r2 = Neg (transposed) }}
        >
        r = CastLike (turned, x)
        y = {GRU} (x, w, r, flat)"""
    swapped = np.roll(WEIGHTS["b"], 3 * HIDDEN, axis=1)[None]
    model = make_model(body, {"swapped": swapped, "transposed": WEIGHTS["r"].swapaxes(1, 2)})
    (value,) = tensors({"w": WEIGHTS["w"]})
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    assert_found(model)


def test_an_initializer_may_be_listed_among_the_inputs():
    assert_found(one_node(inputs=", float[1, 15, 3] w", linear_before_reset=1))


def test_a_long_graph_needs_no_recursion():
    chain = "".join(f"h{n + 1} = Neg (h{n}) " for n in range(2000))
    options = {"inputs": ", float[1, N, 5] h0", "optional": ', "", h2000'}
    assert_found(one_node(before=chain, linear_before_reset=1, **options))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "a model.v2.onnx"
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(one_node(linear_before_reset=1), path, **options)
    return path


def test_external_data(external):
    assert_found(external)
    assert_found(str(external))
    with pytest.raises(ValueError, match=r"^model .* external data of 'w' is not loaded; pass the"):
        convert.from_onnx_model(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(b"1234")])
def test_missing_external_data(external, damage):
    damage(external.with_name("weights.bin"))
    with pytest.raises(ValueError, match=r"^model '.*a model.v2.onnx' cannot be read"):
        convert.from_onnx_model(external)


@pytest.mark.parametrize("part", [slice(0), slice(2), slice(100), slice(-1)])
def test_a_part_of_a_file(part, tmp_path):
    path = tmp_path / "cut.onnx"
    path.write_bytes(one_node().SerializeToString()[part])
    with pytest.raises(ValueError, match=r"^model '.*cut.onnx' cannot be read as an ONNX model"):
        convert.from_onnx_model(path)


def test_a_damaged_operator(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(one_node().SerializeToString().replace(b"GRU", b"G\xffU"))
    with pytest.raises(ValueError, match=r"^model "):
        convert.from_onnx_model(path)


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^model '.*gone.onnx' cannot be read"):
        convert.from_onnx_model(tmp_path / "gone.onnx")
    with pytest.raises(OSError, match=r"^model '.*' cannot be read"):
        convert.from_onnx_model(tmp_path)
    for value in (None, 0, one_node().graph, one_node().SerializeToString()):
        with pytest.raises(TypeError, match=r"^model must be a path or an onnx.ModelProto, got"):
            convert.from_onnx_model(value)


@pytest.mark.parametrize(
    "options",
    [
        {"arrays": {"h": np.zeros_like(STATE)}},
        {"before": f"{BATCH_SHAPE} h = Expand (row, shape)", "arrays": {"row": 0 * STATE[:, :1]}},
        {"inputs": ", float[1, N, 5] h"},
        {"before": "h = RandomNormal <shape = [1, 4, 5]> ()"},
    ],
)
def test_a_state_of_zeros_or_of_a_run_is_no_option(options):
    assert_found(one_node(optional=', "", h', linear_before_reset=1, **options))


@pytest.mark.parametrize("operator", ["LSTM", "GRU"])
def test_the_batch_may_come_first(operator):
    """onnxruntime has only the other layout."""

    def read(layout, h):
        options = {"direction": "bidirectional", "optional": ', "", h', "arrays": {"h": h}}
        (node,) = convert.from_onnx_model(one_node(operator, layout=layout, **options))
        return node

    h = normal(2, BATCH, HIDDEN)
    first, second = read(0, h), read(1, h.swapaxes(0, 1))
    carries, outputs = run(first.layers, X.swapaxes(0, 1), **first.options)
    assert_close(run(second.layers, X, **second.options), (carries, outputs.swapaxes(0, 1)))


def test_equal_activations_share_a_compilation():
    model = one_node(activations=["HardSigmoid", "Tanh"])
    (first,), (second,) = convert.from_onnx_model(model), convert.from_onnx_model(model)
    assert len({first.options["gate_fn"], second.options["gate_fn"]}) == 1


BY_SIZE = f"""{BATCH_SHAPE}
    scale = Cast <to = 1> (batch)
    scaled = Mul (row, scale)
    h = Expand (scaled, shape)
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 3.0}, "it has clip"),
        ({"operator": "LSTM", "input_forget": 1}, "it has input_forget"),
        ({"zoneout": 0.1}, "unknown attributes 'zoneout'"),
        ({"direction": "up"}, "direction must be one of"),
        ({"layout": 2}, "layout must be one of 0, 1"),
        ({"hidden_size": 7}, "hidden_size is 7, but R has H = 5"),
        ({"arrays": random_weights("GRU", 2)}, "direction is 'forward', but R has D = 2"),
        ({"arrays": random_weights("LSTM")}, "which is for the operator LSTM"),
        ({"arrays": {"w": WEIGHTS["w"].astype(np.int8)}}, "w must be a floating-point"),
        ({"inputs": ", float[1, 30] b", "arrays": {"b": None}}, "B ('b') arrives at run time"),
        ({"before": "r = Neg (x)", "arrays": {"r": None}}, "R ('r') arrives at run time"),
        ({"before": "r = local.Secret (w)", "arrays": {"r": None}}, "onnx cannot evaluate 'r'"),
        ({"activations": ["Sigmoid"]}, "activations must name 2 for each direction"),
        ({"activations": ["Sigmoid", "Gelu"]}, "activations has 'Gelu'"),
        ({"activations": ["Sigmoid", "Affine"]}, "'Affine', but no activation_alpha"),
        (
            {"operator": "LSTM", "activations": ["Sigmoid", "Tanh", "Relu"]},
            "activations has g = tanh and h = relu",
        ),
        (
            {
                "direction": "bidirectional",
                "activations": ["HardSigmoid", "Tanh"] * 2,
                "activation_alpha": [0.2, 0.25],
            },
            "activations differ between the directions",
        ),
        ({"optional": ', "", h', "arrays": {"h": STATE[..., :2]}}, "initial_h must have shape"),
        (
            {"optional": ', "", h', "before": BY_SIZE, "arrays": {"row": STATE[:, :1]}},
            "initial_h ('h') changes with the shape of the inputs",
        ),
    ],
)
def test_what_we_cannot_express(options, message):
    with pytest.raises(ValueError, match=rf"^model has the \w+ node 'y', .*{re.escape(message)}"):
        convert.from_onnx_model(one_node(**options))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg (x)", "model has no LSTM or GRU node"),
        ("y = GRU (x, w, gone)", "model is not valid: a GRU node reads 'gone'"),
        ("y = GRU (x, w)", "it lacks the input W or R"),
        ("y = RNN (x, w, r)", "the RNN node 'y', .* docs/cells.md"),
        ("y = local.DynamicQuantizeLSTM (x, w, r)", "the DynamicQuantizeLSTM node 'y'"),
    ],
)
def test_other_models(body, message):
    with pytest.raises(ValueError, match=message):
        convert.from_onnx_model(make_model(body, WEIGHTS))
