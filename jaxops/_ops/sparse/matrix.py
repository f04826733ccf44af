"""`CSR` and `CSC`: their conversions, their operators and their registration as pytrees."""

import dataclasses
import functools
import json
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check, dtypes, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch.sharding import auto_sharded
from jaxops._display import brief
from jaxops._ops.sparse import building, scaling, summation
from jaxops._ops.sparse.compressed import (
    LEAVES,
    Compressed,
    as_terms,
    check_intact,
    checked,
    loses_entries,
    rows_and_columns,
    values_of,
)
from jaxops._ops.sparse.products import sparse_matmul
from jaxops._ops.sparse.structure import is_broken


class _Matrix(Compressed):
    """The methods that `CSR` and `CSC` share."""

    __array_ufunc__ = None  # So that NumPy leaves `array @ matrix` and `array * matrix` to us.

    def __init__(
        self, data: ArrayLike | None, indices: ArrayLike, indptr: ArrayLike, shape: tuple[int, int]
    ) -> None:
        shape = building.checked_shape(shape)
        check_all = functools.partial(building.checked_leaves, sizes=self._outer_first(shape))
        leaves = building.uploaded(building.checked_arrays(check_all, data, indices, indptr))
        vars(self).update(zip(LEAVES, leaves, strict=True), shape=shape)

    @classmethod
    def fromdense(cls, dense: ArrayLike, *, capacity: int | None = None) -> Self:
        """Build a sparse matrix of the nonzero elements of a dense one, NaN included.

        Args:
            dense: `[rows, columns]`.
            capacity: How many entries to make room for, or None for just enough. It is required
                under `jit`. If it then proves too small, every floating result of an operation on
                the matrix is NaN.
        """
        (x,) = building.checked_arrays(building.checked_dense, dense)
        shape = building.checked_shape(x.shape)
        return cls._of(shape, building.from_dense(x.T if cls._outer_axis else x, capacity))

    @classmethod
    def from_coo(
        cls,
        data: ArrayLike | None,
        rows: ArrayLike,
        cols: ArrayLike,
        shape: tuple[int, int],
        *,
        capacity: int | None = None,
    ) -> Self:
        """Build a sparse matrix from triplets in any order. Repeated positions are kept.

        Args:
            data: Values `[entries]`, or None for a pattern of ones.
            rows: Integers `[entries]`. A triplet with a negative row or column is padding.
            cols: Integers `[entries]`.
            shape: (rows, columns).
            capacity: How many entries to make room for, or None for the number given.
        """
        shape = building.checked_shape(shape)
        check_all = functools.partial(building.checked_triplets, shape=shape)
        data, *where = building.checked_arrays(check_all, data, rows, cols)
        (outer, inner), sizes = cls._outer_first(where), cls._outer_first(shape)
        spare = building.count_spare(capacity, outer.size)
        return cls._of(shape, building.from_triplets(data, outer, inner, sizes=sizes, spare=spare))

    @classmethod
    def from_scipy(cls, matrix: Any, *, capacity: int | None = None) -> Self:
        """Build a sparse matrix from one of SciPy's.

        Args:
            matrix: A SciPy sparse array or matrix in any format.
            capacity: How many entries to make room for, or None for just enough.
        """
        import scipy.sparse

        if not scipy.sparse.issparse(matrix):
            raise TypeError(f"matrix must be a SciPy sparse array, got {type(matrix).__name__}")
        shape = building.checked_shape(matrix.shape)
        matrix = matrix.asformat(cls.__name__.lower())
        data, indices = (x[: matrix.nnz] for x in (matrix.data, matrix.indices))
        spare = 0, building.count_spare(capacity, matrix.nnz)
        indices = np.pad(indices, spare, constant_values=-1)
        return cls(np.pad(data, spare), indices, matrix.indptr, shape)

    def todense(self) -> Array:
        """The dense matrix, in which repeated entries have been added up."""
        return _to_dense(self._checked(self))

    def to_coo(self) -> tuple[Array | None, Array, Array]:
        """`(data, rows, cols)`, each as long as the capacity. Spare entries are at (-1, -1)."""
        return _to_coo(self._checked(self.data))

    def to_scipy(self) -> Any:
        """A SciPy `csr_array` or `csc_array` with its own copy. Narrow floats become float32."""
        import scipy.sparse

        data, rows, cols = jax.device_get(_to_coo(self._checked()))
        real = rows >= 0
        data = np.ones(real.size, self.dtype) if data is None else data
        triplets = data[real].astype(dtypes.accumulator(self.dtype)), (rows[real], cols[real])
        return scipy.sparse.coo_array(triplets, self.shape).asformat(type(self).__name__.lower())

    def tocsr(self) -> "CSR":
        """The same matrix, stored by rows."""
        return self if isinstance(self, CSR) else _converted(checked("this", self), CSR)

    def tocsc(self) -> "CSC":
        """The same matrix, stored by columns."""
        return self if isinstance(self, CSC) else _converted(checked("this", self), CSC)

    def sum(self, axis: int | None = None) -> Array:
        """The dense sums along one axis, or the total, accumulated in at least float32."""
        check.one_of("axis", axis, (None, 0, 1, -1, -2))
        return _sum(self._checked(self), axis=None if axis is None else axis % 2)

    def astype(self, dtype: DTypeLike) -> Self:
        """The same entries in another type. Each repeated one is cast alone."""
        return scaling.cast(self, dtype)

    def __mul__(self, other: ArrayLike) -> Self:
        return scaling.scaled(self, other, divide=False)

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> Self:
        return scaling.scaled(self, other, divide=True)

    def __matmul__(self, other: ArrayLike) -> Array:
        return sparse_matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return sparse_matmul(other, self)

    def __repr__(self) -> str:
        if not self._is_one_matrix():
            leaves = ", ".join(f"{name}={brief(getattr(self, name))}" for name in LEAVES)
            return f"{type(self).__name__}({leaves}, shape={self.shape})"
        values = "pattern" if self.data is None else self.dtype
        sizes = f"{self.shape[0]} x {self.shape[1]}, {values}"
        known = not (isinstance(self.indptr, Tracer) or self.indptr.is_deleted())
        entries = "nnz=?"
        if known:
            indptr = jax.device_get(self.indptr)
            entries = "lost entries" if is_broken(indptr, self.capacity) else f"nnz={indptr[-1]}"
        return f"{type(self).__name__}({sizes}, {entries}, capacity={self.capacity})"

    def _checked(self, *operands: Any) -> Self:
        check_intact("this matrix", checked("this", self), *operands)
        return self

    def _is_one_matrix(self) -> bool:
        """False for a stack, and for whatever else `jax.tree.map` has made of the leaves."""
        leaves = self.indices if self.data is None else self.data, self.indices, self.indptr
        vectors = all(isinstance(x, Array) and x.ndim == 1 for x in leaves)
        return vectors and self.indptr.dtype == jnp.int32


class CSR(_Matrix):
    """A sparse matrix stored by rows, as a pytree whose `shape` is static.

    Row `i` holds `data[e]` in column `indices[e]`, for `indptr[i] <= e < indptr[i + 1]`. Columns
    may be unsorted, and repeated ones add up. Entries from `indptr[-1]` on are spare, and ignored.

    As for SciPy's sparse arrays, `s * x`, `x * s` and `s / x` are elementwise. `x` is a scalar, or
    broadcasts to the matrix: `[rows, 1]` scales the rows, and `[columns]` the columns. What is not
    stored stays zero, even if `x` is infinite there, or a divisor is 0.

    Args:
        data: Values `[capacity]`, or None for a pattern of ones.
        indices: Columns `[capacity]`. A negative one is padding.
        indptr: Offsets `[rows + 1]`, ascending from 0.
        shape: (rows, columns).

    >>> s = jaxops.CSR.fromdense(jnp.array([[0.0, 2.0], [3.0, 0.0], [0.0, 0.0]]), capacity=4)
    >>> s
    CSR(3 x 2, float32, nnz=2, capacity=4)
    >>> (s @ jnp.array([1.0, 10.0])).tolist()
    [20.0, 3.0, 0.0]
    >>> (s / s.sum(axis=1)[:, None]).todense().tolist()
    [[0.0, 1.0], [1.0, 0.0], [0.0, 0.0]]
    """

    _outer_axis = 0

    @property
    def T(self) -> "CSC":
        """The transpose, over the same arrays."""
        return CSC._of((self.shape[1], self.shape[0]), (self.data, self.indices, self.indptr))


class CSC(_Matrix):
    """A sparse matrix stored by columns. It is like `CSR`, with rows and columns swapped.

    >>> s = jaxops.CSC(None, indices=[1, 0, 1], indptr=[0, 1, 3], shape=(2, 2))
    >>> s.todense().tolist()
    [[0.0, 1.0], [1.0, 1.0]]
    """

    _outer_axis = 1

    @property
    def T(self) -> CSR:
        """The transpose, over the same arrays."""
        return CSR._of((self.shape[1], self.shape[0]), (self.data, self.indices, self.indptr))


@dataclasses.dataclass(frozen=True)
class _StaticShape:
    """The static part of the pytree. `indptr` has the outer size, so it may be symbolic."""

    inner: int
    outer: int | None = dataclasses.field(compare=False)  # Used if the leaves are not arrays.


def _flatten(matrix: Compressed) -> tuple[list[tuple[Any, Any]], _StaticShape]:
    outer, inner = matrix._outer_first(matrix.shape)
    leaves = [(jax.tree_util.GetAttrKey(name), getattr(matrix, name)) for name in LEAVES]
    return leaves, _StaticShape(inner, outer)


def _unflatten(cls: type[Compressed], sizes: _StaticShape, leaves: Any) -> Any:
    indptr = leaves[2]
    are_offsets = getattr(indptr, "ndim", 0) > 0 and getattr(indptr, "dtype", None) == np.int32
    outer = indptr.shape[-1] - 1 if are_offsets else sizes.outer
    return cls._of(cls._outer_first((outer, sizes.inner)), leaves)


def _serialize(sizes: _StaticShape) -> bytes:
    if jax.export.is_symbolic_dim(sizes.inner):
        raise ValueError(
            "an exported function's CSR must have a fixed number of columns, and its CSC of rows, "
            f"got {sizes.inner}; pass data, indices and indptr in its place"
        )
    return json.dumps([sizes.inner, sizes.outer if isinstance(sizes.outer, int) else None]).encode()


for _format in CSR, CSC:
    jax.tree_util.register_pytree_with_keys(
        _format, _flatten, functools.partial(_unflatten, _format)
    )
    jax.export.register_pytree_node_serialization(
        _format,
        serialized_name=f"jaxops.{_format.__name__}",
        serialize_auxdata=_serialize,
        deserialize_auxdata=lambda text: _StaticShape(*json.loads(text)),
    )


@jax.jit
@auto_sharded
def _to_dense(matrix: Compressed) -> Array:
    values, lost = as_terms(values_of(matrix)), loses_entries(matrix)
    # Put NaN in the inputs: to put it in the result would copy that.
    dense = jnp.full(matrix.shape, indexing.replace_bad(lost, jnp.zeros((), values.dtype)))
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    values = indexing.spoil(lost, values) if is_float else jnp.where(lost, 0, values)
    if dense.size != 0:
        dense = summation.scatter_add_2d(dense, *rows_and_columns(matrix), values)
    return dense.astype(matrix.dtype)


@jax.jit
@auto_sharded
def _to_coo(matrix: Compressed) -> tuple[Array | None, Array, Array]:
    rows, cols = rows_and_columns(matrix)
    real = rows != INT32_MAX
    data = None if matrix.data is None else jnp.where(real, matrix.data, matrix.dtype.type(0))
    lost = loses_entries(matrix)
    rows, cols = (jnp.where(lost, INT32_MAX, jnp.where(real, x, -1)) for x in (rows, cols))
    return None if data is None else indexing.spoil(lost, data), rows, cols


@functools.partial(jax.jit, static_argnums=1)
def _converted(matrix: Compressed, cls: Any) -> Any:
    other = cls.from_coo(*_to_coo(matrix), matrix.shape)
    lost = auto_sharded(loses_entries)(matrix)  # With a capacity of 0, no triplet could show it.
    return cls._of(matrix.shape, building.marked(lost, (other.data, other.indices, other.indptr)))


@functools.partial(jax.jit, static_argnames="axis")
@auto_sharded
def _sum(matrix: Compressed, *, axis: int | None) -> Array:
    where = rows_and_columns(matrix)
    values = as_terms(values_of(matrix))
    sums = jnp.sum(values, where=where[0] != INT32_MAX)
    if axis is not None:
        zeros = jnp.zeros(matrix.shape[1 - axis], sums.dtype)
        sums = summation.scatter_add(zeros, where[1 - axis], values.astype(sums.dtype))
    sums = indexing.spoil(loses_entries(matrix), sums)
    return sums.astype(matrix.dtype) if jnp.issubdtype(matrix.dtype, jnp.floating) else sums
