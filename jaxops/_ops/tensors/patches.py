"""Copy a volume's patches into columns, and add them back: im2col and col2im in 3-D."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import record_no_kernel

PerAxis = int | Sequence[int]
_Tap = tuple[tuple[int, int], ...]  # An element of the window, as pairs of an axis and an index.


def vol2col(x: ArrayLike, window: PerAxis, *, strides: PerAxis = 1, padding: PerAxis = 0) -> Array:
    """Copy each patch of a volume into a column, which turns a convolution into a product.

    Args:
        x: Volumes `[*batch, C, D, H, W]` of any type.
        window: The size of a patch: (fD, fH, fW), or one integer for all three.
        strides: The step between patches, likewise.
        padding: How many zeros surround the volume on either side, likewise.

    Returns:
        `[*batch, C * fD * fH * fW, oD * oH * oW]`, where along each axis
        `o = (size + 2 * padding - f) // stride + 1`.

    >>> x = jnp.arange(1, 5).reshape(1, 1, 1, 4)
    >>> jaxops.vol2col(x, (1, 1, 2)).tolist()
    [[1, 2, 3], [2, 3, 4]]
    """
    x = check.ranked("x", x, ("*batch", "C", "D", "H", "W"))
    return _vol2col(x, sweeps=_sweeps(x.shape[-3:], window, strides, padding))


def col2vol(
    cols: ArrayLike,
    shape: Sequence[int],
    window: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: PerAxis = 0,
) -> Array:
    """The adjoint of `vol2col`: put each patch back in its place. Overlapping patches add up.

    Args:
        cols: Patches `[*batch, C * fD * fH * fW, oD * oH * oW]`, floats or integers.
        shape: The shape of the result, of which the batch axes, or those and C, may be left out.
        window: As in `vol2col`.
        strides: As in `vol2col`.
        padding: As in `vol2col`.

    Returns:
        Volumes `[*batch, C, D, H, W]`.

    >>> jaxops.col2vol(jnp.array([[1, 2, 3], [2, 3, 4]]), (1, 1, 1, 4), (1, 1, 2)).tolist()
    [[[[1, 4, 6, 4]]]]
    """
    cols = check.ranked("cols", cols, ("*batch", "C * fD * fH * fW", "oD * oH * oW"))
    if cols.dtype == bool:
        raise TypeError("cols must hold floats or integers, got dtype bool")
    shape = _volume_shape(shape)
    sweeps = _sweeps(shape[-3:], window, strides, padding)
    batch = cols.shape[:-2]
    patch = math.prod(sweep.window for sweep in sweeps)
    channels = shape[-4] if len(shape) > 3 else cols.shape[-2] // patch
    expected = (*batch, channels * patch, math.prod(sweep.positions for sweep in sweeps))
    cols = check.shaped("cols", cols, expected, f"the patches of a volume {shape}")
    if len(shape) > 4 and shape[:-4] != batch:
        raise ValueError(f"shape must have the batch axes of cols, {batch}, or none, got {shape}")
    return _col2vol(cols, sweeps=sweeps)


class _Sweep(NamedTuple):
    """How the window moves along one axis of the volume."""

    size: int
    window: int
    stride: int
    padding: int

    @property
    def positions(self) -> int:
        return (self.size + 2 * self.padding - self.window) // self.stride + 1

    @property
    def span(self) -> int:
        """From the window's first position to its last, both included."""
        return (self.positions - 1) * self.stride + 1


def _volume_shape(shape: Sequence[int]) -> tuple:
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a tuple such as (C, D, H, W), got {shape!r}")
    if len(shape) < 3:
        raise ValueError(f"shape must end with (D, H, W), got {shape}")
    return tuple(check.size("shape", n) for n in shape)


def _per_axis(name: str, value: PerAxis, at_least: int) -> list[int]:
    values = value if isinstance(value, Sequence) else [value] * 3
    if len(values) != 3:
        raise ValueError(f"{name} must be one integer, or three for (D, H, W), got {value!r}")
    return [check.integer(name, n, at_least=at_least) for n in values]


def _sweeps(
    sizes: check.Shape, window: PerAxis, strides: PerAxis, padding: PerAxis
) -> tuple[_Sweep, ...]:
    options = ("window", window, 1), ("strides", strides, 1), ("padding", padding, 0)
    sweeps = tuple(map(_Sweep, sizes, *(_per_axis(*option) for option in options)))
    padded = tuple(sweep.size + 2 * sweep.padding for sweep in sweeps)
    if any(sweep.window > size for sweep, size in zip(sweeps, padded, strict=True)):
        raise ValueError(f"window must fit in the padded volume {padded}, got {window}")
    return sweeps


@functools.partial(jax.jit, static_argnames="sweeps")
def _vol2col(x: Array, *, sweeps: tuple[_Sweep, ...]) -> Array:
    *batch, channels = x.shape[:-3]
    y = record_no_kernel("vol2col", x).astype(dtypes.accumulator(x.dtype))  # For the gradient.
    y = jnp.pad(y, [(0, 0)] * (x.ndim - 3) + [(s.padding, s.padding) for s in sweeps])
    for stage in _stages(sweeps):
        y = jnp.stack([_take(y, tap, sweeps) for tap in stage], -4)
    rows = channels * math.prod(s.window for s in sweeps)
    return _reshape(y, len(batch), rows, math.prod(s.positions for s in sweeps)).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="sweeps")
def _col2vol(cols: Array, *, sweeps: tuple[_Sweep, ...]) -> Array:
    *batch, rows, _ = cols.shape
    stages = _stages(sweeps)
    channels = rows // math.prod(s.window for s in sweeps)
    y = record_no_kernel("col2vol", cols).astype(dtypes.accumulator(cols.dtype))
    y = _reshape(y, len(batch), channels, *map(len, stages), *(s.positions for s in sweeps))
    for stage in reversed(stages):
        placed = (
            _put(part, tap, sweeps)
            for part, tap in zip(jnp.unstack(y, axis=-4), stage, strict=True)
        )
        y = functools.reduce(jnp.add, placed)
    return y.astype(cols.dtype)


def _reshape(x: Array, batch_axes: int, *shape: int) -> Array:
    """Reshape all but the batch axes. An explicit mesh must be told that they stay sharded."""
    old = jax.typeof(x).sharding
    kept = old.update(spec=jax.P(*old.spec[:batch_axes])) if old.mesh.explicit_axes else None
    return jnp.reshape(x, (*x.shape[:batch_axes], *shape), out_sharding=kept)


def _stages(sweeps: tuple[_Sweep, ...]) -> list[list[_Tap]]:
    """The window's taps: all at once, or an axis at a time.

    An axis at a time stores partial results, but compiles fewer slices and copies less.
    """
    at_once = math.prod(s.window for s in sweeps) <= 64 and all(s.stride == 1 for s in sweeps)
    groups = [(-3, -2, -1)] if at_once else [(-3,), (-2,), (-1,)]
    taps = {axis: [(axis, k) for k in range(sweeps[axis].window)] for axis in (-3, -2, -1)}
    return [list(itertools.product(*(taps[axis] for axis in group))) for group in groups]


def _take(padded: Array, tap: _Tap, sweeps: tuple[_Sweep, ...]) -> Array:
    """What one tap reads at each position of the window."""
    start, stop, strides = [0] * padded.ndim, list(padded.shape), [1] * padded.ndim
    for axis, k in tap:
        start[axis], stop[axis], strides[axis] = k, k + sweeps[axis].span, sweeps[axis].stride
    return lax.slice(padded, start, stop, strides)


def _put(seen: Array, tap: _Tap, sweeps: tuple[_Sweep, ...]) -> Array:
    """The transpose of `_take`, without the padding: zeros, except where the tap reads."""
    widths = [(0, 0, 0)] * seen.ndim
    for axis, k in tap:
        s = sweeps[axis]
        widths[axis] = k - s.padding, s.size + s.padding - k - s.span, s.stride - 1
    return lax.pad(seen, jnp.zeros((), seen.dtype), widths)
