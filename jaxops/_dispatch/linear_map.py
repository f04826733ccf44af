"""A primitive for a linear map whose value, derivative and transpose are chosen independently."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir, partial_eval

from jaxops._dispatch.active import jvp_of_nonzero
from jaxops._dispatch.choice import Choice
from jaxops._dispatch.guard import ClosedJaxpr, Function, PyTree
from jaxops._dispatch.primitives import register_batching


class Rules(NamedTuple):
    """How to treat a map that depends on `fixed` and is applied to `linear`."""

    evaluate: Function  # (fixed, linear) -> result
    differentiate: Function  # Equal in value to `evaluate`; this is the one that jvp sees.
    # (fixed, cotangents of the result, which of its leaves are used) -> cotangents of `linear`.
    # An unused leaf's cotangent is zeros.
    transpose: Function
    # Which leaves of the result are used -> which of `linear` they depend on. None is all.
    reaches: Function | None = None


def linear_map(
    rules: Rules,
    fixed: PyTree,
    linear: PyTree,
    *,
    like: PyTree,
    traced: ClosedJaxpr = None,
    choice: Choice | None = None,
) -> PyTree:
    """Apply the primitive to pytrees. The result is typed like `like`, or like `traced`'s results.

    Tracing `rules.evaluate` for its types would slow down every gradient, which never runs it.
    `explain` lists the `choice`, until a derivative or a transpose replaces the map.
    """
    fixed_leaves, fixed_tree = jax.tree.flatten(fixed)
    linear_leaves, linear_tree = jax.tree.flatten(linear)
    like_leaves, out_tree = jax.tree.flatten(like)
    types = tuple(traced.out_avals if traced else map(jax.typeof, like_leaves))
    effects = frozenset(traced.effects if traced else ())

    def on_leaves(rule: Function) -> Function:
        return lambda a, b: jax.tree.leaves(rule(fixed_tree.unflatten(a), linear_tree.unflatten(b)))

    def transpose(a: Sequence[Array], b: Sequence[Array], used: Sequence[bool]) -> list[Any]:
        return jax.tree.leaves(
            rules.transpose(fixed_tree.unflatten(a), out_tree.unflatten(b), used)
        )

    flat_rules = Rules(
        on_leaves(rules.evaluate), on_leaves(rules.differentiate), transpose, rules.reaches
    )
    bind = functools.partial(_linear_map_p.bind, types=types, side_effects=effects, choice=choice)
    outputs = bind(*fixed_leaves, *linear_leaves, rules=flat_rules, start=len(fixed_leaves))
    return out_tree.unflatten(outputs)


# The primitive's rules. Its operands are linear from the position `start` on.


def _evaluate(*operands: Array, rules: Rules, start: int, **_: Any) -> list[Array]:
    return rules.evaluate(operands[:start], operands[start:])


def _differentiate(
    operands: Sequence[Array], tangents: Sequence[Any], *, rules: Rules, start: int, **_: Any
) -> tuple[list[Array], list[Array]]:
    return jvp_of_nonzero(rules.differentiate, (operands[:start], operands[start:]), tangents)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, rules: Rules, start: int, **_: Any
) -> Sequence[Array | None]:
    used = [not isinstance(c, ad.Zero) for c in cotangents]
    grads = rules.transpose(operands[:start], [ad.instantiate_zeros(c) for c in cotangents], used)
    reached = rules.reaches(used) if rules.reaches else [True] * len(grads)
    return [None] * start + [
        grad if is_reached and ad.is_undefined_primal(operand) else None
        for operand, grad, is_reached in zip(operands[start:], grads, reached, strict=True)
    ]


def _remove_dead_operands(*args: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Without this, a scan would keep an unused leaf of its carry, and give it a zero cotangent."""
    used, equation = args[0], args[-1]
    rules, start = equation.params["rules"], equation.params["start"]
    if not any(used) and not equation.effects:
        return [False] * len(equation.invars), None
    if rules.reaches is None or all(reached := rules.reaches(used)):
        return [True] * len(equation.invars), equation
    types = [atom.aval for atom in equation.invars[start:]]

    def with_zeros(rule: Function) -> Function:
        def run(fixed: Sequence[Array], linear: Sequence[Array]) -> list[Array]:
            given, pairs = iter(linear), zip(reached, types, strict=True)
            return rule(fixed, [next(given) if on else ad.zeros_like_aval(t) for on, t in pairs])

        return run

    def cut(rule: Function) -> Function:
        return lambda *args: list(itertools.compress(rule(*args), reached))

    new = Rules(*map(with_zeros, rules[:2]), *map(cut, rules[2:]))
    kept = [True] * start + list(reached)
    operands = list(itertools.compress(equation.invars, kept))
    return kept, equation.replace(invars=operands, params={**equation.params, "rules": new})


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    rules: Rules,
    start: int,
    **params: Any,
) -> tuple[list[Array], list[int]]:
    fixed_axes, linear_axes = tuple(axes[:start]), tuple(axes[start:])

    def batched(rule: Function) -> Function:
        return lambda a, b: jax.vmap(rule, (fixed_axes, linear_axes))(tuple(a), tuple(b))

    def transpose(fixed: Sequence[Array], cotangents: list[Array], used: Any) -> list[Any]:
        each = jax.vmap(lambda a, b: rules.transpose(a, b, used), (fixed_axes, 0))
        grads = each(tuple(fixed), cotangents)
        return [
            grad.sum(0) if axis is None else jnp.moveaxis(grad, 0, axis)
            for grad, axis in zip(grads, linear_axes, strict=True)
        ]

    new = Rules(batched(rules.evaluate), batched(rules.differentiate), transpose, rules.reaches)
    fixed, linear = operands[:start], operands[start:]
    traced, like = jax.make_jaxpr(new.evaluate, return_shape=True)(fixed, linear)
    outputs = linear_map(new, fixed, linear, like=like, traced=traced, choice=params["choice"])
    return outputs, [0] * len(outputs)


_linear_map_p = Primitive("jaxops_linear_map")
_linear_map_p.multiple_results = True
_linear_map_p.def_impl(_evaluate)
_linear_map_p.def_effectful_abstract_eval(
    lambda *_, types, side_effects, **__: (types, side_effects)
)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_map_p] = _differentiate
ad.primitive_transposes[_linear_map_p] = _transpose
register_batching(_linear_map_p, _batch)
partial_eval.dce_rules[_linear_map_p] = _remove_dead_operands
