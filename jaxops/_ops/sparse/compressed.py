"""The record behind `CSR` and `CSC`, and what the operations read from it."""

import dataclasses
from typing import Any, ClassVar, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import dtypes, ids
from jaxops._checks.check import INT32_MAX
from jaxops._checks.debug_check import debug_checked
from jaxops._ops.sparse.structure import Structure, coordinates

LEAVES = ("data", "indices", "indptr")


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Compressed:
    """A sparse matrix that is compressed along its outer axis: the rows or the columns."""

    data: Array | None
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    _outer_axis: ClassVar[int]

    @property
    def nnz(self) -> Array:
        """How many entries are not spare. Repeated ones and padding count."""
        return self.indptr[..., -1]

    @property
    def capacity(self) -> int:
        """How many entries there is room for. Matrices that share it share a compilation."""
        return self.indices.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, which is float32 for a pattern."""
        return np.dtype(np.float32) if self.data is None else self.data.dtype

    @classmethod
    def _of(cls, shape: tuple[int, int], leaves: Any) -> Self:
        """Build one with no checks: JAX may put any object in a pytree's leaves."""
        matrix = object.__new__(cls)
        vars(matrix).update(zip(LEAVES, leaves, strict=True), shape=shape)
        return matrix

    @classmethod
    def _outer_first(cls, pair: Any) -> Any:
        """Turn (rows, columns) into (outer, inner), or back."""
        return tuple(pair[::-1] if cls._outer_axis else pair)


Matrix = TypeVar("Matrix", bound=Compressed)


def checked(name: str, value: Matrix | ArrayLike) -> Matrix:
    """`value`, which must be one sparse matrix."""
    if not isinstance(value, Compressed):
        raise TypeError(
            f"{name} must be a jaxops.CSR or CSC, got {type(value).__name__}; "
            "CSR.fromdense and CSR.from_scipy make one"
        )
    if value.indices.ndim != 1:
        raise ValueError(f"{name} is a stack of sparse matrices; map over it with jax.vmap")
    return value


def is_by_rows(matrix: Compressed) -> bool:
    return matrix._outer_axis == 0


def with_data(matrix: Matrix, data: Array) -> Matrix:
    """The same structure with other values."""
    return type(matrix)._of(matrix.shape, (data, matrix.indices, matrix.indptr))


def values_of(matrix: Compressed) -> Array:
    """`data`, or the ones that a pattern stands for."""
    return jnp.ones_like(matrix.indices, matrix.dtype) if matrix.data is None else matrix.data


def as_terms(values: Array) -> Array:
    """`values` in the type to add them up in. Booleans are counted."""
    return values.astype(jnp.result_type(dtypes.accumulator(values.dtype), 0))


def structure_of(matrix: Compressed) -> Structure:
    """The structure, with any fault in it reported to `checkify`."""
    inner_size = matrix._outer_first(matrix.shape)[1]

    def fit(indices: Array, indptr: Array) -> Array:
        return (indices < inner_size) | (jnp.arange(indices.size, dtype=jnp.int32) >= indptr[-1])

    indptr = ids.reported_offsets("indptr", matrix.indptr, matrix.capacity)
    message = f"indices must be less than {inner_size}"
    return Structure(debug_checked(matrix.indices, fit, message, indptr), indptr)


def rows_and_columns(matrix: Compressed) -> tuple[Array, Array]:
    """Each entry's position. It is (INT32_MAX, INT32_MAX) unless that lies in the matrix."""
    outer, inner = coordinates(structure_of(matrix))
    inside = inner < matrix._outer_first(matrix.shape)[1]
    return matrix._outer_first([jnp.where(inside, x, INT32_MAX) for x in (outer, inner)])
