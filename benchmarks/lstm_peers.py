"""The contenders from outside JAX, each set up in the way that is fastest on a CPU."""

import os
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.lstm_problem import Problem
from benchmarks.race import Contender

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pytorch(problem: Problem, train: bool) -> Contender:
    kernel, recurrent_kernel, bias = map(torch.tensor, problem.weights[:3])
    lstm = torch.nn.LSTM(len(kernel), len(recurrent_kernel)).train(train)
    lstm.load_state_dict(
        {
            "weight_ih_l0": kernel.T,
            "weight_hh_l0": recurrent_kernel.T,
            "bias_ih_l0": bias,
            "bias_hh_l0": torch.zeros_like(bias),
        }
    )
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

    def constant(name: str, array: Any) -> onnx.TensorProto:
        return onnx.numpy_helper.from_array(np.ascontiguousarray(array[None]), name)

    def reorder(array: Any) -> np.ndarray:
        i, f, g, o = np.split(array, 4, axis=-1)
        return np.hstack([i, o, f, g]).T

    kernel, recurrent_kernel, bias = map(reorder, problem.weights[:3])
    hidden = problem.d_outputs.shape[-1]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=hidden)],
        "lstm",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, problem.x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [
            constant("w", kernel),
            constant("r", recurrent_kernel),
            constant("b", np.hstack([bias, np.zeros_like(bias)])),
        ],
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
