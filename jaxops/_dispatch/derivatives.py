"""Give a kernel every derivative, although it has only a forward and a backward pass.

A `jax.custom_vjp` supports neither forward mode nor, when it wraps kernels, second derivatives.
`with_reference` keeps the kernels for values and for first-order reverse mode, and takes all other
derivatives from a plain JAX function that computes the same thing, at that function's speed.
`linear` and `differentiate_as` serve the kernels that have no backward pass of their own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

from jaxops._dispatch.choice import Choice, record
from jaxops._dispatch.guard import ClosedJaxpr, Function, Guard, PyTree, guarded
from jaxops._dispatch.primitives import register_batching
from jaxops._dispatch.sharding import vary_alike


def with_reference(
    fast: Function, reference: Function, guard: Guard | None = None, *, choice: Choice | None = None
) -> Function:
    """Return `fast`, with the derivatives that it lacks taken from `reference`.

    Call the result under a `jit` that is kept: its rule makes new closures each time it is traced.
    No function here may close over a traced value.

    Args:
        fast: A function that supports `jax.vjp`, usually a `jax.custom_vjp` around two kernels.
            Its arguments and its result are pytrees of arrays of any dtype.
        reference: The same function in plain JAX, with the same output types and no side effects.
        guard: None if `fast` is plain JAX. Its fallback must support `jax.vjp`.
        choice: What `explain` adds wherever `reference` runs.
    """

    def recorded(tree: PyTree) -> PyTree:
        (first, *others), structure = jax.tree.flatten(tree)
        return structure.unflatten([record(choice, first) if choice else first, *others])

    def for_derivatives(*args: PyTree) -> PyTree:
        return reference(*recorded(args))

    def jvp_rule(args: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        active, tangents = _nonzero(jax.tree.leaves(tangents))
        # An enclosing derivative must never reach the kernels. So hide their inputs from it, and
        # give it the reference to differentiate in place of their outputs.
        hidden_args = lax.stop_gradient(args)
        out, pullback = guarded(lambda *args: _vjp(fast, args, active), guard, *hidden_args)
        out = differentiate_as(for_derivatives, args, value=out)
        # Save the inputs themselves: an enclosing scan would store the hidden ones a second time.
        pullback = _substitute(pullback, old=hidden_args, new=args)

        shapes = jax.tree.map(jax.typeof, out)

        def with_float0(floats: PyTree) -> PyTree:
            return jax.tree.map(
                lambda y, d: np.zeros(y.shape, jax.float0) if d is None else d, shapes, floats
            )

        def push_forward(saved: PyTree, tangents: list[Array]) -> PyTree:
            args, _ = saved
            return _floats(_jvp(reference, args, active, tangents)[1])

        def pull_back(saved: PyTree, cotangents: PyTree) -> list[Array]:
            (args, pullback), cotangents = saved, with_float0(cotangents)
            hidden = lax.stop_gradient((args, cotangents, pullback))
            grads = guarded(kernel_grads, guard and guard.map(grads_of), *hidden)
            return differentiate_as(grads_of(reference), (args, cotangents), value=grads)

        def kernel_grads(args: PyTree, cotangents: PyTree, pullback: Function) -> list[Array]:
            return pullback(cotangents)[0]

        def grads_of(function: Function) -> Function:
            return lambda args, cotangents, *_: _vjp(function, args, active)[1](cotangents)[0]

        rules = _Rules(evaluate=push_forward, differentiate=push_forward, transpose=pull_back)
        # Reverse mode transposes this record away.
        tangents = _linear_map(rules, (args, pullback), recorded(tangents), like=_floats(out))
        return out, with_float0(tangents)

    def primal(*args: PyTree) -> PyTree:
        # End with the same primitive as the rule, so that vmap puts the mapped axis in the same
        # place for both. JAX assumes that, and would otherwise silently mix up the axes.
        return differentiate_as(reference, args, value=guarded(fast, guard, *args))

    function = jax.custom_jvp(primal)
    function.defjvp(jvp_rule, symbolic_zeros=True)
    return function


def linear(kernel: Function, plain: Function) -> Function:
    """Return `kernel(fixed, *xs)`, linear in `xs`, with the derivatives and transpose of `plain`.

    A `jax.custom_jvp` alone would not do: a caller's own derivative rule may transpose the call.
    """

    def run(fixed: PyTree, *xs: Array) -> PyTree:
        return _apply_linear(kernel, with_jvp, _transposed(plain, xs), fixed, xs)

    with_jvp = jax.custom_jvp(run)  # The kernel computes the value under a derivative too.
    with_jvp.defjvp(lambda args, tangents: (run(*args), jax.jvp(plain, args, tangents)[1]))
    return lambda *args: run(*vary_alike(args))


def unchecked(function: Function, plain: Function | None = None) -> Function:
    """Return `function(index, *xs)`, linear in `xs`, hidden from `checkify` with its derivatives.

    `checkify` reports a padding id even in the mode "drop", and fails on the gradient of
    `take_along_axis`. If JAX cannot transpose `function`, give `plain`, an equal one that it can.
    """

    def run(index: PyTree, *xs: PyTree) -> PyTree:
        transpose = unchecked(_transposed(plain or function, xs))
        return _apply_linear(function, with_jvp, transpose, index, xs)

    def jvp_rule(args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        if any(x.dtype == jax.float0 for x in jax.tree.leaves(tangents[1:])):
            return run(*args), jax.jvp(function, args, tangents)[1]  # Zeros, for integers.
        return run(*args), run(args[0], *tangents[1:])

    with_jvp = jax.custom_jvp(run)
    with_jvp.defjvp(jvp_rule)
    return functools.wraps(function)(lambda *args: run(*vary_alike(args)))


def recomputed(function: Function, fixed: PyTree, x: Array) -> PyTree:
    """`function(fixed, x)`, linear in `x`, whose transpose saves only `fixed`.

    That is `jax.checkpoint` for a tangent, which cannot be transposed under `jax_remat3`.
    """
    return _apply_linear(function, function, _transposed(function, (x,)), fixed, (x,))


def _transposed(function: Function, xs: PyTree) -> Function:
    types = jax.tree.map(jax.typeof, xs)
    return lambda fixed, cotangents: jax.linear_transpose(
        functools.partial(function, fixed), *types
    )(cotangents)


def _apply_linear(
    function: Function, with_jvp: Function, transpose: Function, fixed: PyTree, xs: PyTree
) -> PyTree:
    traced, like = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(fixed, *xs)
    rules = _Rules(
        evaluate=lambda *args: jaxpr_as_fun(traced)(*jax.tree.leaves(args)),
        differentiate=lambda fixed, xs: with_jvp(fixed, *xs),
        transpose=transpose,
    )
    return _linear_map(rules, fixed, xs, like=like, traced=traced)


def differentiate_as(function: Function, args: PyTree, *, value: PyTree) -> PyTree:
    """Return `value`, which must equal `function(*args)`, with the derivatives of that call.

    A `jax.custom_jvp` would be simpler, but on jax 0.10.2 and 0.11.2 the gradient of a scan drops
    the custom rules in its body, and the next derivative would then be silently wrong.
    """
    rules = _Rules(
        evaluate=lambda args, value: value,
        differentiate=lambda args, value: function(*args),
        transpose=lambda args, cotangents: cotangents,
    )
    return _linear_map(rules, args, value, like=value)


def _floats(tree: PyTree) -> PyTree:
    """None in place of each leaf that has no derivative."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def _substitute(tree: PyTree, *, old: PyTree, new: PyTree) -> PyTree:
    """Wherever `tree` holds a leaf of `old`, put the corresponding leaf of `new`."""
    replacements = dict(zip(map(id, jax.tree.leaves(old)), jax.tree.leaves(new), strict=True))
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), tree)


# Derivatives with respect to the `active` leaves only. Integers and booleans are never active.


def jvp_of_nonzero(function: Function, args: PyTree, tangents: Sequence[Any]) -> PyTree:
    """`jax.jvp` for a primitive's rule, which has one tangent for each leaf, maybe a symbolic 0."""
    return _jvp(function, args, *_nonzero(tangents))


def _nonzero(tangents: Sequence[Any]) -> tuple[list[int], list[Array]]:
    """The positions and the values of the tangents that are not known to be zero."""
    active = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)]
    return active, [tangents[i] for i in active]


def _restrict(function: Function, args: PyTree, active: list[int]) -> tuple[Function, list[Array]]:
    """`function` as a function of one list, the active leaves of `args`; and that list."""
    leaves, tree = jax.tree.flatten(args)

    def restricted(active_leaves: list[Array]) -> PyTree:
        replacements = dict(zip(active, active_leaves, strict=True))
        return function(*tree.unflatten(replacements.get(i, x) for i, x in enumerate(leaves)))

    return restricted, [leaves[i] for i in active]


def _jvp(function: Function, args: PyTree, active: list[int], tangents: list[Array]) -> PyTree:
    restricted, primals = _restrict(function, args, active)
    return jax.jvp(restricted, (primals,), (tangents,))


def _vjp(function: Function, args: PyTree, active: list[int]) -> tuple[PyTree, Function]:
    return jax.vjp(*_restrict(function, args, active))


# The primitive: a linear map whose value, derivative and transpose are chosen independently.


class _Rules(NamedTuple):
    """How to treat a map that depends on `fixed` and is applied to `linear`."""

    evaluate: Function  # (fixed, linear) -> result
    differentiate: Function  # Equal in value to `evaluate`; this is the one that jvp sees.
    transpose: Function  # (fixed, cotangents of the result) -> cotangents of `linear`


def _linear_map(
    rules: _Rules, fixed: PyTree, linear: PyTree, *, like: PyTree, traced: ClosedJaxpr = None
) -> PyTree:
    """Apply the primitive to pytrees. The result is typed like `like`, or like `traced`'s results.

    Tracing `rules.evaluate` for its types would slow down every gradient, which never runs it.
    """
    fixed_leaves, fixed_tree = jax.tree.flatten(fixed)
    linear_leaves, linear_tree = jax.tree.flatten(linear)
    like_leaves, out_tree = jax.tree.flatten(like)
    types = tuple(traced.out_avals if traced else map(jax.typeof, like_leaves))
    effects = frozenset(traced.effects if traced else ())

    def on_leaves(rule: Function, tree: Any) -> Function:
        return lambda a, b: jax.tree.leaves(rule(fixed_tree.unflatten(a), tree.unflatten(b)))

    flat_rules = _Rules(*map(on_leaves, rules, (linear_tree, linear_tree, out_tree)))
    bind = functools.partial(_linear_map_p.bind, types=types, side_effects=effects)
    outputs = bind(*fixed_leaves, *linear_leaves, rules=flat_rules, start=len(fixed_leaves))
    return out_tree.unflatten(outputs)


# The primitive's rules. Its operands are linear from the position `start` on.


def _evaluate(*operands: Array, rules: _Rules, start: int, **_: Any) -> list[Array]:
    return rules.evaluate(operands[:start], operands[start:])


def _differentiate(
    operands: Sequence[Array], tangents: Sequence[Any], *, rules: _Rules, start: int, **_: Any
) -> tuple[list[Array], list[Array]]:
    return jvp_of_nonzero(rules.differentiate, (operands[:start], operands[start:]), tangents)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, rules: _Rules, start: int, **_: Any
) -> Sequence[Array | None]:
    grads = rules.transpose(operands[:start], [ad.instantiate_zeros(c) for c in cotangents])
    return [None] * start + [
        grad if ad.is_undefined_primal(operand) else None
        for operand, grad in zip(operands[start:], grads, strict=True)
    ]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, rules: _Rules, start: int, **_: Any
) -> tuple[list[Array], list[int]]:
    fixed_axes, linear_axes = tuple(axes[:start]), tuple(axes[start:])

    def batched(rule: Function) -> Function:
        return lambda a, b: jax.vmap(rule, (fixed_axes, linear_axes))(tuple(a), tuple(b))

    def transpose(fixed: Sequence[Array], cotangents: list[Array]) -> list[Array]:
        grads = jax.vmap(rules.transpose, (fixed_axes, 0))(tuple(fixed), cotangents)
        return [
            grad.sum(0) if axis is None else jnp.moveaxis(grad, 0, axis)
            for grad, axis in zip(grads, linear_axes, strict=True)
        ]

    new = _Rules(batched(rules.evaluate), batched(rules.differentiate), transpose)
    fixed, linear = operands[:start], operands[start:]
    traced, like = jax.make_jaxpr(new.evaluate, return_shape=True)(fixed, linear)
    outputs = _linear_map(new, fixed, linear, like=like, traced=traced)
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
