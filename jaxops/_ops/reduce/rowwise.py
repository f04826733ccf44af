"""Reduce a function of some arrays along one axis, without storing the function's values.

XLA's CPU reductions pay a fixed price for each row. Short rows are several times faster as an
elementwise function of their columns.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_SHORT = 16


def total(function: Callable[..., Array], *xs: Array, axis: int = -1) -> Array:
    """The sum of the elementwise `function(*xs)` along `axis`, which is kept."""
    if is_short(*xs, axis=axis):
        return functools.reduce(jnp.add, map(function, *_columns(xs, axis)))
    return jnp.sum(function(*xs), axis, keepdims=True)


def largest(function: Callable[..., Array], *xs: Array, axis: int = -1) -> Array:
    """The maximum, likewise. It has no derivative, and may drop a NaN."""
    xs = jax.lax.stop_gradient(xs)
    if is_short(*xs, axis=axis):
        return functools.reduce(jnp.maximum, map(function, *_columns(xs, axis)))
    return jnp.max(function(*xs), axis, keepdims=True, initial=None if xs[0].size != 0 else 0)


def is_short(*xs: Array, axis: int = -1) -> bool:
    """Whether these rows are short enough to be reduced column by column."""
    width = xs[0].shape[axis]
    if jax.export.is_symbolic_dim(width) or not 0 < width <= _SHORT:
        return False
    return not any(jax.typeof(x).sharding.spec[axis] for x in xs)


def _columns(xs: tuple[Array, ...], axis: int) -> list[list[Array]]:
    width = xs[0].shape[axis]
    return [[jax.lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(width)] for x in xs]
