"""The four row operations in plain JAX. They are also the specification of the CPU kernel.

`merge` gives each row's id once, which the two scatters rely on. A negative id is padding.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch.derivatives import unchecked
from jaxops._ops.sparse import summation

_DISTINCT: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


def merge(ids: Array, rows: Array, *, limit: int, size: int) -> tuple[Array, Array]:
    """The distinct ids in [0, limit) in order, and the sum of the rows of each.

    They are padded to `size` with rows of zeros, whose id at position i is -1 - i.
    """
    keys = jnp.where((ids >= 0) & (ids < limit), ids, INT32_MAX)
    keys, order = lax.sort_key_val(keys, jnp.arange(ids.size, dtype=jnp.int32))
    starts = keys != jnp.concatenate([jnp.full_like(keys[:1], -1), keys[:-1]])
    places = jnp.where(keys < INT32_MAX, jnp.cumsum(starts, dtype=jnp.int32) - 1, INT32_MAX)
    padding = -1 - jnp.arange(size, dtype=jnp.int32)
    distinct = scatter(jnp.where(starts, places, INT32_MAX), padding, keys)
    terms = unchecked(lambda order, rows: rows[order])(order, rows)
    terms = terms.astype(dtypes.accumulator(rows.dtype))
    sums = jnp.zeros_like(terms, shape=(size, *rows.shape[1:]))
    return distinct, summation.scatter_add(sums, places, terms)


@unchecked
def gather(ids: Array, table: Array) -> Array:
    """`table[ids]`, with zeros for any id outside the table."""
    if table.shape[0] == 0:
        return jnp.zeros_like(table, shape=(*ids.shape, *table.shape[1:]))
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@unchecked
def scatter(ids: Array, table: Array, rows: Array) -> Array:
    """`table[ids] = rows`, which have the table's type."""
    return table.at[ids].set(rows, **_DISTINCT)


def scatter_add(ids: Array, table: Array, rows: Array) -> Array:
    """`table[ids] += rows`, which are at least float32. The sum is rounded once."""
    if table.dtype != rows.dtype:
        sums = gather(ids, table).astype(rows.dtype) + rows
        return scatter(ids, table, sums.astype(table.dtype))
    add = unchecked(lambda ids, table, rows: table.at[ids].add(rows, **_DISTINCT))
    return add(ids, table, rows)
