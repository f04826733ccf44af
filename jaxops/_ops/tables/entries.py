"""Turn a sum of scatters into each row's gradient, with no array of a bag's entries x width."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import check, dtypes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.sharding import vary_alike
from jaxops._dispatch.target import Target
from jaxops._ops.tables import as_sparse, row_operations
from jaxops._ops.tables.row_operations import take
from jaxops._ops.tables.scatters import Scatter

# The numbers in a chunk. A CPU keeps them in its cache, and a GPU pays for each turn of a loop.
_CPU_CHUNK, _OTHER_CHUNK = 2**17, 2**22


def count(scatters: Sequence[Scatter]) -> int:
    total = sum(scatter.ids.size for scatter in scatters)
    check.within_int32("the number of ids that a step looks up in one table", total)
    return total


def chunk_size(scatters: Sequence[Scatter], table: Array, target: Target) -> int | None:
    """The entries to take at a time, or None to take all, if they are few or have a row each."""
    total, rows = count(scatters), sum(math.prod(x.ids.shape[:-1]) for x in scatters)
    if any(map(jax.export.is_symbolic_dim, (total, *table.shape))) or total <= rows:
        return None
    numbers = _CPU_CHUNK if target.platform == "cpu" else _OTHER_CHUNK
    chunks = -(-total * as_sparse.width(table) // numbers)
    return -(-total // chunks) if chunks > 1 and table.size else None


def expanded(scatters: Sequence[Scatter], table: Array) -> tuple[Array, Array]:
    """A vector of all the ids, and a row for each."""
    all_ids, all_rows = [], []
    for ids, weights, rows in scatters:
        rows = jnp.broadcast_to(rows[..., None, :], (*ids.shape, rows.shape[-1]))
        if weights is not None:
            rows = _weighted(weights, rows, table)
        all_ids.append(jnp.where(ids < table.shape[0], ids, -1).ravel())
        all_rows.append(rows.reshape(ids.size, *table.shape[1:]))
    if not scatters:
        return jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), table.dtype)
    return jnp.concatenate(all_ids), _joined(all_rows, table)


class Chunks:
    """The entries in order of their ids, cut into chunks of `size`."""

    def __init__(self, plan: Plan, scatters: Sequence[Scatter], table: Array, size: int) -> None:
        self.plan, self.table, self.size = plan, table, size
        limit, wide = table.shape[0], dtypes.accumulator(table.dtype)
        columns, rows, start = [], [], 0
        for ids, weights, bag_rows in scatters:
            bags = math.prod(ids.shape[:-1])
            keys = jnp.where((ids >= 0) & (ids < limit), ids, limit)
            weights = jnp.ones(ids.shape, wide) if weights is None else weights.astype(wide)
            sources = start + lax.broadcasted_iota(jnp.int32, (bags, ids.shape[-1]), 0)
            columns.append((keys.ravel(), sources.ravel(), weights.ravel()))
            rows.append(bag_rows.reshape(bags, bag_rows.shape[-1]))
            start += bags
        self.rows = plan.recorded(_joined(rows, table))
        keys, sources, weights = map(jnp.concatenate, zip(*columns, strict=True))
        order = row_operations.argsort(plan, keys, limit)

        def cut(x: Array, padding: int) -> Array:
            x = take(order, x)
            return jnp.pad(x, (0, -x.size % size), constant_values=padding).reshape(-1, size)

        self.entries = cut(keys, limit), cut(sources, 0), cut(weights, 0)

    def scan(self, function: Callable[[Any, Array, Array], Any], carry: Any) -> tuple[Any, Any]:
        """`lax.scan` of `function(carry, ids, grads)`. Each id comes once, with its whole sum."""
        limit, row_shape = self.table.shape[0], self.table.shape[1:]

        def step(carries: tuple[Any, Array], chunk: Any) -> tuple[Any, Any]:
            (carry, begun), (keys, sources, weights, next_key) = carries, chunk
            terms = _weighted(weights, take(sources, self.rows), self.table)
            ids, grads = row_operations.merge(self.plan, keys, terms, limit=limit, size=self.size)
            # An id that continues in the next chunk is its first id, so carry the partial sum.
            grads = jnp.where(jnp.arange(self.size)[:, None] == 0, grads + begun, grads)
            goes_on = ids == next_key
            begun = take(jnp.where(goes_on, jnp.arange(self.size), -1).max(keepdims=True), grads)
            grads = jnp.where(goes_on[:, None], 0, grads).reshape(self.size, *row_shape)
            carry, result = function(carry, jnp.where(goes_on, _padding(self.size), ids), grads)
            return (carry, begun), result

        next_keys = jnp.pad(self.entries[0][1:, 0], (0, 1), constant_values=limit)
        begun = jnp.zeros((1, self.rows.shape[1]), dtypes.accumulator(self.table.dtype))
        carries, *_ = vary_alike(((carry, begun), self.entries, self.rows))
        (carry, _), results = lax.scan(step, carries, (*self.entries, next_keys))
        return carry, results

    def joined(self, size: int) -> tuple[Array, Array]:
        """What `merge` gives for all the entries."""

        def append(carry: Any, ids: Array, grads: Array) -> tuple[Any, None]:
            end, all_ids, all_grads = carry
            places = jnp.where(ids < 0, ids, end + jnp.arange(self.size, dtype=jnp.int32))
            put = functools.partial(row_operations.scatter, self.plan, places)
            end += jnp.sum(ids >= 0, dtype=jnp.int32)
            return (end, put(all_ids, ids), put(all_grads, grads)), None

        zeros = jnp.zeros((size, *self.table.shape[1:]), dtypes.accumulator(self.table.dtype))
        (_, ids, grads), _ = self.scan(append, (jnp.int32(0), _padding(size), zeros))
        return ids, grads


def _padding(size: int) -> Array:
    """As `merge` pads its ids, so that they stay distinct."""
    return -1 - jnp.arange(size, dtype=jnp.int32)


def _weighted(weights: Array, rows: Array, table: Array) -> Array:
    wide = dtypes.accumulator(table.dtype)
    return weights.astype(wide)[..., None] * rows.astype(wide)


def _joined(rows: Sequence[Array], table: Array) -> Array:
    if len({x.dtype for x in rows}) > 1:
        rows = [x.astype(dtypes.accumulator(table.dtype)) for x in rows]
    return jnp.concatenate(rows)
