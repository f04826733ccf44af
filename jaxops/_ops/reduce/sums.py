"""Sums that accumulate in at least float32, on XLA or with the GPU kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxops._checks import dtypes
from jaxops._dispatch import plan as planning
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import ClosedJaxpr
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.target import Target
from jaxops._ops.reduce import kernels

Axes = tuple[int, ...]


def plan(op: str, requested: Implementation | None, target: Target, x: Array, axes: Axes) -> Plan:
    """Choose the implementation."""
    return planning.plan(op, requested, target, x.shape, gpu=kernels.offer(op, target, x, axes))


def total(x: Array, axes: Axes, plan: Plan) -> Array:
    """The sum along these ascending axes."""
    return _with_kernel(x, axes, plan) if plan.kernel and axes else _with_xla(x, axes)


def _with_xla(x: Array, axes: Axes) -> Array:
    wide = jnp.sum(x.astype(dtypes.accumulator(x.dtype)), axes)
    return wide.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else wide


def _with_kernel(x: Array, axes: Axes, plan: Plan) -> Array:
    """A primitive, because a sum is linear: a caller's own derivative rule may transpose it."""
    body = jax.make_jaxpr(lambda x: kernels.reduce(x, "sum", axes, plan, _with_xla))(x)
    return _sum_p.bind(x, body=body, axes=axes, plan=plan)


def _evaluate(x: Array, *, body: ClosedJaxpr, **_: Any) -> Array:
    return jaxpr_as_fun(body)(x)[0]


def _transpose(cotangent: Any, x: Any, *, axes: Axes, **_: Any) -> tuple[Array]:
    transposed = jax.linear_transpose(functools.partial(_with_xla, axes=axes), x.aval)
    return transposed(ad.instantiate_zeros(cotangent))


def _batch(
    xs: Sequence[Array], mapped: Sequence[int], *, axes: Axes, plan: Plan, **_: Any
) -> tuple[Array, int]:
    x = jnp.moveaxis(xs[0], mapped[0], 0)
    return _with_kernel(x, tuple(axis + 1 for axis in axes), plan), 0


_sum_p = Primitive("jaxops_sum")
_sum_p.def_impl(_evaluate)
_sum_p.def_effectful_abstract_eval(lambda x, body, **_: (body.out_avals[0], body.effects))
mlir.register_lowering(_sum_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(_sum_p, lambda tangent, x, axes, **_: _with_xla(tangent, axes))
ad.primitive_transposes[_sum_p] = _transpose
batching.primitive_batchers[_sum_p] = _batch
