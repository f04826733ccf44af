"""cuDNN's LSTM, as PyTorch calls it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.common.lstm import Problem
from benchmarks.common.timing import Contender
from jaxops import convert


def pytorch(
    problem: Problem, train: bool, lengths: np.ndarray | None, device: str
) -> tuple[Contender, Callable[[Any], Any]]:
    """A contender, and a function that puts its result in the order of `lstm_problem.py`.

    Both 16-bit types run as float16: PyTorch gives bfloat16 cuDNN's slow algorithm from H = 256.
    Ragged rows are packed beforehand and never unpacked, so neither is timed.
    """
    import torch
    from torch.nn.utils import rnn

    dtype = torch.float16 if problem.x.dtype.itemsize == 2 else torch.float32

    def tensor(array: Any) -> Any:
        return torch.tensor(np.asarray(array, np.float32), dtype=dtype, device=device)

    sizes = problem.x.shape[-1], problem.d_outputs.shape[-1]
    lstm = torch.nn.LSTM(*sizes, device=device, dtype=dtype).train(train)
    state_dict = convert.to_torch([(problem.weights,)])
    lstm.load_state_dict({key: tensor(array) for key, array in state_dict.items()})
    lstm.flatten_parameters()
    x, d_outputs, packed = tensor(problem.x), tensor(problem.d_outputs), None
    if device == "cuda" and not torch.backends.cudnn.is_acceptable(x):
        raise RuntimeError("PyTorch would not use cuDNN")
    if lengths is not None:
        packed, d_packed = (
            rnn.pack_padded_sequence(array, lengths.tolist(), enforce_sorted=False)
            for array in (x, d_outputs)
        )
        x, d_outputs = packed.data, d_packed.data
    inputs = x.requires_grad_(train), lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0

    def contender() -> Any:
        with torch.set_grad_enabled(train):
            ys = lstm(x)[0] if packed is None else lstm(packed)[0].data
        gradients = torch.autograd.grad(ys, inputs, d_outputs) if train else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return ys, *gradients

    def in_order(result: Any) -> Any:
        sequences = [array.detach() for array in result[:2]]
        if packed is not None:
            unpack, steps = rnn.pad_packed_sequence, len(problem.x)
            sequences = [unpack(packed._replace(data=s), total_length=steps)[0] for s in sequences]
        return [array.float().cpu().numpy() for array in (*sequences, *(d.t() for d in result[2:]))]

    contender()  # Loading cuDNN takes seconds, for which no other job need wait.
    return contender, in_order
