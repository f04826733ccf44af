"""Maxima and minima that keep NaN.

Before JAX 0.12.1, XLA's larger max and min reductions skip NaN on a CPU, and in every version so
can a reduction across devices. In plain JAX, finding it doubles the time, hence the kernel.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._dispatch import plan as planning
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import differentiate_as
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target
from jaxops._ops.reduce import kernels

Kind = Literal["max", "min"]
Axes = tuple[int, ...]

_XLA_SKIPS_NAN = jax.__version_info__ < (0, 12, 1)
_SMALL_ARRAY, _SHORT_ROW = 4096, 32


def plan(op: str, requested: Implementation | None, target: Target, x: Array, axes: Axes) -> Plan:
    """Choose the implementation."""
    xla_wins = None
    if not _XLA_SKIPS_NAN:
        xla_wins = "XLA is as fast from jax 0.12.1 on"
    elif sharding.can_split(target.mesh):
        xla_wins = "the kernel would need the whole array on every device"
    elif not axes or not _is_over(x.size, _SHORT_ROW):  # Under vmap, this is one example's size.
        xla_wins = "there is too little to reduce"
    elif op == "aggregate" and _along_long_rows(x, axes):
        xla_wins = "XLA reduces long rows without storing them"
    cpu = Offer("extremum", {"dtype": x.dtype}, xla_wins)
    gpu = kernels.offer(op, target, x, axes)
    return planning.plan(op, requested, target, x.shape, cpu=cpu, gpu=gpu)


def extreme(x: Array, kind: Kind, axes: Axes, plan: Plan) -> Array:
    """The maximum or the minimum along these ascending axes. Ties share the gradient."""
    if axes and x.size != 0 and jnp.issubdtype(x.dtype, jnp.floating):
        return _of_floats(x, kind, axes, plan)
    lowest, highest = dtypes.extremes(x.dtype)
    return x.max(axes, initial=lowest) if kind == "max" else x.min(axes, initial=highest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _of_floats(x: Array, kind: Kind, axes: Axes, plan: Plan) -> Array:
    plain, kernel = functools.partial(_with_xla, kind=kind, axes=axes), plan.kernel
    if kernel is None:
        return plain(x)
    if plan.is_pallas:
        result = kernels.reduce(x, kind, axes, plan, functools.partial(_with_xla, kind=kind))
    else:
        result = _on_cpu(kernel, x, kind, axes, plan)
    return differentiate_as(plain, (x,), value=result)  # In case a scan drops the rule below.


@_of_floats.defjvp
def _of_floats_jvp(
    kind: Kind, axes: Axes, plan: Plan, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    result = _of_floats(x, kind, axes, plan)
    tangent = tangent.astype(dtypes.accumulator(x.dtype))  # bfloat16 cannot count ties past 256.
    tied = (x == jnp.expand_dims(result, axes)).astype(tangent.dtype)
    return result, ((tangent * tied).sum(axes) / tied.sum(axes)).astype(x.dtype)


def _on_cpu(kernel: Callable[..., Array], x: Array, kind: Kind, axes: Axes, plan: Plan) -> Array:
    from_end = [axis - x.ndim for axis in axes]

    def run(x: Array) -> tuple[Array]:
        """`x` may have gained axes in front, from a vmap."""
        static = {"kind": kind, "axes": tuple(axis + x.ndim for axis in from_end)}
        reduce = plan.guard(
            functools.partial(_with_kernel, kernel, **static),
            functools.partial(_with_xla, **static),
        )
        layout = jax.typeof(x).sharding
        kept = [names for axis, names in enumerate(layout.spec, -x.ndim) if axis not in from_end]
        return (sharding.partitioned_by_xla(reduce, layout.mesh, jax.P(*kept))(x),)

    return call_with_batch_axes(run, (lax.stop_gradient(x),), (0,), (0,))[0]


def _with_kernel(kernel: Callable[..., Array], x: Array, kind: Kind, axes: Axes) -> Array:
    for run in reversed(kernels.adjacent_runs(axes)):
        x = kernel(x, axes=run, largest=kind == "max")
    return x


def _with_xla(x: Array, kind: Kind, axes: Axes) -> Array:
    one_pass = functools.partial(jnp.max if kind == "max" else jnp.min, axis=axes)

    def two_passes(x: Array) -> Array:
        return jnp.where(jnp.isnan(x).any(axes), jnp.nan, one_pass(x))

    def on_cpu(x: Array) -> Array:
        if not _along_long_rows(x, axes):
            return two_passes(x)
        wide = x.astype(dtypes.accumulator(x.dtype))
        return _beside_the_largest_bits(wide, kind, axes).astype(x.dtype)

    may_be_split = jax.device_count() > 1  # The type of `x` does not show `in_shardings`.
    if not (_XLA_SKIPS_NAN or may_be_split):
        return one_pass(x)
    return lax.platform_dependent(x, cpu=on_cpu, default=two_passes if may_be_split else one_pass)


def _along_long_rows(x: Array, axes: Axes) -> bool:
    return (
        x.ndim - 1 in axes and _is_over(x.shape[-1], _SHORT_ROW) and _is_over(x.size, _SMALL_ARRAY)
    )


def _is_over(size: int, limit: int) -> bool:
    return not jax.export.is_symbolic_dim(size) and size > limit


def _beside_the_largest_bits(x: Array, kind: Kind, axes: Axes) -> Array:
    """One loop that also finds the largest magnitude, read as an integer: NaN has the largest.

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
