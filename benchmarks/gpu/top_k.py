"""`top_k` on a GPU, against `lax.top_k` and `torch.topk`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.gpu.contenders import Lineup


class Heat(NamedTuple):
    rows: int
    width: int
    k: int
    dtype: str = "float32"
    values: Literal["normal", "ascending", "constant"] = "normal"

    def __str__(self) -> str:
        values = "" if self.values == "normal" else f", {self.values}"
        return f"{self.rows} x {self.width}, k = {self.k}, {self.dtype}{values}"


HEATS = (
    Heat(64, 131072, 64),
    Heat(64, 131072, 64, values="ascending"),
    Heat(64, 131072, 64, values="constant"),
    Heat(64, 131072, 256),
    Heat(256, 131072, 8),
    Heat(256, 131072, 64, "bfloat16"),
    Heat(1, 50257, 50),
    Heat(1, 20_000_003, 100),
    Heat(1024, 50257, 50, "bfloat16"),
    Heat(2048, 32768, 256),
    Heat(4096, 4096, 1),
    Heat(8192, 4096, 64, "float16"),
    Heat(16384, 1000, 32),
    Heat(65536, 64, 8),
)
REHEARSAL = Heat(3, 20, 2)


def lineup(heat: Heat) -> Lineup:
    def function(implementation: Any, x: Array) -> tuple[Array, Array]:
        return jaxops.top_k(x, heat.k, implementation=implementation)

    def with_torch(x: Any) -> Callable[[], Any]:
        return lambda: tuple(x.topk(heat.k))

    x = _data(heat)
    return Lineup(
        function,
        (x,),
        bytes_moved=x.nbytes + heat.rows * heat.k * (x.itemsize + 4),
        jax_peers={
            "lax.top_k": lambda x: tuple(lax.top_k(x, heat.k)),
            "lax.top_k, unstable": lambda x: tuple(lax.top_k(x, heat.k, is_stable=False)),
        },
        torch_peers={"PyTorch": with_torch},
        compared=lambda result: result[0],  # Two of the peers break ties as they like.
    )


@functools.partial(jax.jit, static_argnums=0)
def _data(heat: Heat) -> Array:
    shape = heat.rows, heat.width
    match heat.values:
        case "normal":
            return jax.random.normal(jax.random.key(0), shape).astype(heat.dtype)
        case "ascending":
            return lax.broadcasted_iota(heat.dtype, shape, 1)
        case "constant":
            return jnp.ones(shape, heat.dtype)
