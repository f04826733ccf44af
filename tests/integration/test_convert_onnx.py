"""`jaxops.convert` against onnxruntime, with random weights and ragged lengths."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import jaxops
from jaxops import convert
from tests.convert.stacks import BATCH, FEATURES, HIDDEN, LENGTHS, X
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
