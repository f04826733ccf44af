"""Cells derived from a cell, which give some of its derivatives and run on the time loop in turn.

One carries a tangent beside each value, for the gradient of a gradient. The other lacks the results
that have no cotangent: `lax.scan` never differentiates those, and zeros would not cancel a NaN.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell import trace
from jaxops._cell.parts import LINEAR, Parts
from jaxops._dispatch.active import floats
from jaxops._dispatch.derivatives import Shortcuts
from jaxops._dispatch.guard import Function
from jaxops._ops.recurrent.reference import Shared

# (cell, weights, carry, reset_carry, x, live, clear) -> (carry, y), with time first.
Rerun = Callable[..., tuple[Any, Any]]
Arrays = Mapping[int, Array]  # By the cell's variable.

_UNREAD = -1  # In place of a variable: a flag, or an input that only gives the number of steps.


def shortcuts(
    parts: Parts, args: tuple, loop: Function, plain: Function, rerun: Rerun | None, platform: str
) -> Shortcuts:
    """For a `loop` with the arguments of `reference.loop`. With no `rerun`, `plain` serves."""
    cell, variables = parts.cell, _variables(parts, *args)
    results = [k for k, v in enumerate(cell.results) if trace.is_float(cell.types[v])]

    def reaches(used: Sequence[bool]) -> set[int]:
        found = _sources(parts, itertools.compress(results, used), _without_slope(parts))
        return {n for n, v in enumerate(variables) if v in found}

    def pruned(used: Sequence[bool]) -> Function | None:
        kept = list(itertools.compress(results, used))
        stops = _without_slope(parts)
        unused = _sources(parts, results, stops) - stops - _sources(parts, kept, stops)
        in_loop = cell.needed(cell.results, (*parts.constants, *parts.inputs))
        if all(e.operation.name in LINEAR or unused.isdisjoint(e.outputs) for e in in_loop):
            return None
        if rerun is None:
            return lambda *args: [jax.tree.leaves(plain(*args))[k] for k in kept]
        return functools.partial(_run_pruned, parts, kept, rerun)

    def tangents(args: tuple, active: list[int], directions: list[Array]) -> list[Array]:
        leaves, tree = jax.tree.flatten(args)
        given = dict(zip(active, directions, strict=True))
        d_args = tree.unflatten(map(given.get, range(len(leaves))))
        return _run_tangents(parts, results, rerun, args, d_args)

    if any(trace.has_backward_rule(e.operation.source) for e in cell.equations):
        # A `custom_vjp` has no tangents, and an enclosing derivative sees its forward rule.
        return Shortcuts(lambda *args: jax.vjp(plain, *args)[0], reaches, pruned, tangents=None)
    if rerun is None or platform != "cpu":  # Only there is the larger cell known to be faster.
        return Shortcuts(plain, reaches, pruned, tangents=None)
    return Shortcuts(loop, reaches, pruned, tangents)


def _run_pruned(parts: Parts, kept: Sequence[int], rerun: Rerun, *args: Any) -> list[Array]:
    """The results with the positions `kept`."""
    (constants, carry, resets, x), found = _by_variable(parts, *args), _sources(parts, kept, ())
    carry, resets = ({v: a for v, a in old.items() if v in found} for old in (carry, resets))
    outputs = [k for k in kept if k >= len(parts.carry)]
    with_slope = _sources(parts, kept, _without_slope(parts))

    def step(*args: Arrays) -> tuple[Arrays, Arrays]:
        # A leaf that is needed only for its value stays in the carry, but must get no cotangent.
        new, ys = _step(parts, outputs, *args)
        return {v: a if v in with_slope else lax.stop_gradient(a) for v, a in new.items()}, ys

    return _pick(parts, kept, *rerun(step, constants, carry, resets or None, x, *args[3:]))


def _run_tangents(
    parts: Parts, kept: Sequence[int], rerun: Any, args: tuple, d_args: tuple
) -> list[Array]:
    """The tangents of the results with the positions `kept`. In `d_args`, None is zeros."""
    constants, carry, resets, x = _by_variable(parts, *args)
    d_constants, d_carry, d_resets, d_x = given = _by_variable(parts, *d_args, like=args[2][0])
    # As in `lax.scan`, a leaf that nothing moves gets no zeros, which might meet an infinite slope.
    moved, stops = {v for arrays in given for v in arrays}, _without_slope(parts)
    moving = [v for k, v in enumerate(parts.carry) if moved & _sources(parts, [k], stops)]
    d_carry = {v: d_carry.get(v, jnp.zeros_like(carry[v])) for v in moving}
    d_resets = {v: d_resets.get(v, jnp.zeros_like(resets[v])) for v in moving if resets}
    outputs = [k for k in kept if k >= len(parts.carry)]

    def step(*pairs: tuple[Arrays, Arrays]) -> tuple:
        def of_moved(*moved: Arrays) -> tuple:
            known = ({**old, **new} for (old, _), new in zip(pairs, moved, strict=True))
            new, ys = _step(parts, outputs, *known)
            return ({v: new[v] for v in moving}, ys), new

        primals = [{v: old[v] for v in tangents} for old, tangents in pairs]
        _, (d_new, d_ys), new = jax.jvp(of_moved, primals, [d for _, d in pairs], has_aux=True)
        return (new, d_new), d_ys

    pairs = (constants, d_constants), (carry, d_carry), (resets, d_resets) if resets else None
    (_, d_last), d_ys = rerun(step, *pairs, (x, d_x), *args[3:])
    return _pick(parts, kept, {**jax.tree.map(jnp.zeros_like, floats(carry)), **d_last}, d_ys)


def _step(
    parts: Parts, outputs: Sequence[int], constants: Arrays, carry: Arrays, x: Arrays
) -> tuple[Arrays, Arrays]:
    """These leaves of the new carry, and the `outputs` by their positions among the results."""
    cell = parts.cell
    x = {v: a.reshape(cell.types[v].shape) for v, a in x.items() if v != _UNREAD}
    positions = [*map(parts.carry.index, carry), *outputs]
    values = cell.evaluate([cell.results[k] for k in positions], {**constants, **carry, **x})
    values = dict(zip(positions, map(jnp.asarray, values), strict=True))
    return {v: values[parts.carry.index(v)] for v in carry}, {k: values[k] for k in outputs}


def _pick(parts: Parts, kept: Sequence[int], last: Arrays, outputs: Arrays) -> list[Array]:
    return [last[parts.carry[k]] if k < len(parts.carry) else outputs[k] for k in kept]


def _variables(parts: Parts, shared: Shared, carry: Any, inputs: Any, *flags: Any) -> list[int]:
    """The cell's variable for each leaf of the loop's arguments."""
    constants, per_sequence = ({v: v for v in arrays} for arrays in shared[:2])
    names = constants, per_sequence, shared.reset_carry and parts.carry, parts.carry
    return jax.tree.leaves((names, parts.inputs or _UNREAD, jax.tree.map(lambda _: _UNREAD, flags)))


def _by_variable(
    parts: Parts, shared: Shared, carry: Any, inputs: Any, *flags: Any, like: Array | None = None
) -> list[Arrays]:
    """The constants, carry, reset carry and inputs. A sequence's own vectors become inputs."""
    *leading, _ = (inputs[0] if like is None else like).shape
    own = jax.tree.map(
        lambda a: lax.broadcast(a.reshape(*leading[1:], -1), leading[:1]), dict(shared.per_sequence)
    )
    groups = (
        shared.constants.items(),
        zip(parts.carry, carry, strict=True),
        zip(parts.carry, shared.reset_carry or (), strict=False),
        [*zip(parts.inputs or [_UNREAD], inputs, strict=True), *own.items()],
    )
    return [{v: a for v, a in pairs if a is not None} for pairs in groups]


def _without_slope(parts: Parts) -> set[int]:
    """The variables through which no derivative passes."""
    cell = parts.cell
    stopped = {e.outputs[0] for e in cell.equations if e.operation.name == "stop_gradient"}
    return stopped | {v for v, like in enumerate(cell.types) if not trace.is_float(like)}


def _sources(parts: Parts, positions: Iterable[int], stops: Collection[int]) -> set[int]:
    """The variables that these results depend on, over any number of steps."""
    cell, positions = parts.cell, list(positions)
    found = {cell.results[k] for k in positions}
    found |= {old for k, old in enumerate(parts.carry) if k in positions}  # Padding keeps it.
    while True:
        found |= {new for old, new in zip(parts.carry, cell.results, strict=False) if old in found}
        equations = cell.needed(found, (*stops, *parts.constants, *parts.inputs))
        if not (more := {v for e in equations for v in e.inputs} - found):
            return found
        found |= more
