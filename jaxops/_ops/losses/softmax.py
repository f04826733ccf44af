"""Softmax along an axis."""

import functools
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, indexing
from jaxops._dispatch.choice import CpuImplementation, record_no_kernel
from jaxops._ops.reduce import rowwise
from jaxops._ops.sparse.compressed import Compressed, Matrix
from jaxops._ops.sparse.softmax import sparse_softmax


@overload
def softmax(
    x: Matrix, axis: int = -1, *, implementation: CpuImplementation | None = None
) -> Matrix: ...
@overload
def softmax(
    x: ArrayLike,
    axis: int = -1,
    *,
    where: ArrayLike | None = None,
    implementation: CpuImplementation | None = None,
) -> Array: ...
def softmax(
    x: ArrayLike | Compressed,
    axis: int = -1,
    *,
    where: ArrayLike | None = None,
    implementation: CpuImplementation | None = None,
) -> Array | Compressed:
    """`exp(x) / sum(exp(x))` along `axis`, computed in at least float32.

    A `CSR` or a `CSC` gives a matrix of the same structure. Only its stored entries take part, a
    repeated one as often as it is stored. Padding and spare entries are masked, as by `where`.

    Args:
        x: Scores of any shape, or a sparse matrix.
        axis: The axis along which the result adds up to 1.
        where: Booleans that broadcast to a dense `x`, or None. Where it is False the result is 0,
            and `x` reaches no output and no gradient. A fully masked row gives zeros.
        implementation: "xla", "simd" for a sparse matrix, or None for the best.

    >>> jaxops.softmax(jnp.array([1.0, jnp.nan, 1.0]), where=[True, False, True]).tolist()
    [0.5, 0.0, 0.5]
    >>> s = jaxops.CSR.fromdense(jnp.array([[2.0, 0.0, 2.0], [0.0, 0.0, 0.0]]))
    >>> jaxops.softmax(s).todense().tolist()
    [[0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
    """
    check.implementation(implementation, CpuImplementation)
    if isinstance(x, Compressed):
        if where is not None:
            raise ValueError(
                "where must be None for a sparse x; to mask an entry, set its index to -1"
            )
        return sparse_softmax(x, axis, implementation)
    if implementation == "simd":
        raise ValueError(
            "implementation='simd' cannot run this softmax: only a sparse x has a kernel. "
            "Use implementation=None to get the best one that can."
        )
    x = check.array("x", x)
    axis = check.axis("axis", axis, x)
    if where is not None:
        where = check.broadcasting("where", where, x.shape, "x")
        where = check.flags("where", where, where.shape, "its own")
    return _softmax(x, where, axis=axis)


@functools.partial(jax.jit, static_argnames="axis")
def _softmax(x: Array, where: Array | None, *, axis: int) -> Array:
    x = record_no_kernel("softmax", x).astype(jnp.result_type(x, float))
    return _along_axis(x, None if where is None else lax.broadcast_to_rank(where, x.ndim), axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _along_axis(x: Array, where: Array | None, axis: int) -> Array:
    x, wide = _masked(x, where, -np.inf), dtypes.accumulator(x.dtype)
    shift = rowwise.largest(jnp.positive, x, axis=axis).astype(wide)
    if where is None:
        weights = jnp.exp(x.astype(wide) - shift)
        return (weights / rowwise.total(jnp.positive, weights, axis=axis)).astype(x.dtype)
    # The two bounds keep NaN out of a row that is all masked, for `jax_debug_nans`.
    weights = jnp.exp(x.astype(wide) - jnp.maximum(shift, jnp.finfo(wide).min))
    y = weights / (rowwise.total(jnp.positive, weights, axis=axis) + jnp.finfo(wide).tiny)
    return indexing.replace_bad(where & (shift == -np.inf), _masked(y, where, 0)).astype(x.dtype)


@_along_axis.defjvp
def _along_axis_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, where = primals
    y = _along_axis(x, where, axis)
    wide = y.astype(dtypes.accumulator(y.dtype))
    weighted = wide * _masked(tangents[0], where, 0).astype(wide.dtype)
    dy = weighted - wide * jnp.sum(weighted, axis, keepdims=True)
    return y, _masked(dy, where, 0).astype(y.dtype)


def _masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)
