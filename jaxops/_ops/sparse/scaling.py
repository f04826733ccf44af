"""Multiply, divide and cast the values of a sparse matrix. Padding and spare entries become 0."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check, dtypes, indexing
from jaxops._dispatch.sharding import auto_sharded
from jaxops._ops.sparse import compressed, summation
from jaxops._ops.sparse.compressed import Compressed, Matrix


def scaled(matrix: Matrix, other: ArrayLike, *, divide: bool) -> Matrix:
    """`matrix * other` or `matrix / other`, where the matrix has entries."""
    name = "the divisor" if divide else "the factor"
    if isinstance(other, Compressed):
        raise TypeError(f"{name} must be a scalar or a dense array, got {type(other).__name__}")
    matrix = compressed.checked("this", matrix)
    other = check.broadcasting(name, other, matrix.shape, "the sparse matrix")
    if not divide:
        compressed.check_intact("this matrix", matrix, matrix.data, other)
    return compressed.with_data(matrix, _scale(matrix, other, divide=divide))


@functools.partial(jax.jit, static_argnames="divide")
@auto_sharded
def _scale(matrix: Compressed, other: Array, *, divide: bool) -> Array:
    dtype = jnp.result_type(other, 0 if matrix.data is None else matrix.data)
    dtype = jnp.result_type(dtype, 0.0) if divide else dtype
    # Wide, because the gradient of a broadcast operand is a long sum.
    wide, real = dtypes.accumulator(dtype), compressed.are_real(matrix)
    factors = _at_entries(matrix, jnp.atleast_2d(other).astype(wide))
    # Mask both operands, or a NaN in one would reach the gradient of the other.
    values = jnp.where(real, compressed.values_of(matrix).astype(wide), wide.type(0))
    factors = jnp.where(real, factors, wide.type(1))
    values = values / factors if divide else values * factors
    return indexing.spoil(compressed.loses_entries(matrix), values.astype(dtype))


def _at_entries(matrix: Compressed, dense: Array) -> Array:
    if 0 in (*matrix.shape, matrix.capacity):
        return jnp.ones((), dense.dtype)
    if dense.shape == (1, 1):
        return dense[0, 0]
    return summation.take_broadcast(dense, *compressed.rows_and_columns(matrix))


def cast(matrix: Matrix, dtype: DTypeLike) -> Matrix:
    """`matrix.astype(dtype)`."""
    matrix, dtype = compressed.checked("this", matrix), check.real_dtype("dtype", dtype)
    compressed.check_intact("this matrix", matrix, jax.ShapeDtypeStruct((), dtype))
    return compressed.with_data(matrix, _cast(matrix, dtype=dtype))


@functools.partial(jax.jit, static_argnames="dtype")
@auto_sharded
def _cast(matrix: Compressed, *, dtype: np.dtype) -> Array:
    values = compressed.values_of(matrix).astype(dtype)
    values = jnp.where(compressed.are_real(matrix), values, dtype.type(0))
    return indexing.spoil(compressed.loses_entries(matrix), values)
