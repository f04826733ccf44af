"""What `tune` times for the sparse kernels. The ids follow Zipf's law, as real ones do."""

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
REHEARSAL = {"dtype": "float32", "op": "embedding_scatter_add", "entries": 32, "width": 8}


def trial(problem: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Array, ...]]:
    op, entries, width, dtype = (problem[name] for name in ("op", "entries", "width", "dtype"))
    rows = entries // _PER_ROW
    size = 2 * rows
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    ids = _zipf(keys[0], entries, size)
    table = jax.random.normal(keys[1], (size, width), dtype)
    if op == "embedding_scatter_add":
        return _scatter_add, (table, ids, jax.random.normal(keys[2], (entries, width), dtype))

    outer = jax.random.normal(keys[2], (rows, width), dtype)
    values = jax.random.normal(keys[3], (entries,), dtype)

    def function(implementation: Any, ids: Array, values: Array, outer: Array, table: Array) -> Any:
        def matrix(data: Array | None) -> jaxops.CSR:
            offsets = jnp.arange(0, entries + 1, _PER_ROW, dtype=jnp.int32)
            return jaxops.CSR(data, ids, offsets, (rows, size))

        def multiply(values: Array, table: Array) -> Array:
            return jaxops.sparse_matmul(matrix(values), table, implementation=implementation)

        def sample(a: Array, b: Array) -> Array | None:
            return jaxops.sampled_matmul(a, b.T, matrix(None), implementation=implementation).data

        def pool(table: Array) -> Array:
            return jaxops.embedding_bag(table, ids.reshape(rows, -1), implementation=implementation)

        forward, primals, cotangent = {
            "sparse_matmul": (multiply, (values, table), outer),
            "sampled_matmul": (sample, (outer, table), values),
            "embedding_bag": (pool, (table,), outer),
        }[op]
        result, pullback = jax.vjp(forward, *primals)
        return result, pullback(cotangent)

    return function, (ids, values, outer, table)


def _scatter_add(implementation: Any, table: Array, ids: Array, rows: Array) -> Array:
    return jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation)


def _zipf(key: Array, count: int, limit: int) -> Array:
    """The nth commonest id comes about 1/n as often as the first. `limit` is a power of two."""
    ranks = (limit ** jax.random.uniform(key, (count,), jnp.float32)).astype(jnp.int32)
    return ranks * 7919 % limit  # Spreads the common ones over the table.
