"""Sums, maxima and minima on a GPU, against XLA and PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

import jaxops
from benchmarks.gpu.contenders import Lineup


class Heat(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    axis: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.kind} of {' x '.join(map(str, self.shape))}, axis {self.axis}, {self.dtype}"


HEATS = [
    Heat("sum", (8192, 8192), 1, "float32"),
    Heat("sum", (8192, 8192), 0, "float32"),
    Heat("max", (8192, 8192), 1, "bfloat16"),
    Heat("max", (8192, 8192), 0, "bfloat16"),
    Heat("sum", (2**22, 16), 1, "float32"),
    Heat("sum", (2**22, 16), 0, "float32"),
    Heat("min", (16, 2**22), 1, "float32"),
    Heat("min", (16, 2**22), 0, "float32"),
    Heat("sum", (8191, 8191), 1, "float16"),
    Heat("sum", (8191, 8191), 0, "float16"),
    Heat("max", (20_000_000, 3), 1, "float32"),
    Heat("sum", (20_000_000, 3), 0, "bfloat16"),
    Heat("sum", (100, 700, 1000), 1, "bfloat16"),
    Heat("sum", (2048, 2048), 0, "float32"),
]
REHEARSAL = Heat("max", (5, 3), 0, "float32")


def lineup(heat: Heat) -> Lineup:
    def reduce(implementation: Any, x: Array) -> Array:
        return getattr(jaxops, f"reduce_{heat.kind}")(x, heat.axis, implementation=implementation)

    def with_torch(x: Any) -> Callable[[], Any]:
        method = {"sum": x.sum, "max": x.amax, "min": x.amin}[heat.kind]
        return lambda: method(heat.axis)

    x = jax.jit(lambda key: jax.random.normal(key, heat.shape).astype(heat.dtype))(
        jax.random.key(0)
    )
    moved = x.nbytes + x.nbytes // heat.shape[heat.axis]
    return Lineup(reduce, (x,), moved, torch_peers={"PyTorch": with_torch})
