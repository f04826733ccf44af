"""Sums that accumulate in at least float32, on XLA or with the GPU kernel."""

import jax.numpy as jnp
from jax import Array

from jaxops._checks import dtypes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import linear
from jaxops._dispatch.plan import Plan, choose
from jaxops._dispatch.target import Target
from jaxops._ops.reduce import kernels
from jaxops._ops.reduce.kernels import Axes


def choose_sum(
    op: str, requested: Implementation | None, target: Target, x: Array, axes: Axes
) -> Plan:
    return choose(op, requested, target, x.shape, gpu=kernels.gpu_offer(op, target, x, axes))


def total(plan: Plan, x: Array, axes: Axes) -> Array:
    """The sum along these ascending axes."""
    if plan.kernel is None or not axes:
        return _with_xla(x, axes)
    run = linear(
        lambda _, x: kernels.reduce(plan, "sum", _with_xla, x, axes),
        lambda _, x: _with_xla(x, axes),
    )
    return run(None, x)


def _with_xla(x: Array, axes: Axes) -> Array:
    wide = jnp.sum(x.astype(dtypes.accumulator(x.dtype)), axes)
    return wide.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else wide
