"""What `tune` times for `top_k`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

from jaxops._dispatch.choice import Implementation
from jaxops._ops.selection import top_k

# Rows, width and k. XLA has a kernel of its own for k up to 16, in rows of at least 1,024.
_SIZES = (
    (1, 64, 4),
    (1, 4096, 8),
    (1, 50257, 50),
    (1, 2**22, 256),
    (32, 1024, 1),
    (32, 2048, 1024),
    (64, 131072, 8),
    (64, 131072, 64),
    (512, 32768, 256),
    (4096, 4096, 1),
    (4096, 4096, 16),
    (4096, 1024, 128),
    (65536, 8, 2),
    (65536, 64, 8),
)
PROBLEMS = [
    {"dtype": dtype, "rows": rows, "width": width, "k": k}
    for dtype in ("float32", "bfloat16", "float16")
    for rows, width, k in _SIZES
]
REHEARSAL = {"dtype": "float32", "rows": 3, "width": 20, "k": 2}


def trial(problem: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Array]]:
    def function(implementation: Implementation, x: Array) -> tuple[Array, Array]:
        return top_k(x, problem["k"], implementation=implementation)

    x = jax.random.normal(jax.random.key(0), (problem["rows"], problem["width"]))
    return function, (x.astype(problem["dtype"]),)
