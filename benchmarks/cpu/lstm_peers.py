"""The contenders from outside JAX, each set up in the way that is fastest on a CPU."""

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.common.lstm import Problem
from benchmarks.common.timing import THREADS, Contender
from jaxops import convert


def pytorch(problem: Problem, train: bool) -> Contender:
    lstm = torch.nn.LSTM(problem.x.shape[-1], problem.d_outputs.shape[-1]).train(train)
    state_dict = convert.to_torch([(problem.weights,)])
    lstm.load_state_dict({key: torch.tensor(array) for key, array in state_dict.items()})
    x, d_outputs = torch.tensor(problem.x, requires_grad=train), torch.tensor(problem.d_outputs)

    @torch.inference_mode()
    def forward() -> np.ndarray:
        return lstm(x)[0].numpy()

    def with_gradients() -> list[np.ndarray]:
        ys = lstm(x)[0]
        inputs = x, lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0
        d_x, *d_weights = torch.autograd.grad(ys, inputs, d_outputs)
        return [ys.detach().numpy(), d_x.numpy(), *(d.numpy().T for d in d_weights)]

    return with_gradients if train else forward


def onnx_runtime(problem: Problem) -> Contender:
    """The weights are constants of the model, so that the session packs them once, untimed."""
    w, r, b, _ = convert.to_onnx([(problem.weights,)])
    hidden = problem.d_outputs.shape[-1]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=hidden)],
        "lstm",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, problem.x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        list(map(onnx.numpy_helper.from_array, (w, r, b), "wrb")),
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its threads spin during a call. Spinning on afterwards would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: np.asarray(session.run(None, {"x": problem.x})[0])[:, 0]
