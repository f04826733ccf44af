"""The inside of a call that a `Trace` does not inline, as a trace of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._cell import trace
from jaxops._cell.trace import Operation, Trace

Opened = tuple[Trace, list[Any]]  # With its constants.

_LONGEST_UNROLLED = 32


def body(operation: Operation) -> Opened:
    """The body of a function with a custom derivative."""
    return trace.flatten(trace.body(operation.source), with_rules=False)


def pushforward(operation: Operation, active: Sequence[int]) -> Opened:
    """From the operands and the `active` ones' tangents, to the results and theirs."""

    def jvp(operands: list[Any], tangents: list[Any]) -> Any:
        def function(*moved: Any) -> Sequence[Any]:
            replaced = dict(zip(active, moved, strict=True))
            return operation(*(replaced.get(n, x) for n, x in enumerate(operands)))

        return jax.jvp(function, [operands[n] for n in active], tangents)

    types = [atom.aval for atom in operation.source.invars]
    return trace.flatten(jax.make_jaxpr(jvp)(types, [types[n] for n in active]), with_rules=False)


def unrolled(operation: Operation) -> Opened | None:
    """A short `scan`, such as the substeps of a solver. None for anything else."""
    eqn: Any = operation.source
    if operation.name != "scan" or eqn.params["length"] not in range(1, _LONGEST_UNROLLED + 1):
        return None
    step, constants = trace.flatten(eqn.params["jaxpr"], with_rules=False)
    if (len(step.arguments), len(step.results)) != (len(eqn.invars), len(eqn.outvars)):
        return None

    def count_unsliced(outer: Sequence[Any], inner: Sequence[int]) -> int:
        return sum(a.aval.ndim == step.types[v].ndim for a, v in zip(outer, inner, strict=True))

    # The operands are constants, then the carry, and from `first_x` on the scanned arrays.
    first_x = count_unsliced(eqn.invars, step.arguments)
    carried = count_unsliced(eqn.outvars, step.results)
    order = slice(None, None, -1 if eqn.params["reverse"] else 1)

    def loop(*operands: Any) -> list[Any]:
        fixed, carry, ys = operands[: first_x - carried], operands[first_x - carried : first_x], []
        for t in range(eqn.params["length"])[order]:
            values = *constants, *fixed, *carry, *(x[t] for x in operands[first_x:])
            known = dict(zip((*step.constants, *step.arguments), values, strict=True))
            results = step.evaluate(step.results, known)
            carry = results[:carried]
            ys.append(results[carried:])
        return [*carry, *map(jnp.stack, zip(*ys[order], strict=True))]

    return trace.flatten(jax.make_jaxpr(loop)(*(a.aval for a in eqn.invars)), with_rules=False)
