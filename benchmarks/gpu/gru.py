"""The GRU on a GPU, against our XLA path, Flax and cuDNN.

A forward contender returns the outputs. A training contender returns the outputs, then the
gradients of x and of each of our weights.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.lstm import LSTMInputs, LSTMShape, jax_contender, make_inputs
from benchmarks.common.timing import Contender, Jitted
from benchmarks.gpu import lstm
from benchmarks.gpu.lstm import LSTMCase
from jaxops._dispatch.target import find_target
from jaxops._ops.recurrent.cells import gru
from jaxops._ops.recurrent.run import Flags, LoopOptions, run
from jaxops._tuning.agreement import ContenderSpec
from jaxops._tuning.jobs import Step, Steps

CASES = [  # The most useful first.
    *(
        LSTMCase("float16", LSTMShape(256, batch, hidden, hidden))
        for batch, hidden in itertools.product((64, 16), (256, 128, 512))
    ),
    *(LSTMCase("float32", LSTMShape(256, 64, hidden, hidden)) for hidden in (128, 512)),
    LSTMCase("float16", LSTMShape(256, 64, 256, 256), train=False),
]
SMOKE_TEST = lstm.SMOKE_TEST


def row(
    case: LSTMCase, kernel: str | None, *, autotune: bool, unrolls: Sequence[int] = (4, 8, 16)
) -> Steps:
    """A job that returns one row of the report. If `kernel` is None, only the others are timed."""
    yield Step("making the inputs")
    inputs, hidden = make_inputs(case.shape, jnp.dtype(case.dtype)), case.shape.hidden
    weights = (
        *(array[..., : 3 * hidden] for array in inputs.weights[:3]),
        inputs.weights[2][-hidden:],
    )
    args, tolerance = (weights, inputs, case.train), lstm.PEER_TOLERANCES[case.dtype]
    peers = {
        "cuDNN": ContenderSpec(functools.partial(_pytorch, *args), tolerance, convert=_from_pytorch)
    }
    for unroll in unrolls:
        peers[f"Flax: unroll={unroll}"] = ContenderSpec(
            functools.partial(_flax, *args, unroll), tolerance, convert=_from_flax
        )
    ours = functools.partial(_ours, *args)
    return (yield from lstm.compare(case.dtype, ours, peers, kernel, autotune=autotune))


def _ours(weights: Any, inputs: LSTMInputs, train: bool, *, implementation: Any) -> Jitted:
    def outputs(weights: gru.Weights, x: jax.Array) -> jax.Array:
        h = jnp.zeros(inputs.d_outputs.shape[1:], jnp.float32)
        options = LoopOptions("gru", find_target(x), implementation, rough_logistic=True)
        return run(gru.cell, weights, h, None, x, Flags(), options)[1]

    return jax_contender(outputs, weights, inputs, train)


def _flax(weights: Any, inputs: LSTMInputs, train: bool, unroll: int) -> Contender:
    kernels, recurrent_kernels, biases = (np.split(array, 3, axis=-1) for array in weights[:3])
    params = {}
    for n, gate in enumerate("rzn"):
        params[f"i{gate}"] = {"kernel": kernels[n], "bias": biases[n]}
        params[f"h{gate}"] = {"kernel": recurrent_kernels[n]}
    params["hn"]["bias"] = weights[3]
    # `apply` traces the initialiser, and the default one refuses 16-bit types.
    options = {"param_dtype": inputs.x.dtype, "recurrent_kernel_init": nn.initializers.zeros}
    rnn = nn.RNN(nn.GRUCell(len(weights[3]), **options), time_major=True, unroll=unroll)
    return jax_contender(lambda p, x: rnn.apply({"params": {"cell": p}}, x), params, inputs, train)


def _from_flax(result: Any) -> Any:
    if not isinstance(result, tuple):
        return result
    ys, d_x, d_params = result
    joined = (
        np.concatenate([d_params[side + gate][name] for gate in "rzn"], axis=-1)
        for side, name in (("i", "kernel"), ("h", "kernel"), ("i", "bias"))
    )
    return ys, d_x, *joined, d_params["hn"]["bias"]


def _pytorch(weights: Any, inputs: LSTMInputs, train: bool) -> Contender:
    """On a GPU, this is cuDNN. Both 16-bit types run as float16, as for the LSTM."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    like = {"device": device, "dtype": torch.float16 if inputs.x.itemsize == 2 else torch.float32}
    kernel, recurrent_kernel, bias, recurrent_bias = weights
    bias_hh = np.pad(recurrent_bias, (2 * len(recurrent_bias), 0))
    arrays = inputs.x, inputs.d_outputs, kernel.T, recurrent_kernel.T, bias, bias_hh
    x, d_outputs, *values = (torch.tensor(np.asarray(a, np.float32), **like) for a in arrays)
    module = torch.nn.GRU(len(kernel), len(recurrent_bias), **like).train(train)
    module.load_state_dict(dict(zip(module.state_dict(), values, strict=True)))
    module.flatten_parameters()
    if device == "cuda" and not torch.backends.cudnn.is_acceptable(x):
        raise RuntimeError("PyTorch would not use cuDNN")
    leaves = x.requires_grad_(train), *module.parameters()

    def contender() -> Any:
        with torch.inference_mode(not train):
            ys = module(x)[0]
        gradients = torch.autograd.grad(ys, leaves, d_outputs) if train else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return ys, *gradients

    contender()  # Load cuDNN now. It takes seconds, during which no other job has to be paused.
    return contender


def _from_pytorch(result: Any) -> list[np.ndarray]:
    arrays = [tensor.detach().float().cpu().numpy() for tensor in result]
    transposed = [array.T for array in arrays[2:5]]
    return [*arrays[:2], *transposed, *(np.split(bias_hh, 3)[2] for bias_hh in arrays[5:])]
