"""Turn a `vmap` over data into a larger batch.

Under JAX's own batching, a `custom_vjp` would run a kernel once for each example, and build a full
gradient of the weights for each before adding them up. `jax.custom_batching.custom_vmap` does what
this primitive does, but has no reverse mode.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir, partial_eval

from jaxops._dispatch.active import jvp_of_nonzero
from jaxops._dispatch.guard import ClosedJaxpr, Function, PyTree
from jaxops._dispatch.primitives import register_batching


class Broadcast:
    """For `in_axes`: the batch axes come first, and have length 1 unless a `vmap` maps them."""


def call_with_batch_axes(
    function: Function,
    args: tuple,
    in_axes: tuple,
    out_axes: tuple,
    *,
    first_only: Function | None = None,
) -> Any:
    """`function(*args)`, for a function that treats any number of batch axes independently.

    Args:
        function: It may not close over a traced value.
        args: Pytrees of arrays.
        in_axes: For each argument, where its batch axes start, or None, or a `Broadcast`.
        out_axes: Likewise for each result.
        first_only: `function`, with no arrays in any result but the first. It runs instead if the
            others prove to be dead code, which XLA cannot remove from a kernel.
    """
    traced, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    leaves, tree = jax.tree.flatten(args)
    starts = _for_each_leaf(in_axes, args)

    def batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[list, list]:
        if not all(map(_can_join_batch, operands, axes, starts)):
            outputs = jax.vmap(jaxpr_as_fun(traced), tuple(axes))(*operands)
            return outputs, [0] * len(outputs)
        pairs = list(zip(axes, starts, strict=True))
        places = [(None if a is None else 0) if isinstance(s, Broadcast) else s for a, s in pairs]
        placed = jax.vmap(lambda *xs: xs, tuple(axes), tuple(places))(*operands)
        placed = [
            x[None] if a is None and isinstance(s, Broadcast) else x
            for x, (a, s) in zip(placed, pairs, strict=True)
        ]
        outputs = call_with_batch_axes(
            function, tree.unflatten(placed), in_axes, out_axes, first_only=first_only
        )
        return jax.tree.leaves(outputs), _for_each_leaf(out_axes, outputs)

    def prune(used: Sequence[bool], types: Sequence[Any]) -> JaxprEqn | None:
        if first_only is None or any(used[kept:]) or len(used) == kept:
            return None
        call = functools.partial(
            call_with_batch_axes, first_only, in_axes=in_axes, out_axes=out_axes
        )
        (equation,) = jax.make_jaxpr(call)(tree.unflatten(types)).eqns
        return equation

    kept = len(jax.tree.leaves(result[0]))
    outputs = _call_p.bind(*leaves, body=traced, batch=batch, prune=prune)
    return jax.tree.structure(result).unflatten(outputs)


@jax.custom_batching.custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, with one answer for a whole `vmap`, so that a branch on it stays a branch."""
    return flags.any()


any_in_batch.def_vmap(lambda size, is_batched, flags: (any_in_batch(flags), False))


def _can_join_batch(operand: Array, axis: int | None, start: Any) -> bool:
    # Weights that differ cannot share a call. An axis that is explicitly sharded stays with vmap.
    return axis is None or (start is not None and jax.typeof(operand).sharding.spec[axis] is None)


def _for_each_leaf(axes: tuple, trees: Sequence[PyTree]) -> list[Any]:
    return [axis for axis, tree in zip(axes, trees, strict=True) for _ in jax.tree.leaves(tree)]


def _evaluate(*operands: Array, body: ClosedJaxpr, **_: Any) -> list[Array]:
    return jaxpr_as_fun(body)(*operands)


def _differentiate(
    operands: Sequence[Array], tangents: Sequence[Any], *, body: ClosedJaxpr, **_: Any
) -> tuple[list[Array], list[Array]]:
    # Inline the body: a vmap around a gradient does want a gradient for each example.
    return jvp_of_nonzero(jaxpr_as_fun(body), tuple(operands), tangents)


def _remove_dead_results(*args: Any) -> tuple[list[bool], JaxprEqn | None]:
    used, equation = args[0], args[-1]
    if not any(used) and not equation.effects:
        return [False] * len(equation.invars), None
    if pruned := equation.params["prune"](used, [atom.aval for atom in equation.invars]):
        outvars = equation.outvars[: len(pruned.outvars)]
        equation = equation.replace(params=pruned.params, outvars=outvars)
    return [True] * len(equation.invars), equation


_call_p = Primitive("jaxops_batched")
_call_p.multiple_results = True
_call_p.def_impl(_evaluate)
_call_p.to_lojax = _evaluate  # The body may hold JAX's "high" primitives, which are expanded early.
_call_p.def_effectful_abstract_eval(lambda *types, body, **_: (body.out_avals, body.effects))
mlir.register_lowering(_call_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_call_p] = _differentiate
register_batching(_call_p, lambda operands, axes, batch, **_: batch(operands, axes))
partial_eval.dce_rules[_call_p] = _remove_dead_results
