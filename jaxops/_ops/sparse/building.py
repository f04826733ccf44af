"""Check and build the three arrays of a sparse matrix: data, indices and offsets.

Host data is built in NumPy, since JAX would compile for each new number of entries. Spare entries
get the index -1, so that `indices` can serve as a table's ids.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer, max_dim

from jaxops._checks import check, ids, indexing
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


def checked_arrays(check_all: Callable[..., tuple], *values: Any) -> tuple[Any, ...]:
    """`check_all(*values)`. If all are host data, they stay there, as NumPy copies."""
    if not check.is_on_host(values):
        return check_all(*values)
    pairs = zip(values, jax.eval_shape(lambda: check_all(*values)), strict=True)
    return tuple(None if x is None else np.array(x, like.dtype) for x, like in pairs)


def uploaded(leaves: tuple[Any, ...]) -> Leaves:
    return jax.device_put(leaves) if check.is_on_host(leaves) else leaves


def checked_dense(dense: Any) -> tuple[Array]:
    return (check.ranked("dense", dense, ("rows", "columns")),)


def checked_leaves(data: Any, indices: Any, indptr: Any, sizes: tuple[int, int]) -> Leaves:
    """A caller's own arrays. Spare entries may hold any index."""
    host_indptr = ids.known(indptr)
    host_indices = check.host_integers(indices) if host_indptr is None else ids.known(indices)
    indices = check.ranked("indices", ids.checked("indices", indices, None), ("capacity",))
    check.within_int32("the number of entries", indices.size)
    indptr = ids.offsets("indptr", indptr, indices.size)
    meaning = "one more than the rows of a CSR or the columns of a CSC"
    indptr = check.shaped("indptr", indptr, (sizes[0] + 1,), meaning)
    if host_indptr is not None and host_indptr[0] != 0:
        raise ValueError(f"indptr must start at 0, got {host_indptr[0]}")
    if host_indices is not None:
        in_use = None if host_indptr is None else host_indptr[-1]
        ids.check_below("indices", host_indices[:in_use], sizes[1])
    return _checked_data(data, indices, "like indices"), indices, indptr


def checked_triplets(data: Any, rows: Any, cols: Any, shape: tuple[int, int]) -> Leaves:
    """A caller's values, rows and columns."""
    rows = check.ranked("rows", ids.in_range("rows", rows, shape[0]), ("entries",))
    cols = check.shaped("cols", ids.in_range("cols", cols, shape[1]), rows.shape, "like rows")
    return _checked_data(data, rows, "like rows"), rows, cols


def _checked_data(data: Any, like: Array, meaning: str) -> Array | None:
    return None if data is None else check.shaped("data", data, like.shape, meaning)


def from_triplets(
    data: Any, outer: Any, inner: Any, *, sizes: tuple[int, int], spare: int
) -> Leaves:
    """The entries in order. Padding goes last, as spare entries, followed by `spare` more."""
    if not check.is_on_host(outer):
        return _sort_triplets(data, outer, inner, sizes=sizes, spare=spare)
    (real,) = np.nonzero((outer >= 0) & (inner >= 0))
    order = real[np.argsort(outer[real].astype(np.int64) << 32 | inner[real], kind="stable")]
    padding = 0, spare + outer.size - order.size
    indptr = np.cumsum(np.bincount(outer[real] + 1, minlength=sizes[0] + 1), dtype=np.int32)
    data = None if data is None else np.pad(data[order], padding)
    return uploaded((data, np.pad(inner[order], padding, constant_values=-1), indptr))


@functools.partial(jax.jit, static_argnames=("sizes", "spare"))
@auto_sharded
def _sort_triplets(
    data: Array | None, outer: Array, inner: Array, *, sizes: tuple[int, int], spare: int
) -> Leaves:
    outer, inner = (
        ids.reported("rows and cols", *pair) for pair in zip((outer, inner), sizes, strict=True)
    )
    given = (outer >= 0) & (inner >= 0)
    highest = ids.highest(jnp.where(given, outer, -1), jnp.where(given, inner, -1))
    lost = (highest[0] >= sizes[0]) | (highest[1] >= sizes[1])
    real = given & (outer < sizes[0]) & (inner < sizes[1])
    outer, inner, order = structure.sort(
        jnp.where(real, outer, INT32_MAX), jnp.where(real, inner, -1)
    )
    if data is not None:
        data = jnp.pad(jnp.where(real, data, data.dtype.type(0))[order], (0, spare))
    indices = jnp.pad(inner, (0, spare), constant_values=-1)
    return marked(lost, (data, indices, structure.count_offsets(outer, sizes[0])))


def marked(lost: Array, leaves: Leaves) -> Leaves:
    """If an entry was lost, show it in each array. The offsets are what every use reads."""
    data, indices, indptr = leaves
    if data is not None and jnp.issubdtype(data.dtype, jnp.floating):
        data = indexing.spoil(lost, data)
    return data, jnp.where(lost, INT32_MAX, indices), structure.broken_if(lost, indptr)


def from_dense(dense: Any, capacity: Any) -> Leaves:
    """The nonzero elements of `dense` [outer, inner]."""
    if check.is_on_host(dense):
        outer, inner = (axis.astype(np.int32) for axis in np.nonzero(dense))
        spare = count_spare(capacity, outer.size)
        return from_triplets(dense[outer, inner], outer, inner, sizes=dense.shape, spare=spare)
    # Under `jax.grad` alone, the values are traced but this comparison is not.
    stored = dense.astype(bool)
    if not isinstance(stored, Tracer):
        where = np.nonzero(jax.device_get(stored))
        spare = 0, count_spare(capacity, where[0].size)
        where = [np.pad(axis.astype(np.int32), spare, constant_values=-1) for axis in where]
        return _take(dense, *jax.device_put(where))
    if capacity is None:
        raise ValueError("capacity must be given when dense is traced, as it is under jit or vmap")
    check.within_int32("the size of a traced dense matrix", dense.size)
    return _from_traced(dense, capacity=count_spare(capacity, 0))


@jax.jit
@auto_sharded
def _take(dense: Array, outer: Array, inner: Array) -> Leaves:
    data = indexing.read(dense, (outer, inner))
    return data, inner, structure.count_offsets(outer, dense.shape[0])


@functools.partial(jax.jit, static_argnames="capacity")
@auto_sharded
def _from_traced(dense: Array, *, capacity: int) -> Leaves:
    stored = dense.astype(bool).ravel()
    count = stored.sum(dtype=jnp.int32)
    message = f"dense has more nonzero elements than the capacity of {capacity}"
    count = debug_checked(count, count <= capacity, message)
    # This is `jnp.nonzero`, whose own indexing `checkify` would report.
    positions = structure.count_offsets(jnp.cumsum(stored, dtype=jnp.int32), capacity)[1:]
    where = jnp.divmod(positions, max_dim(dense.shape[1], 1))
    outer, inner = (jnp.where(positions < dense.size, axis, -1) for axis in where)
    return marked(count > capacity, _take(dense, outer, inner))
