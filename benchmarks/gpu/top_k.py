"""`top_k` on a GPU, against `lax.top_k` and `torch.topk`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.gpu.contenders import Contenders


class TopKCase(NamedTuple):
    rows: int
    width: int
    k: int
    dtype: str = "float32"
    values: Literal["normal", "ascending", "constant"] = "normal"

    def __str__(self) -> str:
        values = "" if self.values == "normal" else f", {self.values}"
        return f"{self.rows} x {self.width}, k = {self.k}, {self.dtype}{values}"


CASES = (
    TopKCase(64, 131072, 64),
    TopKCase(64, 131072, 64, values="ascending"),
    TopKCase(64, 131072, 64, values="constant"),
    TopKCase(64, 131072, 256),
    TopKCase(256, 131072, 8),
    TopKCase(256, 131072, 64, "bfloat16"),
    TopKCase(1, 50257, 50),
    TopKCase(1, 20_000_003, 100),
    TopKCase(1024, 50257, 50, "bfloat16"),
    TopKCase(2048, 32768, 256),
    TopKCase(4096, 4096, 1),
    TopKCase(8192, 4096, 64, "float16"),
    TopKCase(16384, 1000, 32),
    TopKCase(65536, 64, 8),
)
SMOKE_TEST = TopKCase(3, 20, 2)


def contenders(case: TopKCase) -> Contenders:
    def function(implementation: Any, x: Array) -> tuple[Array, Array]:
        return jaxops.top_k(x, case.k, implementation=implementation)

    def with_torch(x: Any) -> Callable[[], Any]:
        return lambda: tuple(x.topk(case.k))

    x = _data(case)
    return Contenders(
        function,
        (x,),
        bytes_moved=x.nbytes + case.rows * case.k * (x.itemsize + 4),
        jax_peers={
            "lax.top_k": lambda x: tuple(lax.top_k(x, case.k)),
            "lax.top_k, unstable": lambda x: tuple(lax.top_k(x, case.k, is_stable=False)),
        },
        torch_peers={"PyTorch": with_torch},
        select=lambda result: result[0],  # Only the values: two peers break ties in any order.
    )


@functools.partial(jax.jit, static_argnums=0)
def _data(case: TopKCase) -> Array:
    shape = case.rows, case.width
    match case.values:
        case "normal":
            return jax.random.normal(jax.random.key(0), shape).astype(case.dtype)
        case "ascending":
            return lax.broadcasted_iota(case.dtype, shape, 1)
        case "constant":
            return jnp.ones(shape, case.dtype)
