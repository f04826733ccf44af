"""`jaxops.convert` against onnxruntime, with random weights and ragged lengths."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import jaxops
from jaxops import convert
from tests.convert.onnx_models import BATCH_SHAPE, normal, one_node, random_weights
from tests.convert.stacks import BATCH, FEATURES, HIDDEN, LENGTHS, X, outputs
from tests.support.cases import assert_close

pytestmark = pytest.mark.optimize(False)


def run_node(direction, w, r, b, p, h, c):
    """The `(c, h)` of each direction, and the joined outputs [B, T, DH]."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 14]>
        lstm (
            float[T, N, I] x, float[D, G, I] w, float[D, G, H] r, int32[N] lengths,
            float[D, N, H] h, float[D, N, H] c
            {"" if b is None else ", float[D, B] b"} {"" if p is None else ", float[D, P] p"}
        ) => (float[T, D, N, H] y, float[D, N, H] y_h, float[D, N, H] y_c) {{
            y, y_h, y_c = LSTM <hidden_size = {HIDDEN}, direction = "{direction}"> (
                x, w, r, {"" if b is None else "b"}, lengths, h, c {"" if p is None else ", p"}
            )
        }}
    """)
    inputs = dict(x=X.swapaxes(0, 1), w=w, r=r, b=b, p=p, h=h, c=c, lengths=LENGTHS)  # noqa: C408
    session = onnxruntime.InferenceSession(model.SerializeToString())
    y, h, c = session.run(None, {name: a for name, a in inputs.items() if a is not None})
    return list(zip(c, h, strict=True)), np.concatenate(y.transpose(1, 2, 0, 3), axis=-1)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("optional", ["", "b", "p", "bp"])
def test_from_and_to(direction, optional):
    rng = np.random.default_rng(0)

    def normal(*shape):
        directions = 2 if direction == "bidirectional" else 1
        return rng.normal(size=(directions, *shape), scale=0.5).astype(np.float32)

    w, r = normal(4 * HIDDEN, FEATURES), normal(4 * HIDDEN, HIDDEN)
    b = normal(8 * HIDDEN) if "b" in optional else None
    p = normal(3 * HIDDEN) if "p" in optional else None
    h, c = normal(BATCH, HIDDEN), normal(BATCH, HIDDEN)
    expected = run_node(direction, w, r, b, p, h, c)

    layers = convert.from_onnx(w, r, b, p)
    options = {"seq_lengths": LENGTHS, "reverse": direction == "reverse"}
    carries = [list(zip(c, h, strict=True))]
    assert_close(jaxops.stacked_lstm(layers, X, initial_carry=carries, **options), expected)
    assert_close(run_node(direction, *convert.to_onnx(layers), h, c), expected)


def assert_runs_alike(layers, model, **options):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (y,) = session.run(None, {"x": X.swapaxes(0, 1)})
    expected = np.concatenate(y.swapaxes(0, 1), axis=-1)
    assert_close(outputs(layers, X.swapaxes(0, 1), **options), expected)


def assert_is_read(model):
    (node,) = convert.from_onnx_model(model)
    assert_runs_alike(node.layers, model, **node.options)
    return node


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_gru_from_and_to(has_bias, reset_after):
    attributes = {"direction": "bidirectional", "linear_before_reset": int(reset_after)}
    w, r, b = random_weights("GRU", 2).values()
    layers = convert.from_onnx(w, r, b if has_bias else None, reset_after=reset_after)
    assert_runs_alike(layers, one_node(arrays={"b": b * has_bias}, **attributes), time_major=True)
    arrays = zip("wrb", convert.to_onnx(layers), strict=False)
    assert_runs_alike(layers, one_node(arrays=arrays, **attributes), time_major=True)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", ["LSTM", "GRU"])
def test_a_model_with_stored_states_and_lengths(operator, direction):
    count = 2 if direction == "bidirectional" else 1
    arrays = {"lengths": LENGTHS, "h": normal(count, BATCH, HIDDEN)}
    if operator == "LSTM":
        arrays |= {"c": normal(count, BATCH, HIDDEN, seed=1), "p": normal(count, 3 * HIDDEN)}
    optional = "".join(f", {name}" for name in arrays)
    node = assert_is_read(one_node(operator, optional=optional, arrays=arrays, direction=direction))
    assert node.kind == operator.lower()


@pytest.mark.parametrize(
    ("operator", "states", "option"),
    [
        ("GRU", "repeated", "reset_carry"),
        ("LSTM", '"", repeated', "reset_carry"),
        ("LSTM", "repeated, whole", "initial_carry"),
    ],
)
def test_a_state_that_is_repeated_for_each_sequence(operator, states, option):
    model = one_node(
        operator,
        before=f"{BATCH_SHAPE} repeated = Tile (row, shape)",
        optional=f', "", {states}',
        arrays={"row": normal(2, 1, HIDDEN), "whole": normal(2, BATCH, HIDDEN)},
        direction="bidirectional",
    )
    assert set(assert_is_read(model).options) == {"time_major", option}


@pytest.mark.parametrize(
    ("activations", "alpha", "beta"),
    [
        ("HardSigmoid Tanh Tanh", [], []),
        ("HardSigmoid Relu Relu", [0.3], [0.4]),
        ("Sigmoid Elu Elu", [0.5, 0.5], []),
        ("HardSigmoid ScaledTanh", [0.3, 1.5], [0.4, 0.7]),
        ("Softsign Affine", [0.5], [0.1]),
        ("LeakyRelu ScaledTanh", [0.2, 0.5], [0.7]),
        ("Sigmoid LeakyRelu", [], []),
        ("Sigmoid Elu", [], []),
        ("Sigmoid ThresholdedRelu", [0.3], []),
        ("Sigmoid Softplus", [], []),
    ],
)
def test_activations(activations, alpha, beta):
    names = activations.split()
    lists = {"activations": names, "activation_alpha": alpha, "activation_beta": beta}
    attributes = {name: 2 * values for name, values in lists.items() if values}
    operator = "LSTM" if len(names) == 3 else "GRU"
    assert_is_read(one_node(operator, direction="bidirectional", **attributes))
