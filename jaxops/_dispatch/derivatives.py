"""Give a kernel every derivative, although it has only a forward and a backward pass.

A `jax.custom_vjp` supports neither forward mode nor, when it wraps kernels, second derivatives.
`with_reference` keeps the kernels for values and for first-order reverse mode, and takes all other
derivatives from a plain JAX function that computes the same thing, at that function's speed,
unless the operation has `Shortcuts`.
`linear` and `differentiate_as` serve the kernels that have no backward pass of their own.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxops._dispatch.active import floats, jvp_in, nonzero, vjp_in, with_float0
from jaxops._dispatch.choice import Choice
from jaxops._dispatch.forward_mode import forward_mode_from
from jaxops._dispatch.guard import Function, Guard, PyTree, guarded
from jaxops._dispatch.linear_map import Rules, linear_map
from jaxops._dispatch.sharding import vary_alike


class Shortcuts(NamedTuple):
    """What an operation may know of its own derivatives. The functions must have them all.

    The flags `used` are for the leaves of `floats(result)`, and say which have a cotangent.
    """

    itself: Function  # What an enclosing derivative sees in place of `fast`.
    # used -> the positions of the arguments' leaves that the gradient can reach.
    reaches: Callable[[Sequence[bool]], Collection[int]]
    # used -> a function that gives just those leaves, if zeros for the others might meet a NaN.
    pruned: Callable[[Sequence[bool]], Function | None]
    # (args, active, their tangents) -> the tangents of those leaves, faster than the reference's.
    tangents: Function | None


def with_reference(
    fast: Function,
    reference: Function,
    guard: Guard | None = None,
    *,
    shortcuts: Shortcuts | None = None,
    choices: tuple[Choice | None, Choice | None] = (None, None),
) -> Function:
    """Return `fast`, with the derivatives that it lacks taken from `reference`.

    Call the result under a `jit` that is kept: its rule makes new closures each time it is traced.
    No function here may close over a traced value.

    Args:
        fast: A function that supports `jax.vjp`, usually a `jax.custom_vjp` around two kernels.
            Its arguments and its result are pytrees of arrays of any dtype.
        reference: The same function in plain JAX, with the same output types and no side effects.
        guard: None if `fast` is plain JAX. Its fallback must support `jax.vjp`.
        shortcuts: What to use in place of `reference`, where there is something better.
        choices: What `explain` lists for `fast`, and for the tangents that `jax.linearize` leaves.
    """
    with_choice = functools.partial(differentiate_as, choice=choices[0])

    def jvp_rule(args: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        active, tangents = nonzero(jax.tree.leaves(tangents))
        # An enclosing derivative must never reach the kernels. So hide their inputs from it, and
        # give it another function to differentiate in place of their outputs.
        hidden_args = lax.stop_gradient(args)
        out, pullback = guarded(lambda *args: vjp_in(fast, args, active), guard, *hidden_args)
        out = with_choice(shortcuts.itself if shortcuts else reference, args, value=out)
        # Save the inputs themselves: an enclosing scan would store the hidden ones a second time.
        pullback = _substitute(pullback, old=hidden_args, new=args)
        shapes = jax.tree.map(jax.typeof, out)

        def push_forward(saved: PyTree, tangents: list[Array]) -> PyTree:
            args, _ = saved
            return floats(jvp_in(reference, args, active, tangents)[1])

        def pull_back(saved: PyTree, cotangents: PyTree, used: Sequence[bool]) -> list[Array]:
            (args, pullback), given = saved, _used(cotangents, used)
            if pruned := shortcuts and shortcuts.pruned(used):
                return grads_of(pruned)(args, given)
            hidden = lax.stop_gradient((args, with_float0(shapes, cotangents), pullback))
            grads = guarded(kernel_grads, guard and guard.map(grads_of), *hidden)
            plain = grads_of(lambda *args: _used(reference(*args), used))
            return _differentiable(grads, plain, shortcuts, (args, given), active, used)

        def reaches(used: Sequence[bool]) -> list[bool]:
            reached = shortcuts.reaches(used) if shortcuts else active
            return [n in reached for n in active]

        def kernel_grads(args: PyTree, cotangents: PyTree, pullback: Function) -> list[Array]:
            return pullback(cotangents)[0]

        def grads_of(function: Function) -> Function:
            return lambda args, cotangents, *_: vjp_in(function, args, active)[1](cotangents)[0]

        rules = Rules(push_forward, push_forward, transpose=pull_back, reaches=reaches)
        tangents = linear_map(
            rules, (args, pullback), tangents, like=floats(out), choice=choices[1]
        )
        return out, with_float0(shapes, tangents)

    def primal(*args: PyTree) -> PyTree:
        # End with the same primitive as the rule, so that vmap puts the mapped axis in the same
        # place for both. JAX assumes that, and would otherwise silently mix up the axes.
        return with_choice(reference, args, value=guarded(fast, guard, *args))

    function = jax.custom_jvp(primal)
    function.defjvp(jvp_rule, symbolic_zeros=True)
    return function


def _differentiable(
    grads: list[Array],
    plain: Function,
    shortcuts: Shortcuts | None,
    fixed: PyTree,
    active: list[int],
    used: Sequence[bool],
) -> list[Array]:
    """`grads`, which equal `plain(*fixed)` for `fixed` = (args, the `used` cotangents).

    With J the Jacobian, v . grads is cotangents . (J v). So the gradient of a gradient takes just
    one forward and one backward pass of `shortcuts.tangents`.
    """
    if shortcuts is None or (tangents_of := shortcuts.tangents) is None:
        return differentiate_as(plain, fixed, value=grads)
    unreached = set(range(len(jax.tree.leaves(fixed[0])))).difference(shortcuts.reaches(used))

    def jvp_rule(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        fixed, grads = primals
        perturbed, tangents = nonzero(jax.tree.leaves(tangents[0]))

        def push_forward(fixed: PyTree, tangents: list[Array]) -> list[Array]:
            return jvp_in(plain, fixed, perturbed, tangents)[1]

        def pull_back(fixed: PyTree, vs: list[Array], has_v: Sequence[bool]) -> list[Array]:
            def product(args: PyTree, cotangents: list[Array]) -> Array:
                along = list(itertools.compress(active, has_v)), _used(vs, has_v)
                pairs = zip(cotangents, _used(tangents_of(args, *along), used), strict=True)
                return sum((jnp.sum(a * b).astype(float) for a, b in pairs), jnp.zeros(()))

            return vjp_in(product, fixed, perturbed)[1](jnp.ones(()))[0]

        def reaches(_: Sequence[bool]) -> list[bool]:
            return [n not in unreached for n in perturbed]

        rules = Rules(push_forward, push_forward, transpose=pull_back, reaches=reaches)
        tangents = linear_map(rules, fixed, tangents, like=grads)
        return differentiate_as(plain, fixed, value=grads), tangents

    known = jax.custom_jvp(lambda fixed, grads: differentiate_as(plain, fixed, value=grads))
    known.defjvp(jvp_rule, symbolic_zeros=True)
    function = forward_mode_from(lambda fixed, _: plain(*fixed), known)
    return differentiate_as(function, (fixed, grads), value=grads)


def _used(tree: PyTree, used: Sequence[bool]) -> list[Array]:
    return list(itertools.compress(jax.tree.leaves(floats(tree)), used))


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
    rules = Rules(
        evaluate=lambda *args: jaxpr_as_fun(traced)(*jax.tree.leaves(args)),
        differentiate=lambda fixed, xs: with_jvp(fixed, *xs),
        transpose=lambda fixed, cotangents, _: transpose(fixed, cotangents),
    )
    return linear_map(rules, fixed, xs, like=like, traced=traced)


def differentiate_as(
    function: Function, args: PyTree, *, value: PyTree, choice: Choice | None = None
) -> PyTree:
    """Return `value`, which must equal `function(*args)`, with the derivatives of that call.

    A `jax.custom_jvp` would be simpler, but on jax 0.10.2 and 0.11.2 the gradient of a scan drops
    the custom rules in its body, and the next derivative would then be silently wrong.
    """
    rules = Rules(
        evaluate=lambda args, value: value,
        differentiate=lambda args, value: function(*args),
        transpose=lambda args, cotangents, _: cotangents,
    )
    return linear_map(rules, args, value, like=value, choice=choice)


def _substitute(tree: PyTree, *, old: PyTree, new: PyTree) -> PyTree:
    """Wherever `tree` holds a leaf of `old`, put the corresponding leaf of `new`."""
    replacements = dict(zip(map(id, jax.tree.leaves(old)), jax.tree.leaves(new), strict=True))
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), tree)
