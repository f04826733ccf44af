"""`batch_fc` on a GPU, against XLA and `torch.baddbmm`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

import jaxops
from benchmarks.gpu.contenders import Contenders
from jaxops._dispatch.choice import GpuImplementation
from jaxops._tuning.kernels import batch_fc as tuning
from jaxops._tuning.trial import materialize


class BatchFCCase(NamedTuple):
    dtype: str
    slots: int
    batch: int
    in_features: int
    out_features: int
    activation: str = "relu"
    slot_axis: int = 0
    gradients: bool = True

    def __str__(self) -> str:
        sizes = f"{self.slots}, {self.batch}, {self.in_features}, {self.out_features}"
        notes = ["slot_axis=1"] * self.slot_axis + ["forward only"] * (not self.gradients)
        return ", ".join([f"{self.dtype} {sizes}", self.activation, *notes])


CASES = [
    BatchFCCase("bfloat16", 128, 2048, 64, 64),
    BatchFCCase("float32", 128, 2048, 64, 64),
    BatchFCCase("float16", 128, 2048, 64, 64, "linear"),
    BatchFCCase("bfloat16", 128, 2048, 64, 64, "sigmoid", slot_axis=1),
    BatchFCCase("bfloat16", 128, 2048, 64, 64, gradients=False),
    BatchFCCase("bfloat16", 100, 10007, 16, 16),
    BatchFCCase("bfloat16", 39, 5000, 120, 72, "tanh"),
    BatchFCCase("bfloat16", 32, 4096, 256, 256),
    BatchFCCase("float32", 32, 2048, 256, 256),
    BatchFCCase("float32", 128, 8192, 8, 8, slot_axis=1),
    BatchFCCase("bfloat16", 3, 100000, 64, 32),
    BatchFCCase("bfloat16", 2048, 100, 64, 64),
    BatchFCCase("bfloat16", 26, 512, 32, 32),
    BatchFCCase("bfloat16", 128, 8192, 11, 19),
]
SMOKE_TEST = BatchFCCase("float32", 2, 3, 8, 4, slot_axis=1)


def contenders(case: BatchFCCase) -> Contenders:
    options = {"activation": case.activation, "slot_axis": case.slot_axis}
    function, args = materialize(tuning.trial, case._asdict())
    x, w, b, y = (array.nbytes for array in args)
    moved = x + w + b + y
    if case.gradients:  # Read x, w, y and its gradient, and write three gradients.
        moved += 2 * x + 2 * w + b + y * (1 if case.activation == "linear" else 2)
    else:
        function = functools.partial(_forward, **options)
    peers = {"torch.baddbmm": functools.partial(_baddbmm, case)}
    return Contenders(function, args, moved, torch_peers=peers)


def _forward(implementation: GpuImplementation, *args: Array, **options: Any) -> list[Array]:
    return [jaxops.batch_fc(*args[:3], implementation=implementation, **options)]


def _baddbmm(case: BatchFCCase, x: Any, w: Any, b: Any, dy: Any) -> Callable[[], list[Any]]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    in_place = {"relu": torch.relu_, "tanh": torch.tanh_, "sigmoid": torch.sigmoid_}
    activate = in_place.get(case.activation, lambda y: y)
    inputs = [tensor.requires_grad_(case.gradients) for tensor in (x, w, b)]

    def call() -> list[Any]:
        y = activate(torch.baddbmm(b[:, None], x.transpose(0, case.slot_axis), w))
        y = y.transpose(0, case.slot_axis)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)] if case.gradients else [y]

    return call
