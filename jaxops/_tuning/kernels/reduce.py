"""Row and column reductions. Only sums are timed, since maxima and minima read as many bytes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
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
SMOKE_TEST = {"dtype": "float32", "outer": 2, "length": 5, "inner": 3}


def checks(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Sums, maxima and minima, at the entry's sizes and at the next odd ones."""
    odd = {name: case[name] | 1 for name in ("outer", "length", "inner")}
    return [{**case, **sizes, "all_kinds": True, "exact": True} for sizes in ({}, odd)]


def trial(case: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Array, ...]]:
    def function(implementation: Any, *xs: Array) -> list[Array]:
        kinds = jaxops.reduce_sum, jaxops.reduce_max, jaxops.reduce_min
        return [f(x, 1, implementation=implementation) for f, x in zip(kinds, xs, strict=False)]

    shape = case["outer"], case["length"], case["inner"]
    x = jax.random.normal(jax.random.key(0), shape)
    # Integers sum exactly in any order. After the shifts, a stray zero would be the max or min.
    xs = (jnp.round(x), x - 8, x + 8) if case.get("all_kinds") else (x,)
    return function, tuple(x.astype(case["dtype"]) for x in xs)
