"""Operations on the stored entries of a sparse matrix, where its implicit zeros take no part."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.sharding import auto_sharded
from jaxops._ops.sparse import compressed, structure, summation
from jaxops._ops.sparse.compressed import Compressed, Matrix, is_by_rows
from jaxops._ops.top_k.order import order_keys


def sparse_add_stored(s: Matrix, dense: ArrayLike) -> Matrix:
    """`s + dense` where `s` has entries, and still nothing elsewhere.

    Args:
        s: A sparse matrix `[M, N]`. A position with repeated entries gains `dense` once.
        dense: Anything that broadcasts to `[M, N]`, such as a bias `[N]`. It is not expanded.

    Returns:
        A matrix with the structure of `s`.

    >>> s = jaxops.CSR.fromdense(jnp.array([[1.0, 0.0], [2.0, 3.0]]))
    >>> jaxops.sparse_add_stored(s, jnp.array([10.0, 20.0])).todense().tolist()
    [[11.0, 0.0], [12.0, 23.0]]
    """
    s = compressed.checked("s", s)
    dense = check.broadcasting("dense", dense, s.shape, "s")
    compressed.check_intact("s", s, s.data, dense)
    return compressed.with_data(s, _add_stored(s, dense))


@jax.jit
@auto_sharded
def _add_stored(s: Compressed, dense: Array) -> Array:
    dtype = jnp.result_type(dense, 0 if s.data is None else s.data)
    values = record_no_kernel("sparse_add_stored", compressed.values_of(s)).astype(dtype)
    if 0 in (*s.shape, s.capacity):
        return values
    rows, cols = compressed.rows_and_columns(s)
    *position, order = structure.sort(*((rows, cols) if is_by_rows(s) else (cols, rows)))
    is_first = jnp.zeros_like(order, bool).at[order].set(structure.is_first(*position))
    # Wide, because the gradient of a broadcast operand is a long sum.
    wide = jnp.atleast_2d(dense).astype(dtypes.accumulator(dtype))
    sums = values.astype(wide.dtype) + summation.take_broadcast(wide, rows, cols)
    sums = jnp.where(is_first & (rows != INT32_MAX), sums.astype(dtype), values)
    return indexing.spoil(compressed.loses_entries(s), sums)


def sparse_top_k(s: Compressed, k: int) -> tuple[Array, Array]:
    """The `k` largest stored entries of each row, in the order of `top_k`.

    Repeated entries are added up first, and ties go to the lower column.

    Args:
        s: A sparse matrix `[M, N]`.
        k: How many entries to take from each row, a static integer.

    Returns:
        Values `[M, k]` and their columns, int32 `[M, k]`. A row with fewer than `k` is padded with
        the type's lowest value and the column -1.

    >>> s = jaxops.CSR.fromdense(jnp.array([[-1.0, 0.0, -3.0], [0.0, 5.0, 0.0]]))
    >>> values, columns = jaxops.sparse_top_k(s, 2)
    >>> values.tolist(), columns.tolist()
    ([[-1.0, -3.0], [5.0, -inf]], [[0, 2], [1, -1]])
    """
    k = check.integer("k", k, at_least=0)
    check.within_int32("k", k)
    s = compressed.checked("s", s)
    compressed.check_intact("s", s, s)
    return _top_k(s, k=k)


@functools.partial(jax.jit, static_argnames="k")
@auto_sharded
def _top_k(s: Compressed, *, k: int) -> tuple[Array, Array]:
    values = record_no_kernel("sparse_top_k", compressed.values_of(s))
    values, rows, cols = _merge_repeats(values, *compressed.rows_and_columns(s))
    entry = jnp.arange(s.capacity, dtype=jnp.int32)
    # The sort is stable, and the columns were in order.
    rows, _, order = lax.sort((rows, ~order_keys(lax.stop_gradient(values)), entry), num_keys=2)
    offsets = structure.count_offsets(rows, s.shape[0])
    places = offsets[:-1, None] + jnp.arange(k, dtype=jnp.int32)[None]
    chosen = (indexing.read(order, (jnp.where(places < offsets[1:, None], places, -1),), -1),)
    best = indexing.read(values, chosen, dtypes.extremes(s.dtype)[0])
    return indexing.spoil(compressed.loses_entries(s), best), indexing.read(cols, chosen, -1)


def _merge_repeats(values: Array, rows: Array, cols: Array) -> tuple[Array, Array, Array]:
    """Sort, and add repeats into their first entry. The other repeats move to row INT32_MAX."""
    rows, cols, order = structure.sort(rows, cols)
    is_first, values = structure.is_first(rows, cols), values[order]
    first = lax.cummax(jnp.where(is_first, jnp.arange(rows.size, dtype=jnp.int32), 0))
    wide = compressed.as_terms(values)
    sums = summation.scatter_add(wide, jnp.where(is_first, INT32_MAX, first), wide)
    return sums.astype(values.dtype), jnp.where(is_first, rows, INT32_MAX), cols
