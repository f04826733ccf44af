"""Maxima and minima that keep NaN.

Before JAX 0.12.1, XLA's larger max and min reductions skip NaN on a CPU, and in every version a
reduction across devices can too. Checking for NaN in plain JAX doubles the time, hence the kernel.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._checks import dtypes, indexing
from jaxops._dispatch import sharding
from jaxops._dispatch.derivatives import differentiate_as
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target
from jaxops._ops.reduce import kernels
from jaxops._ops.reduce.kernels import Axes

Extremum = Literal["max", "min"]

_XLA_SKIPS_NAN = jax.__version_info__ < (0, 12, 1)
_SMALL_ARRAY, _SHORT_ROW = 4096, 32


def cpu_offer(op: str, target: Target, x: Array, axes: Axes) -> Offer:
    xla_wins = None
    if not _XLA_SKIPS_NAN:
        xla_wins = "XLA is as fast from jax 0.12.1 on"
    elif sharding.can_shard(target.mesh):
        xla_wins = "the kernel would need the array replicated on every device"
    elif not axes or not _is_over(x.size, _SHORT_ROW):  # Under vmap, this is one example's size.
        xla_wins = "there is too little to reduce"
    elif op == "aggregate" and _along_long_rows(x, axes):
        xla_wins = "XLA reduces long rows without storing them"
    return Offer("extremum", {"floats": [x.dtype]}, xla_wins)


def extremum(plan: Plan, x: Array, axes: Axes, kind: Extremum) -> Array:
    """The maximum or the minimum along these ascending axes. Ties share the gradient."""
    if axes and x.size != 0 and jnp.issubdtype(x.dtype, jnp.floating):
        return _of_floats(x, kind, axes, plan)
    lowest, highest = dtypes.extremes(x.dtype)
    return x.max(axes, initial=lowest) if kind == "max" else x.min(axes, initial=highest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _of_floats(x: Array, kind: Extremum, axes: Axes, plan: Plan) -> Array:
    def plain(x: Array, axes: Axes) -> Array:
        return _with_xla(x, kind, axes)

    if plan.kernel is None:
        return plain(x, axes)
    result = kernels.reduce(plan, kind, plain, lax.stop_gradient(x), axes)
    # On older jax, the gradient of a scan drops the rule below.
    return differentiate_as(lambda x: plain(x, axes), (x,), value=result)


@_of_floats.defjvp
def _of_floats_jvp(
    kind: Extremum, axes: Axes, plan: Plan, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    result = _of_floats(x, kind, axes, plan)
    tangent = tangent.astype(dtypes.accumulator(x.dtype))  # bfloat16 cannot count ties past 256.
    tied = (x == jnp.expand_dims(result, axes)).astype(tangent.dtype)
    return result, ((tangent * tied).sum(axes) / tied.sum(axes)).astype(x.dtype)


def _with_xla(x: Array, kind: Extremum, axes: Axes) -> Array:
    one_pass = functools.partial(jnp.max if kind == "max" else jnp.min, axis=axes)

    def two_passes(x: Array) -> Array:
        return indexing.replace_bad(jnp.isnan(x).any(axes), one_pass(x))

    def on_cpu(x: Array) -> Array:
        if not _along_long_rows(x, axes):
            return two_passes(x)
        wide = x.astype(dtypes.accumulator(x.dtype))
        return _nan_propagating_reduce(wide, kind, axes).astype(x.dtype)

    may_be_sharded = jax.device_count() > 1  # The type of `x` does not show `in_shardings`.
    if not (_XLA_SKIPS_NAN or may_be_sharded):
        return one_pass(x)
    return lax.platform_dependent(x, cpu=on_cpu, default=two_passes if may_be_sharded else one_pass)


def _along_long_rows(x: Array, axes: Axes) -> bool:
    return (
        x.ndim - 1 in axes and _is_over(x.shape[-1], _SHORT_ROW) and _is_over(x.size, _SMALL_ARRAY)
    )


def _is_over(size: int, limit: int) -> bool:
    return not jax.export.is_symbolic_dim(size) and size > limit


def _nan_propagating_reduce(x: Array, kind: Extremum, axes: Axes) -> Array:
    """One loop that also finds the largest magnitude as an integer, which is NaN if any value is.

    XLA vectorises a reduction of two operands only along the last axis.
    """

    def magnitude(value: Array) -> Array:
        bits = value.view(f"int{8 * x.dtype.itemsize}")
        return bits & np.iinfo(bits.dtype).max

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        largest = lax.max(magnitude(a[1]), magnitude(b[1]))
        return (lax.max if kind == "max" else lax.min)(a[0], b[0]), largest.view(x.dtype)

    identities = np.array([-np.inf if kind == "max" else np.inf, 0], x.dtype)
    result, largest = lax.reduce((x, x), tuple(identities), combine, axes)
    return jnp.where(jnp.isnan(largest), largest, result)
