"""Check and build the three arrays of a sparse matrix: data, indices and offsets."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxops._checks import check, ids
from jaxops._checks.check import INT32_MAX
from jaxops._checks.debug_check import debug_checked
from jaxops._dispatch.sharding import auto_sharded
from jaxops._ops.sparse import structure

Leaves = tuple[Array | None, Array, Array]


def checked_shape(shape: Any) -> tuple[int, int]:
    """Two static sizes."""
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a pair (rows, columns), got {shape!r}")
    if len(shape) != 2:
        raise ValueError(f"shape must be a pair (rows, columns), got {shape!r}")
    rows, cols = (check.size("shape", size) for size in shape)
    check.within_int32("the number of rows", rows)
    check.within_int32("the number of columns", cols)
    return rows, cols


def count_spare(capacity: Any, entries: int) -> int:
    """How many entries a matrix of this capacity has room for, beyond those given."""
    capacity = entries if capacity is None else check.integer("capacity", capacity)
    if capacity < entries:
        raise ValueError(f"capacity must be at least {entries}, the entries given, got {capacity}")
    check.within_int32("the number of entries", capacity)
    return capacity - entries


def checked_leaves(
    data: Any, indices: Any, indptr: Any, outer_size: int, inner_size: int
) -> Leaves:
    """A caller's own arrays. Spare entries may hold any index."""
    host_indices, host_indptr = check.host_integers(indices), check.host_integers(indptr)
    indices = check.ranked("indices", ids.checked("indices", indices, None), ("capacity",))
    check.within_int32("the number of entries", indices.size)
    indptr = ids.offsets("indptr", indptr, indices.size)
    meaning = "one more than the rows of a CSR or the columns of a CSC"
    indptr = check.shaped("indptr", indptr, (outer_size + 1,), meaning)
    if host_indptr is not None and host_indptr[0] != 0:
        raise ValueError(f"indptr must start at 0, got {host_indptr[0]}")
    if host_indices is not None:
        in_use = None if host_indptr is None else host_indptr[-1]
        ids.check_below("indices", host_indices[:in_use], inner_size)
    return _checked_data(data, indices, "like indices"), indices, indptr


def checked_triplets(data: Any, rows: Any, cols: Any, shape: tuple[int, int]) -> Leaves:
    """A caller's values, rows and columns."""
    rows = check.ranked("rows", ids.checked("rows", rows, shape[0]), ("entries",))
    cols = check.shaped("cols", ids.checked("cols", cols, shape[1]), rows.shape, "like rows")
    return _checked_data(data, rows, "like rows"), rows, cols


def _checked_data(data: Any, like: Array, meaning: str) -> Array | None:
    return None if data is None else check.shaped("data", data, like.shape, meaning)


@functools.partial(jax.jit, static_argnames=("sizes", "spare"))
@auto_sharded
def from_triplets(
    data: Array | None, outer: Array, inner: Array, *, sizes: tuple[int, int], spare: int
) -> Leaves:
    """The entries in order. Padding goes last, as spare entries, followed by `spare` more."""
    outer, inner = (
        ids.reported("rows and cols", *pair) for pair in zip((outer, inner), sizes, strict=True)
    )
    real = (outer >= 0) & (outer < sizes[0]) & (inner >= 0) & (inner < sizes[1])
    outer, inner, order = structure.sort(
        jnp.where(real, outer, INT32_MAX), jnp.where(real, inner, 0)
    )
    if data is not None:
        data = jnp.pad(jnp.where(real, data, data.dtype.type(0))[order], (0, spare))
    return data, jnp.pad(inner, (0, spare)), structure.count_offsets(outer, sizes[0])


def from_dense(dense: Array, capacity: Any) -> Leaves:
    """The nonzero elements of `dense` [outer, inner]."""
    # Under `jax.grad` alone, the values are traced but this comparison is not.
    stored = dense != 0
    if not isinstance(stored, Tracer):
        outer, inner = np.nonzero(np.asarray(stored))
        spare = 0, count_spare(capacity, outer.size)
        outer = np.pad(outer.astype(np.int32), spare, constant_values=INT32_MAX)
        return _take(dense, *jax.device_put((outer, np.pad(inner.astype(np.int32), spare))))
    if capacity is None:
        raise ValueError("capacity must be given when dense is traced, as it is under jit or vmap")
    check.within_int32("the size of a traced dense matrix", dense.size)
    return _from_traced(dense, capacity=count_spare(capacity, 0))


@jax.jit
@auto_sharded
def _take(dense: Array, outer: Array, inner: Array) -> Leaves:
    if dense.size == 0:
        data = jnp.zeros_like(outer, dense.dtype)
    else:
        data = dense.at[outer, inner].get(mode="fill", fill_value=0)
    return data, inner, structure.count_offsets(outer, dense.shape[0])


@functools.partial(jax.jit, static_argnames="capacity")
@auto_sharded
def _from_traced(dense: Array, *, capacity: int) -> Leaves:
    message = f"dense has more nonzero elements than the capacity of {capacity}"
    count = debug_checked(jnp.count_nonzero(dense), lambda n: n <= capacity, message)
    outer, inner = jnp.nonzero(dense, size=capacity, fill_value=(INT32_MAX, 0))
    data, *rest = _take(dense, outer.astype(jnp.int32), inner.astype(jnp.int32))
    if jnp.issubdtype(dense.dtype, jnp.floating):  # NaN shows that entries were dropped.
        data = jnp.where(count > capacity, jnp.nan, data)
    return data, *rest
