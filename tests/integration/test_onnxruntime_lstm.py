"""The LSTM against onnxruntime's, with random weights, peepholes and ragged lengths."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.cases import assert_close, make_case


def onnxruntime_lstm(case):
    """ONNX orders the gates i, o, f, g and the peepholes i, o, f, and has two biases."""

    def reorder(w):
        i, f, g, o = np.split(w, 4, axis=-1)
        return np.concatenate([i, o, f, g], axis=-1).T[None]

    kernel, recurrent_kernel, bias, peephole = case.weights
    inputs = {
        "X": np.nan_to_num(case.x).swapaxes(0, 1),
        "W": reorder(kernel),
        "R": reorder(recurrent_kernel),
        "B": np.concatenate([reorder(bias), np.zeros_like(bias)[None]], axis=1),
        "sequence_lens": case.flags["seq_lengths"],
        "initial_h": case.carry[1][None],
        "initial_c": case.carry[0][None],
        "P": peephole[[0, 2, 1]].reshape(1, -1),
    }
    helper, outputs = onnx.helper, ["Y", "Y_h", "Y_c"]
    direction = "reverse" if case.options["reverse"] else "forward"
    node = helper.make_node(
        "LSTM", list(inputs), outputs, hidden_size=len(recurrent_kernel), direction=direction
    )
    graph = helper.make_graph(
        [node],
        "lstm",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    ys, h, c = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return (c[0], h[0]), ys[:, 0].swapaxes(0, 1)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.optimize(False)
def test_onnxruntime_agrees(reverse, implementation):
    case = make_case(steps=11, hidden=19, peephole=True, carry=True, reverse=reverse)
    # No length is 0: there onnxruntime zeroes the state, and we keep it.
    case = case._replace(flags={"seq_lengths": np.array([4, 11, 1, 10, 7], np.int32)})
    assert_close(case.run(implementation), onnxruntime_lstm(case))
