"""Sums, maxima and minima on a GPU, against XLA and PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

import jaxops
from benchmarks.gpu.contenders import Contenders


class ReduceCase(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    axis: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.kind} of {' x '.join(map(str, self.shape))}, axis {self.axis}, {self.dtype}"


CASES = [
    ReduceCase("sum", (8192, 8192), 1, "float32"),
    ReduceCase("sum", (8192, 8192), 0, "float32"),
    ReduceCase("max", (8192, 8192), 1, "bfloat16"),
    ReduceCase("max", (8192, 8192), 0, "bfloat16"),
    ReduceCase("sum", (2**22, 16), 1, "float32"),
    ReduceCase("sum", (2**22, 16), 0, "float32"),
    ReduceCase("min", (16, 2**22), 1, "float32"),
    ReduceCase("min", (16, 2**22), 0, "float32"),
    ReduceCase("sum", (8191, 8191), 1, "float16"),
    ReduceCase("sum", (8191, 8191), 0, "float16"),
    ReduceCase("max", (20_000_000, 3), 1, "float32"),
    ReduceCase("sum", (20_000_000, 3), 0, "bfloat16"),
    ReduceCase("sum", (100, 700, 1000), 1, "bfloat16"),
    ReduceCase("sum", (2048, 2048), 0, "float32"),
]
SMOKE_TEST = ReduceCase("max", (5, 3), 0, "float32")


def contenders(case: ReduceCase) -> Contenders:
    def reduce(implementation: Any, x: Array) -> Array:
        return getattr(jaxops, f"reduce_{case.kind}")(x, case.axis, implementation=implementation)

    def with_torch(x: Any) -> Callable[[], Any]:
        method = {"sum": x.sum, "max": x.amax, "min": x.amin}[case.kind]
        return lambda: method(case.axis)

    x = jax.jit(lambda: jax.random.normal(jax.random.key(0), case.shape).astype(case.dtype))()
    moved = x.nbytes + x.nbytes // case.shape[case.axis]
    return Contenders(reduce, (x,), moved, torch_peers={"PyTorch": with_torch})
