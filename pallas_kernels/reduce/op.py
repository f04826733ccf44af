"""What the kernels take, and the launches of a reduction."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.options import reason_against_type
from pallas_kernels.reduce import kernels, tiling
from pallas_kernels.reduce.kernels import Monoid

_MOST = 2**30  # Positions are int32, with room to overshoot. Their products have 64 bits.
_MONOIDS = {
    "sum": Monoid(lax.add, 0.0),
    "max": Monoid(lax.max, -math.inf),
    "min": Monoid(lax.min, math.inf),
}


class Config(NamedTuple):
    """How to run the kernels. Their tilings follow from the sizes."""

    interpret: bool = False


def plan(
    *, dtype: DTypeLike, outer: int, length: int, inner: int, interpret: bool = False
) -> Config | str:
    """A configuration for the middle axis of `[outer, length, inner]`, or why there is none."""
    del outer, inner  # Any will do.
    if reason := reason_against_type(dtype):
        return reason
    if length > _MOST:
        return "the GPU kernel takes at most 2**30 elements along adjacent reduced axes"
    return Config(interpret)


def reduce(
    x: Array, *, axes: range, kind: Literal["sum", "max", "min"], dtype: DTypeLike, config: Config
) -> Array:
    """Reduce adjacent axes of a non-empty array in float32, and round the result to `dtype`."""
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    x = x.reshape(math.prod(before), -1, math.prod(after))

    def middle_axis(x: Array) -> Array:
        outer, length, inner = x.shape
        if length == 1:
            return x.astype(dtype)
        if outer * inner > _MOST:
            axis = 0 if outer > 1 else 2
            return jnp.concatenate(list(map(middle_axis, jnp.array_split(x, 2, axis))), axis)
        return middle_axis(_to_parts(x, _MONOIDS[kind], dtype, config.interpret))

    return middle_axis(x).reshape(*before, *after)


def _to_parts(x: Array, monoid: Monoid, dtype: DTypeLike, interpret: bool) -> Array:
    """One launch, which shortens the middle axis. Until it is 1, the result is float32."""
    (outer, length, inner), itemsize = x.shape, x.dtype.itemsize
    if inner == 1:
        kernel, x = kernels.rows, x.reshape(outer, length)
        tiles = tiling.for_rows(outer, length, itemsize)
    else:
        kernel, tiles = kernels.columns, tiling.for_columns(outer, length, inner, itemsize)
    last = tiles.parts == tiles.joined == 1
    parts = kernel(x, monoid, dtype if last else jnp.float32, tiles, interpret)
    return parts.reshape(outer, -1, inner)
