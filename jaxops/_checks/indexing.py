"""Index out of range, and give NaN for it, in ways that JAX's debugging modes accept.

`checkify` reports an index that is out of range even in the modes "fill" and "drop", and so would
report padding. `jax_debug_nans` stops at a constant NaN even if it is never selected.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._checks import dtypes

Index = tuple[Array, ...]  # Integers of one shape, for each of an array's leading axes.


def read(x: Array, index: Index, fill: Any = 0) -> Array:
    """`x[index]`, with `fill` for a negative index or one past the end."""
    if 0 in x.shape[: len(index)]:
        return jnp.full_like(x, fill, shape=(*index[0].shape, *x.shape[len(index) :]))
    inside, index = _clamped(x, index)
    found = x.at[index].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(inside, found, np.array(fill, x.dtype))


def add(x: Array, index: Index, values: Array) -> Array:
    """`x[index] += values`, but for those at a negative index or past the end."""
    if 0 in x.shape[: len(index)]:
        return x
    inside, index = _clamped(x, index)
    nothing = np.array(-0.0).astype(values.dtype)  # Adding 0.0 would turn -0.0 into 0.0.
    values = jnp.where(inside, values, nothing)
    return x.at[index].add(values, mode="drop", wrap_negative_indices=False)


def _clamped(x: Array, index: Index) -> tuple[Array, Index]:
    """Whether each index lies in `x`, ready to broadcast, and the nearest index that does."""
    nearest = tuple(jnp.clip(i, 0, size - 1) for i, size in zip(index, x.shape, strict=False))
    inside = functools.reduce(jnp.logical_and, map(jnp.equal, index, nearest))
    return inside.reshape(*inside.shape, *[1] * (x.ndim - len(index))), nearest


def replace_bad(bad: Array, x: Array) -> Array:
    """`x`, with NaN where `bad`. An integer gets its type's extreme, as in `jnp.take`."""
    with jax.disable_jit(False):  # Or the constant would be a result, for `jax_debug_nans` to find.
        return _replace_bad(bad, x)


@jax.jit
def _replace_bad(bad: Array, x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(bad, jnp.nan, x)
    lowest, highest = dtypes.extremes(x.dtype)
    return jnp.where(bad, lowest if lowest < 0 else highest, x)


def spoil(bad: Array, x: Array) -> Array:
    """Like `replace_bad`, but the derivatives are NaN there too."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(bad, x * replace_bad(bad, jnp.ones_like(bad, x.dtype)), x)
    return replace_bad(bad, x)
