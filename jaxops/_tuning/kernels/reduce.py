"""Sums of rows and of columns. They also speak for maxima and minima, which move the same bytes."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

import jaxops

_SHAPES = [
    # Rows: square, short, odd and few.
    (1024, 1024, 1),
    (8192, 8192, 1),
    (2**18, 255, 1),
    (2**22, 16, 1),
    (2**24, 3, 1),
    (16, 2**22, 1),
    (1, 2**21, 1),
    # Columns: square, narrow and short.
    (1, 1024, 1024),
    (1, 8192, 8192),
    (1, 2**18, 256),
    (1, 2**24, 3),
    (1, 16, 2**22),
    # A middle axis.
    (64, 1024, 1024),
    (2**14, 32, 128),
    (2**20, 8, 6),
]
PROBLEMS = [
    {"dtype": dtype, "outer": outer, "length": length, "inner": inner}
    for dtype in ("float32", "bfloat16", "float16")
    for outer, length, inner in _SHAPES
]
REHEARSAL = {"dtype": "float32", "outer": 2, "length": 5, "inner": 3}


def trial(problem: dict[str, Any]) -> tuple[Callable[..., Array], tuple[Array]]:
    def total(implementation: Any, x: Array) -> Array:
        return jaxops.reduce_sum(x, 1, implementation=implementation)

    shape = problem["outer"], problem["length"], problem["inner"]
    return total, (jax.random.normal(jax.random.key(0), shape).astype(problem["dtype"]),)
