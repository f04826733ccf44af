"""Give a function one derivative rule for forward mode, and another for reverse mode.

A rule for reverse mode must compute the results without reading the tangents. In forward mode that
costs a loop its forward pass twice, since the tangents need every step's values too. A rule cannot
see the mode, but only reverse mode goes on to partially evaluate the rule. So the rule is a
primitive with a body for each mode, and partial evaluation replaces it with the reverse one.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad, mlir, partial_eval

from jaxops._dispatch.active import floats, jvp_in, jvp_of_nonzero, nonzero, with_float0
from jaxops._dispatch.choice import Choice
from jaxops._dispatch.guard import Function, PyTree
from jaxops._dispatch.primitives import register_batching


def forward_mode_from(
    plain: Function, function: Function, choice: Choice | None = None
) -> Function:
    """Return `function`, except that forward mode runs `plain` alone, and `explain` lists `choice`.

    The two must be equal, and `function` must end with `differentiate_as`, for the sake of `vmap`.
    Neither may close over a traced value.
    """

    def jvp_rule(args: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        leaves, tree = jax.tree.flatten(args)
        start, (active, tangents) = len(leaves), nonzero(jax.tree.leaves(tangents))

        def jvp_of(function: Function) -> Function:
            def run(*operands: Array) -> PyTree:
                args, tangents = tree.unflatten(operands[:start]), list(operands[start:])
                results, tangents = jvp_in(function, args, active, tangents)
                return results, floats(tangents)

            return run

        bodies = jvp_of(plain), jvp_of(function)
        results, tangents = _either(*bodies, [*leaves, *tangents], start, choice)
        return results, with_float0(results, tangents)

    custom = jax.custom_jvp(lambda *args: function(*args))
    custom.defjvp(jvp_rule, symbolic_zeros=True)
    return custom


def _either(
    forward: Function,
    reverse: Function,
    operands: Sequence[Array],
    start: int,
    choice: Choice | None,
) -> PyTree:
    """The results and their tangents. The `operands` are tangents from the position `start` on."""
    traced, like = jax.make_jaxpr(reverse, return_shape=True)(*operands)
    outputs = _jvp_p.bind(
        *operands,
        forward=lambda *operands: jax.tree.leaves(forward(*operands)),
        reverse=jaxpr_as_fun(traced),  # As a jaxpr, `explain` would list what it holds.
        start=start,
        choice=choice,
        results=len(jax.tree.leaves(like[0])),
        types=tuple(traced.out_avals),
        side_effects=frozenset(traced.effects),
    )
    return jax.tree.structure(like).unflatten(outputs)


def _evaluate(*operands: Array, forward: Function, **_: Any) -> list[Array]:
    return forward(*operands)


def _partial_eval(trace: Any, *operands: Any, reverse: Function, **_: Any) -> list[Array]:
    with set_current_trace(trace):
        return reverse(*operands)


def _partial_eval_under_checkpoint(*args: Any) -> Any:
    """Wrap the reverse body in a `jit`, and use the rule of that."""
    equation: JaxprEqn = args[-1]
    reverse = jax.jit(lambda *operands: equation.params["reverse"](*operands))
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(reverse)(*(atom.aval for atom in equation.invars)).eqns
    call = call.replace(invars=equation.invars, outvars=equation.outvars)
    rule: Any = partial_eval.partial_eval_jaxpr_custom_rules[call.primitive]
    return rule(*args[:-1], call)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    start: int,
    results: int,
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    # If only the tangents are mapped, as in `jacfwd`, the results must not be.
    axis = None if all(axis is None for axis in axes[:start]) else 0

    def batched(function: Function) -> Function:
        def in_two(*operands: Array) -> tuple:
            outputs = function(*operands)
            return outputs[:results], outputs[results:]

        return jax.vmap(in_two, tuple(axes), (axis, 0))

    bodies = batched(params["forward"]), batched(params["reverse"])
    values, tangents = _either(*bodies, operands, start, params["choice"])
    return [*values, *tangents], [axis] * len(values) + [0] * len(tangents)


_jvp_p = Primitive("jaxops_jvp")
_jvp_p.multiple_results = True
_jvp_p.def_impl(_evaluate)
_jvp_p.def_effectful_abstract_eval(lambda *_, types, side_effects, **__: (types, side_effects))
mlir.register_lowering(_jvp_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_jvp_p] = lambda xs, dxs, forward, **_: jvp_of_nonzero(forward, tuple(xs), dxs)
register_batching(_jvp_p, _batch)
partial_eval.custom_partial_eval_rules[_jvp_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[_jvp_p] = _partial_eval_under_checkpoint
