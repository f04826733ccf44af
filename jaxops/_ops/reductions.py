"""Sums, maxima and minima along any axes."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops import checks, dtypes, extrema

Axis = int | Sequence[int] | None
Kind = Literal["sum", "max", "min"]


def reduce_sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Literal["xla"] | None = None,
) -> Array:
    """The sum along `axis`, accumulated in at least float32. An empty sum is 0.

    Args:
        x: Booleans, integers or floats. Booleans and narrow integers widen as in `jnp.sum`.
        axis: One axis, several, or None for all. `()` reduces nothing.
        keepdims: Keep the reduced axes, with size 1.
        implementation: None or "xla", which are the same.

    >>> float(jaxops.reduce_sum(jnp.ones(1000, jnp.bfloat16)))
    1000.0
    """
    return _check_and_reduce("sum", x, axis, keepdims, implementation)


def reduce_max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Literal["xla"] | None = None,
) -> Array:
    """The maximum along `axis`, with the arguments of `reduce_sum`.

    NaN propagates, ties share the gradient, and an empty axis gives the type's lowest value.

    >>> jaxops.reduce_max(jnp.array([[1.0, 5.0], [4.0, 2.0]]), axis=1).tolist()
    [5.0, 4.0]
    >>> float(jaxops.reduce_max(jnp.zeros(0)))
    -inf
    """
    return _check_and_reduce("max", x, axis, keepdims, implementation)


def reduce_min(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Literal["xla"] | None = None,
) -> Array:
    """The minimum along `axis`, with the arguments of `reduce_sum`.

    NaN propagates, ties share the gradient, and an empty axis gives the type's highest value.

    >>> jaxops.reduce_min(jnp.array([[1, 5], [4, 2]]), axis=0, keepdims=True).tolist()
    [[1, 2]]
    """
    return _check_and_reduce("min", x, axis, keepdims, implementation)


def _check_and_reduce(
    kind: Kind, x: ArrayLike, axis: Axis, keepdims: bool, implementation: str | None
) -> Array:
    checks.one_of("implementation", implementation, (None, "xla"))
    x = checks.array("x", x)
    axes, keepdims = checked_axes(axis, x.shape, "x"), checks.boolean("keepdims", keepdims)
    return _record_and_reduce(x, kind, axes, keepdims)


def checked_axes(axis: Axis, shape: checks.Shape, owner: str) -> tuple[int, ...]:
    """The axes that `axis` names in the `shape` of `owner`, counted from the first."""
    rank = len(shape)
    if axis is None:
        return tuple(range(rank))
    given = [checks.integer("axis", a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    if not all(-rank <= a < rank for a in given):
        raise ValueError(f"axis must name axes of {owner}, which has shape {shape}, got {axis}")
    axes = tuple(sorted(a % rank for a in given))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once, got {axis}")
    return axes


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _record_and_reduce(x: Array, kind: Kind, axes: tuple[int, ...], keepdims: bool) -> Array:
    return reduce(record_no_kernel(f"reduce_{kind}", x), kind, axes, keepdims)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def reduce(x: Array, kind: Kind, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A reduction whose arguments are already checked, and which `explain` does not list."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if kind == "sum":
        result = jnp.sum(x.astype(dtypes.accumulator(x.dtype)), axes)
        result = result.astype(x.dtype) if is_float else result
    elif is_float and x.size != 0:
        result = extrema.extreme(x, kind, axes)
    else:
        lowest, highest = dtypes.extremes(x.dtype)
        result = x.max(axes, initial=lowest) if kind == "max" else x.min(axes, initial=highest)
    return jnp.expand_dims(result, axes) if keepdims else result
