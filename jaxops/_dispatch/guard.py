"""Run a kernel only where it can run, and plain JAX elsewhere.

A kernel is chosen while tracing, but only lowering knows the platform for certain, and whether the
program is for `jax.export`, which refuses our custom calls. `lax.platform_dependent` cannot see an
export, and traces every branch. This primitive traces the fallback only when it has to lower it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

PyTree = Any
Function = Callable[..., PyTree]
ClosedJaxpr = Any  # What `jax.make_jaxpr` returns, whose class differs between releases.


class Guard(NamedTuple):
    """Where a kernel may be lowered, and what replaces it elsewhere."""

    platform: str  # As lowering names it: "cpu" or "cuda".
    fallback: Function


def guarded(kernel: Function, guard: Guard | None, *args: PyTree) -> PyTree:
    """`kernel(*args)`, or the guard's fallback where the kernel cannot be lowered.

    The fallback may leave out trailing results, such as the kernel's residuals: they become zeros.
    The call cannot be differentiated, so it belongs inside a derivative rule.
    """
    if guard is None:
        return kernel(*args)
    leaves, tree = jax.tree.flatten(args)
    traced, result = jax.make_jaxpr(lambda *args: kernel(*args), return_shape=True)(*args)

    def fallback(*leaves: Array) -> list[Array]:
        outputs = jax.tree.leaves(guard.fallback(*tree.unflatten(leaves)))
        missing = jax.tree.leaves(result)[len(outputs) :]
        return outputs + [jnp.zeros(a.shape, a.dtype) for a in missing]

    outputs = _guard_p.bind(*leaves, kernel=traced, fallback=fallback, platform=guard.platform)
    # An input that the kernel hands back as a residual must not turn into a second array to save.
    inputs = dict(zip(map(id, traced.jaxpr.invars), leaves, strict=True))
    outputs = [inputs.get(id(v), x) for v, x in zip(traced.jaxpr.outvars, outputs, strict=True)]
    return jax.tree.structure(result).unflatten(outputs)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    kernel: ClosedJaxpr,
    fallback: Function,
    platform: str,
) -> Sequence[Any]:
    module = context.module_context
    can_run = tuple(module.platforms) == (platform,) and not module.lowering_parameters.for_export
    function = jaxpr_as_fun(kernel) if can_run else fallback
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    kernel: ClosedJaxpr,
    fallback: Function,
    platform: str,
) -> tuple[list[Array], list[int]]:
    vmap = functools.partial(jax.vmap, in_axes=tuple(axes))
    outputs = guarded(vmap(jaxpr_as_fun(kernel)), Guard(platform, vmap(fallback)), *operands)
    return outputs, [0] * len(outputs)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, fallback: Function, **_: Any
) -> list[Array | None]:
    """A look-up is linear in its table, so a caller's own derivative rule may transpose it."""
    unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def linear(arrays: dict[int, Array]) -> list[Array]:
        return fallback(*(arrays.get(i, x) for i, x in enumerate(operands)))

    (grads,) = jax.linear_transpose(linear, unknown)(list(map(ad.instantiate_zeros, cotangents)))
    return [grads.get(i) for i in range(len(operands))]


_guard_p = Primitive("jaxops_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(lambda *operands, kernel, **_: jaxpr_as_fun(kernel)(*operands))
_guard_p.def_abstract_eval(lambda *types, kernel, **_: kernel.out_avals)
mlir.register_lowering(_guard_p, _lower)
ad.primitive_transposes[_guard_p] = _transpose
batching.primitive_batchers[_guard_p] = _batch
