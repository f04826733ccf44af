"""Fill, add, join and transpose arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import record_no_kernel


def fill_any_like(x: ArrayLike, value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An array with the shape and sharding of `x`, and `value` in every element.

    Args:
        x: Any array. Its values are not used.
        value: A scalar, which may be traced. It is cast towards zero for integers, and to
            `value != 0` for booleans. A host value that an integer type cannot hold is an error.
        dtype: The type of the result, or None for that of `x`.

    >>> jaxops.fill_any_like(jnp.zeros(2, jnp.int32), 2**24 + 1).tolist()
    [16777217, 16777217]
    >>> jaxops.fill_any_like(jnp.zeros(2), -2.7, jnp.int8).tolist()
    [-2, -2]
    """
    x = check.array("x", x)
    dtype = x.dtype if dtype is None else check.real_dtype("dtype", dtype)
    return _fill("fill_any_like", x, check.scalar("value", value, dtype), dtype)


def fill_zeros_like(x: ArrayLike) -> Array:
    """Zeros with the shape, type and sharding of `x`.

    >>> jaxops.fill_zeros_like(jnp.array([jnp.nan, 2.0])).tolist()
    [0.0, 0.0]
    """
    x = check.array("x", x)
    return _fill("fill_zeros_like", x, np.zeros((), x.dtype), x.dtype)


def add_n(xs: Sequence[ArrayLike]) -> Array:
    """The elementwise sum of arrays of one shape, accumulated in at least float32.

    Args:
        xs: A list or tuple of one array or more. Types promote as in `jnp`, and booleans are
            added as integers.

    >>> jaxops.add_n([jnp.array([1, 2]), jnp.array([10, 20]), jnp.array([100, 200])]).tolist()
    [111, 222]
    """
    arrays = _promotable(xs)
    for i, x in enumerate(arrays):
        check.shaped(f"xs[{i}]", x, arrays[0].shape, "that of xs[0]")
    return _add_n(arrays)


def concat(xs: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Arrays joined along an axis that they already have.

    Args:
        xs: A list or tuple of one array or more, whose shapes differ only along `axis`. Types
            promote as in `jnp`.
        axis: A static integer. A negative one counts from the end.

    >>> jaxops.concat([jnp.array([[1], [2]]), jnp.array([[3, 4], [5, 6]])], axis=-1).tolist()
    [[1, 3, 4], [2, 5, 6]]
    """
    arrays = _promotable(xs)
    axis, first = check.axis("axis", axis, arrays[0]), arrays[0].shape
    for i, shape in enumerate(x.shape for x in arrays):
        if len(shape) != len(first) or _without(shape, axis) != _without(first, axis):
            raise ValueError(
                f"xs[{i}] must have the shape of xs[0], {first}, except along axis {axis}, "
                f"got {shape}"
            )
    return _concat(arrays, axis)


def batch_transpose(x: ArrayLike) -> Array:
    """Transpose each matrix: `[*batch, M, N]` to `[*batch, N, M]`.

    >>> jaxops.batch_transpose(jnp.array([[[1, 2, 3], [4, 5, 6]]])).tolist()
    [[[1, 4], [2, 5], [3, 6]]]
    """
    return _batch_transpose(check.ranked("x", x, ("*batch", "M", "N")))


def _promotable(xs: Any) -> list[Array]:
    """The arrays in `xs`. Each host integer must also fit the type that they promote to."""
    arrays = check.arrays("xs", xs)
    dtype = jnp.result_type(*arrays)
    for i, x in enumerate(xs):
        if arrays[i].dtype != dtype:
            check.integers_fit(f"xs[{i}]", x, dtype)
    return arrays


def _without(shape: check.Shape, axis: int) -> check.Shape:
    return shape[:axis] + shape[axis + 1 :]


def _fill(op: str, x: Array, value: Any, dtype: np.dtype) -> Array:
    """No `jit` here: it would drop the unused `x`, and with it the devices that `x` is on."""
    value = record_no_kernel(op, value)
    if isinstance(value, Array) and (wide := dtypes.accumulator(dtype)) != dtype:
        return jnp.full_like(x, value, wide).astype(dtype)  # The gradient of `value` is a sum.
    return jnp.full_like(x, value, dtype)


@jax.jit
def _batch_transpose(x: Array) -> Array:
    return record_no_kernel("batch_transpose", x).mT


@jax.jit
def _add_n(xs: list[Array]) -> Array:
    dtype = jnp.result_type(*xs)
    dtype = jnp.result_type(int) if dtype == np.bool_ else dtype
    terms = (x.astype(dtypes.accumulator(dtype)) for x in xs)
    return record_no_kernel("add_n", functools.reduce(jnp.add, terms).astype(dtype))


@functools.partial(jax.jit, static_argnums=1)
def _concat(xs: list[Array], axis: int) -> Array:
    return record_no_kernel("concat", jnp.concatenate(xs, axis))
