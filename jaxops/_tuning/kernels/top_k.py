"""`top_k`. Only the largest entries are timed, since the smallest take the same work."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._dispatch.choice import Implementation
from jaxops._ops.top_k.top_k import top_k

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
SMOKE_TEST = {"dtype": "float32", "rows": 3, "width": 20, "k": 2}


def checks(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Both directions, among many ties, at the entry's sizes and at odd ones nearby."""
    odd = {"rows": case["rows"] | 1, "width": case["width"] | 1, "k": max(case["k"] - 1, 1)}
    return [{**case, **sizes, "both_directions": True, "exact": True} for sizes in ({}, odd)]


def trial(case: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Array]]:
    both = case.get("both_directions", False)

    def function(implementation: Implementation, x: Array) -> list[tuple[Array, Array]]:
        select = functools.partial(top_k, x, case["k"], implementation=implementation)
        return [select(), select(largest=False)] if both else [select()]

    x = jax.random.normal(jax.random.key(0), (case["rows"], case["width"]))
    return function, ((jnp.floor(16 * x) if both else x).astype(case["dtype"]),)
