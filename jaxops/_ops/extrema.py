"""Maxima and minima of floats that keep NaN, at the least cost for each layout.

Before JAX 0.12.1, XLA's larger max and min reductions skip NaN on a CPU, and in every version so
can a reduction across devices. Its elementwise max and min do not.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops import dtypes

Kind = Literal["max", "min"]
Axes = tuple[int, ...]

_XLA_SKIPS_NAN = jax.__version_info__ < (0, 12, 1)
_SMALL_ARRAY = 4096  # Below this size, a second pass costs less than a longer compilation.
_SHORT_AXIS = 32  # An axis up to this long is unrolled.
_PIECES = 16  # A longer one is cut in this many. More would be too many streams to prefetch.

_PAIRWISE = {"max": lax.max, "min": lax.min}
_REDUCE = {"max": jnp.max, "min": jnp.min}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def extreme(x: Array, kind: Kind, axes: Axes) -> Array:
    """The maximum or minimum of a non-empty array of floats. Ties share the gradient."""
    plain = functools.partial(_REDUCE[kind], axis=axes)
    may_be_split = jax.device_count() > 1  # The type of `x` does not show `in_shardings`.
    if not axes or not (_XLA_SKIPS_NAN or may_be_split):
        return plain(x)
    on_cpu = functools.partial(_keeping_nan, kind=kind, axes=axes)
    elsewhere = functools.partial(_in_two_passes, kind=kind, axes=axes) if may_be_split else plain
    return lax.platform_dependent(x, cpu=on_cpu, default=elsewhere)


@extreme.defjvp
def _extreme_jvp(
    kind: Kind, axes: Axes, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    result = extreme(x, kind, axes)
    tangent = _widen(tangent)  # bfloat16 cannot count ties past 256.
    tied = (x == jnp.expand_dims(result, axes)).astype(tangent.dtype)
    return result, ((tangent * tied).sum(axes) / tied.sum(axes)).astype(x.dtype)


def _keeping_nan(x: Array, kind: Kind, axes: Axes) -> Array:
    if jax.export.is_symbolic_dim(x.size) or x.size < _SMALL_ARRAY:
        return _in_two_passes(x, kind, axes)
    if x.ndim - 1 in axes and x.shape[-1] > _SHORT_AXIS:
        return _beside_the_largest_bits(_widen(x), kind, axes).astype(x.dtype)
    mesh = jax.typeof(x).sharding.mesh
    if mesh.auto_axes or mesh.explicit_axes:  # To cut a split axis would move data between devices.
        return _in_two_passes(x, kind, axes)
    longest = max(axes, key=lambda axis: x.shape[axis])
    if x.dtype == jnp.bfloat16 and x.shape[longest] > _SHORT_AXIS:  # A fold would copy it first.
        return _unless_the_sum_is_nan(x, kind, axes)
    return _in_two_passes(_fold(_widen(x), kind, longest), kind, axes).astype(x.dtype)


def _in_two_passes(x: Array, kind: Kind, axes: Axes) -> Array:
    return jnp.where(jnp.isnan(x).any(axes), jnp.nan, _REDUCE[kind](x, axes))


def _unless_the_sum_is_nan(x: Array, kind: Kind, axes: Axes) -> Array:
    """A sum finds NaN faster than `isnan` does, but opposite infinities raise a false alarm."""
    result = _REDUCE[kind](x, axes)
    suspect = jnp.isnan(x.sum(axes)).any()
    return lax.cond(suspect, lambda: _in_two_passes(x, kind, axes), lambda: result)


def _fold(x: Array, kind: Kind, axis: int) -> Array:
    """Shorten `axis` by combining its pieces elementwise. The last two may overlap."""
    size = x.shape[axis]
    length = 1 if size <= _SHORT_AXIS else -(-size // _PIECES)
    starts = [*range(0, size - length, length), size - length]
    pieces = (lax.slice_in_dim(x, start, start + length, axis=axis) for start in starts)
    return functools.reduce(_PAIRWISE[kind], pieces)


def _beside_the_largest_bits(x: Array, kind: Kind, axes: Axes) -> Array:
    """One loop that also finds the largest magnitude, read as an integer: NaN has the largest.

    XLA vectorises a reduction of two operands only along the last axis.
    """

    def magnitude(value: Array) -> Array:
        bits = value.view(f"int{8 * x.dtype.itemsize}")
        return bits & np.iinfo(bits.dtype).max

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        largest = lax.max(magnitude(a[1]), magnitude(b[1]))
        return _PAIRWISE[kind](a[0], b[0]), largest.view(x.dtype)

    identities = np.array([-np.inf if kind == "max" else np.inf, 0], x.dtype)
    result, largest = lax.reduce((x, x), tuple(identities), combine, axes)
    return jnp.where(jnp.isnan(largest), largest, result)


def _widen(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))
