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
from jaxops._ops.sparse.structure import Structure, coordinates, is_broken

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
        """How many entries are in use. Repeated ones and padding count."""
        return self.indptr[..., -1]

    @property
    def capacity(self) -> int:
        """How many entries there is room for. Under `jit`, another capacity compiles again."""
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
    message = f"indptr must ascend from 0 to at most {matrix.capacity}"
    indptr = debug_checked(matrix.indptr, ~is_broken(matrix.indptr, matrix.capacity), message)
    message = f"indices must be less than {inner_size(matrix)}"
    indices = debug_checked(matrix.indices, ~has_index_past_the_end(matrix), message)
    return Structure(indices, indptr)


def has_index_past_the_end(matrix: Compressed) -> Array:
    """Whether an entry that is not spare has too high an index."""
    in_use = jnp.arange(matrix.capacity, dtype=jnp.int32) < matrix.indptr[-1]
    highest = ids.highest(jnp.where(in_use, matrix.indices, -1), matrix.indices)
    return jnp.minimum(*highest) >= inner_size(matrix)


def are_real(matrix: Compressed) -> Array:
    """For each entry, whether it is neither padding nor spare."""
    indices, indptr = structure_of(matrix)
    return (jnp.arange(matrix.capacity, dtype=jnp.int32) < indptr[-1]) & (indices >= 0)


def loses_entries(matrix: Compressed) -> Array:
    """Whether an entry did not fit when the matrix was built, or does not fit it now."""
    return is_broken(matrix.indptr, matrix.capacity) | has_index_past_the_end(matrix)


def check_intact(name: str, matrix: Compressed, *operands: Any) -> None:
    """Raise if a concrete matrix lost entries, unless an operand is a float: NaN then shows it."""
    if any(x is not None and jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
        return
    indices, indptr = ids.known(matrix.indices), ids.known(matrix.indptr)
    if indices is None or indptr is None:
        return
    if is_broken(indptr, indices.size):
        raise ValueError(
            f"{name} lost entries when it was built under jit: its capacity was too small, or an "
            "index or an offset was out of range"
        )
    ids.check_below(f"the indices of {name}", indices[: indptr[-1]], inner_size(matrix))


def rows_and_columns(matrix: Compressed) -> tuple[Array, Array]:
    """Each entry's position. It is (INT32_MAX, INT32_MAX) unless that lies in the matrix."""
    outer, inner = coordinates(structure_of(matrix))
    inside = inner < inner_size(matrix)
    return matrix._outer_first([jnp.where(inside, x, INT32_MAX) for x in (outer, inner)])


def inner_size(matrix: Compressed) -> int:
    """The length of the axis that `indices` point along."""
    return matrix._outer_first(matrix.shape)[1]
