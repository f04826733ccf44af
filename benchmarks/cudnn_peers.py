"""cuDNN's LSTM, as PyTorch and `jax.experimental.rnn` call it.

Each function returns a contender, and a function that puts its result in the common order: outputs,
then the gradients of x, the kernel, the recurrent kernel and the bias.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.lstm_problem import Problem, jax_contender
from benchmarks.race import Contender
from jaxops import convert

Peer = tuple[Contender, Callable[[Any], Any]]


def pytorch(problem: Problem, lengths: np.ndarray | None = None, device: str = "cuda") -> Peer:
    """Ragged rows are packed beforehand and never unpacked, so neither is timed.

    `device="cpu"` tries this function out on a machine with no card.
    """
    import torch
    from torch.nn.utils import rnn

    dtype = getattr(torch, problem.x.dtype.name)

    def tensor(array: Any) -> Any:
        return torch.tensor(np.asarray(array, np.float32), dtype=dtype, device=device)

    sizes = problem.x.shape[-1], problem.d_outputs.shape[-1]
    lstm = torch.nn.LSTM(*sizes, device=device, dtype=dtype)
    state_dict = convert.to_torch([(problem.weights,)])
    lstm.load_state_dict({key: tensor(array) for key, array in state_dict.items()})
    lstm.flatten_parameters()
    x, d_outputs, packed = tensor(problem.x), tensor(problem.d_outputs), None
    if lengths is not None:
        packed, d_packed = (
            rnn.pack_padded_sequence(array, lengths.tolist(), enforce_sorted=False)
            for array in (x, d_outputs)
        )
        x, d_outputs = packed.data, d_packed.data
    inputs = x.requires_grad_(), lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0

    def contender() -> Any:
        ys = lstm(x)[0] if packed is None else lstm(packed)[0].data
        gradients = torch.autograd.grad(ys, inputs, d_outputs)
        if device == "cuda":
            torch.cuda.synchronize()
        return ys, *gradients

    def in_order(result: Any) -> Any:
        if device == "cuda" and packed is None and "Cudnn" not in result[0].grad_fn.name():
            raise RuntimeError(f"PyTorch did not use cuDNN, but {result[0].grad_fn.name()}")
        sequences = [array.detach() for array in result[:2]]
        if packed is not None:
            unpack, steps = rnn.pad_packed_sequence, len(problem.x)
            sequences = [unpack(packed._replace(data=s), total_length=steps)[0] for s in sequences]
        return [array.float().cpu().numpy() for array in (*sequences, *(d.t() for d in result[2:]))]

    return contender, in_order


def jax_rnn(problem: Problem) -> Peer:
    """It takes only float32, and only batch-major, so that is what it is given."""
    from jax.experimental import rnn

    (steps, batch, features), hidden = problem.x.shape, problem.d_outputs.shape[-1]
    kernel, recurrent_kernel, bias = (np.asarray(w, np.float32) for w in problem.weights[:3])
    flat = np.concatenate([kernel.T.ravel(), recurrent_kernel.T.ravel(), bias, np.zeros_like(bias)])
    x, d_outputs = (np.asarray(a, np.float32).swapaxes(0, 1) for a in problem[1:])

    def outputs(flat: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
        zeros = jnp.zeros((1, batch, hidden))
        return rnn.lstm(x, zeros, zeros, flat, lengths, features, hidden, 1, 0.0, False)[0]

    def in_order(result: Any) -> Any:
        ys, d_x, d_flat = jax.device_get(result)
        d_weights = rnn.unpack_lstm_weights(d_flat, features, hidden, 1, False)[:3]
        return ys.swapaxes(0, 1), d_x.swapaxes(0, 1), [layers[0].T for layers in d_weights]

    lengths = np.full(batch, steps, np.int32)
    batch_major = problem._replace(x=x, d_outputs=d_outputs)
    return jax_contender(outputs, flat, batch_major, True, lengths), in_order
