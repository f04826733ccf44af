"""Every kernel is called through here, so that plain JAX can replace it where it cannot run.

A kernel is chosen while tracing, but only lowering knows the platform for certain, and whether the
program is for `jax.export`, which refuses our custom calls. `lax.platform_dependent` cannot see an
export, and traces every branch. This primitive traces the fallback only when it has to lower it.

It also hides `shard_map`'s types from kernels. JAX would type a custom call's results as equal on
all devices, and Pallas refuses a ref that is typed as varying.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import ManualAxisType

from jaxops._dispatch.primitives import register_batching

PyTree = Any
Function = Callable[..., PyTree]
ClosedJaxpr = Any  # What `jax.make_jaxpr` returns, whose class differs between releases.


class Guard(NamedTuple):
    """Where a kernel may be lowered, and what replaces it elsewhere."""

    platform: str  # As lowering names it: "cpu" or "cuda".
    fallback: Function | None  # None for a kernel that must never be replaced.

    def map(self, transform: Callable[[Function], Function]) -> "Guard":
        """The guard for `transform(kernel)`."""
        return Guard(self.platform, self.fallback and transform(self.fallback))


def guarded(kernel: Function, guard: Guard | None, *args: PyTree) -> PyTree:
    """`kernel(*args)`, or the guard's fallback. With no guard, `kernel` must be plain JAX.

    The fallback may leave out trailing results, such as the kernel's residuals: they become zeros.
    The call cannot be differentiated, so it belongs inside a derivative rule.
    """
    if guard is None:
        return kernel(*args)
    leaves, tree = jax.tree.flatten(args)
    types = [jax.typeof(x).update(manual_axis_type=ManualAxisType()) for x in leaves]
    trace = jax.make_jaxpr(lambda *leaves: kernel(*tree.unflatten(leaves)), return_shape=True)
    traced, result = trace(*types)

    def on_leaves(fallback: Function, *leaves: Array) -> list[Array]:
        outputs = jax.tree.leaves(fallback(*tree.unflatten(leaves)))
        missing = jax.tree.leaves(result)[len(outputs) :]
        return outputs + [jnp.zeros(a.shape, a.dtype) for a in missing]

    guard = guard.map(lambda fallback: functools.partial(on_leaves, fallback))
    outputs = _guard_p.bind(*leaves, kernel=traced, guard=guard)
    # Return an input that the kernel keeps as a residual as itself, or it would be saved twice.
    inputs = dict(zip(map(id, traced.jaxpr.invars), leaves, strict=True))
    outputs = [inputs.get(id(v), x) for v, x in zip(traced.jaxpr.outvars, outputs, strict=True)]
    return jax.tree.structure(result).unflatten(outputs)


def _abstract_eval(*types: Any, kernel: ClosedJaxpr, guard: Guard) -> tuple[list[Any], Any]:
    axes = frozenset(axis for x in types for axis in x.manual_axis_type.varying)
    varying = ManualAxisType(varying=axes)
    return [x.update(manual_axis_type=varying) for x in kernel.out_avals], kernel.effects


def _lower(
    context: mlir.LoweringRuleContext, *operands: Any, kernel: ClosedJaxpr, guard: Guard
) -> Sequence[Any]:
    module = context.module_context
    is_export = module.lowering_parameters.for_export
    can_run = tuple(module.platforms) == (guard.platform,) and not is_export
    function = jaxpr_as_fun(kernel) if can_run or guard.fallback is None else guard.fallback
    unvarying = context.replace(avals_in=kernel.in_avals, avals_out=kernel.out_avals)
    results = mlir.lower_fun(function, multiple_results=True)(unvarying, *operands)
    context.tokens_out = unvarying.tokens_out  # The interpreter's callbacks are ordered.
    return results


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, kernel: ClosedJaxpr, guard: Guard
) -> tuple[list[Array], list[int]]:
    vmap = functools.partial(jax.vmap, in_axes=tuple(axes))
    outputs = guarded(vmap(jaxpr_as_fun(kernel)), guard.map(vmap), *operands)
    return outputs, [0] * len(outputs)


_guard_p = Primitive("jaxops_guard")
_guard_p.multiple_results = True
# Some kernels hold JAX's "high" primitives. They need no rule here, since `lower_fun` expands them.
_guard_p.is_high = lambda *types, **params: False
_guard_p.def_impl(lambda *operands, kernel, guard: jaxpr_as_fun(kernel)(*operands))
_guard_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_guard_p, _lower)
register_batching(_guard_p, _batch)
