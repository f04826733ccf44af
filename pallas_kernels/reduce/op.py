"""Which problems the reduction kernels accept, and the launches of one reduction."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.options import KernelConfig, reason_against_dtype
from pallas_kernels.reduce import kernels, tiling
from pallas_kernels.reduce.kernels import Monoid

_MAX_SIZE = 2**30  # Indices are int32 and may run past the end. Flat offsets have 64 bits.
_MONOIDS = {
    "sum": Monoid(lax.add, 0.0),
    "max": Monoid(lax.max, -math.inf),
    "min": Monoid(lax.min, math.inf),
}


def plan(
    *, dtype: DTypeLike, outer: int, length: int, inner: int, interpret: bool = False
) -> KernelConfig | str:
    """A configuration for the middle axis of `[outer, length, inner]`, or why there is none."""
    del outer, inner  # Any will do.
    if reason := reason_against_dtype(dtype):
        return reason
    if length > _MAX_SIZE:
        return "the GPU kernel takes at most 2**30 elements along adjacent reduced axes"
    return KernelConfig(interpret)


def reduce(
    x: Array,
    *,
    axes: range,
    kind: Literal["sum", "max", "min"],
    dtype: DTypeLike,
    config: KernelConfig,
) -> Array:
    """Reduce adjacent axes of a non-empty array in float32, and round the result to `dtype`."""
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    x = x.reshape(math.prod(before), -1, math.prod(after))

    def middle_axis(x: Array) -> Array:
        outer, length, inner = x.shape
        if length == 1:
            return x.astype(dtype)
        if outer * inner > _MAX_SIZE:
            axis = 0 if outer > 1 else 2
            return jnp.concatenate(list(map(middle_axis, jnp.array_split(x, 2, axis))), axis)
        return middle_axis(_launch_once(x, _MONOIDS[kind], dtype, config.interpret))

    return middle_axis(x).reshape(*before, *after)


def _launch_once(x: Array, monoid: Monoid, dtype: DTypeLike, interpret: bool) -> Array:
    """Shorten the middle axis with one launch. The result is float32 until that axis is 1."""
    (outer, length, inner), itemsize = x.shape, x.dtype.itemsize
    if inner == 1:
        kernel, x = kernels.rows, x.reshape(outer, length)
        tiles = tiling.for_rows(outer, length, itemsize)
    else:
        kernel, tiles = kernels.columns, tiling.for_columns(outer, length, inner, itemsize)
    last = tiles.splits == tiles.merged == 1
    partial = kernel(x, monoid, dtype if last else jnp.float32, tiles, interpret)
    return partial.reshape(outer, -1, inner)
