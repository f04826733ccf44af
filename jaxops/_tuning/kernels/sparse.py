"""The sparse products and their gradients. The ids follow Zipf's law, as real ones do."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

_OPS = "sparse_matmul", "sampled_matmul", "embedding_bag", "embedding_scatter_add"
_SIZES = (2**12, 64), (2**20, 1), (2**16, 32), (2**19, 128)
_PER_ROW = 16

PROBLEMS = [
    {"dtype": dtype, "op": op, "entries": entries, "width": width}
    for dtype in ("float32", "bfloat16", "float16")
    for op in _OPS
    for entries, width in _SIZES
]
SMOKE_TEST = {"dtype": "float32", "op": "embedding_scatter_add", "entries": 32, "width": 8}


def checks(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Rows of any length, with padding, weights and means, at the entry's width and an odd one."""
    sizes = {"entries": case["entries"] + _PER_ROW, "ragged": True}
    return [{**case, **sizes, "width": case["width"] + more} for more in (0, 3)]


def trial(case: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Array, ...]]:
    op, entries, width, dtype = (case[name] for name in ("op", "entries", "width", "dtype"))
    ragged, rows = case.get("ragged", False), entries // _PER_ROW
    size = 2 * rows
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 6)
    ids, offsets = _zipf(keys[0], entries, size), jnp.arange(0, entries + 1, _PER_ROW, jnp.int32)
    if ragged:  # Many rows are empty, one is long, and the last entries are in no row.
        ids = jnp.where(jax.random.bernoulli(keys[4], 0.1, ids.shape), -1, ids)
        ends = jax.random.randint(keys[5], offsets.shape, 0, entries // 2, jnp.int32)
        offsets = jnp.sort(ends).at[0].set(0).at[-1].set(entries - 5)
    table = jax.random.normal(keys[1], (size, width), dtype)
    if op == "embedding_scatter_add":
        return _scatter_add, (table, ids, jax.random.normal(keys[2], (entries, width), dtype))

    outer = jax.random.normal(keys[2], (rows, width), dtype)
    values = jax.random.normal(keys[3], (entries,), dtype)

    def function(implementation: Any, ids: Array, offsets: Array, *floats: Array) -> Any:
        values, outer, table = floats
        how = {"implementation": implementation}

        def multiply(values: Array, table: Array) -> Array:
            matrix = jaxops.CSR(values, ids, offsets, (rows, size))
            return jaxops.sparse_matmul(matrix, table, **how)

        def sample(a: Array, b: Array) -> Array | None:
            pattern = jaxops.CSR(None, ids, offsets, (rows, size))
            return jaxops.sampled_matmul(a, b.T, pattern, **how).data

        def pool(table: Array, weights: Array | None) -> Array:
            bags, combiner = ids.reshape(rows, -1), "mean" if ragged else "sum"
            return jaxops.embedding_bag(table, bags, weights=weights, combiner=combiner, **how)

        forward, primals, cotangent = {
            "sparse_matmul": (multiply, (values, table), outer),
            "sampled_matmul": (sample, (outer, table), values),
            "embedding_bag": (pool, (table, values.reshape(rows, -1) if ragged else None), outer),
        }[op]
        result, pullback = jax.vjp(forward, *primals)
        return result, pullback(cotangent)

    return function, (ids, offsets, values, outer, table)


def _scatter_add(implementation: Any, table: Array, ids: Array, rows: Array) -> Array:
    return jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation)


def _zipf(key: Array, count: int, limit: int) -> Array:
    """The nth commonest id comes about 1/n as often as the first."""
    ranks = (limit ** jax.random.uniform(key, (count,), jnp.float32)).astype(jnp.int32)
    return ranks * 7919 % limit  # Spreads the common ones over the table.
