"""Sums, maxima and minima along any axes."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import GpuImplementation, Implementation
from jaxops._dispatch.derivatives import linear
from jaxops._dispatch.plan import Plan, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.reduce import extrema, kernels
from jaxops._ops.reduce.kernels import Axes

Axis = int | Sequence[int] | None
Kind = Literal["sum", "max", "min"]


def reduce_sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: GpuImplementation | None = None,
) -> Array:
    """The sum along `axis`, accumulated in at least float32. An empty sum is 0.

    Args:
        x: Booleans, integers or floats. Booleans and narrow integers widen as in `jnp.sum`.
        axis: One axis, several, or None for all. `()` reduces nothing.
        keepdims: Keep the reduced axes, with size 1.
        implementation: "xla", "pallas", "interpret", or None for the fastest. On a GPU, XLA can
            fuse a reduction with what computes `x`, and a kernel cannot: see `aggregate`.

    >>> float(jaxops.reduce_sum(jnp.ones(1000, jnp.bfloat16)))
    1000.0
    """
    return _check_and_reduce("sum", x, axis, keepdims, implementation)


def reduce_max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """The maximum along `axis`, with the arguments of `reduce_sum`.

    NaN propagates, ties share the gradient, and an empty axis gives the type's lowest value.
    `implementation` may also be "simd".

    >>> jaxops.reduce_max(jnp.array([[1.0, 5.0], [4.0, 2.0]]), axis=1).tolist()
    [5.0, 4.0]
    >>> float(jaxops.reduce_max(jnp.zeros(0)))
    -inf
    """
    return _check_and_reduce("max", x, axis, keepdims, implementation)


def reduce_min(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """The minimum along `axis`, with the arguments of `reduce_max`.

    NaN propagates, ties share the gradient, and an empty axis gives the type's highest value.

    >>> jaxops.reduce_min(jnp.array([[1, 5], [4, 2]]), axis=0, keepdims=True).tolist()
    [[1, 2]]
    """
    return _check_and_reduce("min", x, axis, keepdims, implementation)


def _check_and_reduce(
    kind: Kind, x: ArrayLike, axis: Axis, keepdims: bool, implementation: Implementation | None
) -> Array:
    check.implementation(implementation, GpuImplementation if kind == "sum" else Implementation)
    x = check.array("x", x)
    axes, keepdims = checked_axes(axis, x.shape, "x"), check.boolean("keepdims", keepdims)
    return reduce(x, f"reduce_{kind}", kind, axes, keepdims, implementation, find_target(x))


def checked_axes(axis: Axis, shape: check.Shape, owner: str) -> Axes:
    """The axes that `axis` names in the `shape` of `owner`, counted from the first."""
    rank = len(shape)
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int and -rank <= axis < rank:
        return (axis % rank,)
    given = [check.integer("axis", a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    if not all(-rank <= a < rank for a in given):
        raise ValueError(f"axis must name axes of {owner}, which has shape {shape}, got {axis}")
    axes = tuple(sorted(a % rank for a in given))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once, got {axis}")
    return axes


@functools.partial(jax.jit, static_argnums=range(1, 7))
def reduce(
    pytree: Any,
    op: str,
    kind: Kind,
    axes: Axes,
    keepdims: bool,
    requested: Implementation | None,
    target: Target,
) -> Any:
    """Reduce each array in a pytree, with checked arguments. `explain` lists the first."""
    arrays, tree = jax.tree.flatten(pytree)
    plans = [_choose(op, kind, requested, target, x, axes) for x in arrays]
    arrays[0] = plans[0].recorded(arrays[0])
    run = _sum if kind == "sum" else functools.partial(extrema.extremum, kind=kind)
    results = (run(plan, x, axes) for plan, x in zip(plans, arrays, strict=True))
    return tree.unflatten(jnp.expand_dims(x, axes) if keepdims else x for x in results)


def _choose(
    op: str, kind: Kind, requested: Implementation | None, target: Target, x: Array, axes: Axes
) -> Plan:
    cpu = None if kind == "sum" else extrema.cpu_offer(op, target, x, axes)
    gpu = kernels.gpu_offer(op, target, x, axes)
    return choose(op, requested, target, x.shape, cpu=cpu, gpu=gpu)


def _sum(plan: Plan, x: Array, axes: Axes) -> Array:
    if plan.kernel is None or not axes:
        return _plain_sum(x, axes)
    run = linear(
        lambda _, x: kernels.reduce(plan, "sum", _plain_sum, x, axes),
        lambda _, x: _plain_sum(x, axes),
    )
    return run(None, x)


def _plain_sum(x: Array, axes: Axes) -> Array:
    wide = jnp.sum(x.astype(dtypes.accumulator(x.dtype)), axes)
    return wide.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else wide
