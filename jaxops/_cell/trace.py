"""A function as a flat list of equations, with all that it closes over taken out as operands.

Two traces are equal if they compute the same thing and have the same custom derivative rules. So a
caller's function can be traced at each call, and still share one compilation.
"""

import dataclasses
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend import core

# Calls that only wrap their body, and the parameter that holds it.
_TRANSPARENT = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "jaxops_batched": "body",
}
# The last is what the others and `checkpoint` become under JAX's coming defaults.
WITH_RULE = "custom_jvp_call", "custom_vjp_call", "call_hi_primitive"


class _TracedRuleError(Exception):
    """A custom derivative rule closes over a traced value, which cannot be made an operand."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """A primitive with its parameters and the types of its operands."""

    key: Hashable
    source: core.JaxprEqn = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return self.source.primitive.name

    def __call__(self, *operands: Any) -> Sequence[Any]:
        primitive = self.source.primitive
        with self.source.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.source.params))
        return results if primitive.multiple_results else [results]


class Equation(NamedTuple):
    """Each variable is an index into `Trace.types`."""

    operation: Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Trace:
    """No call is left that can be inlined, and no equation is unused or needlessly repeated."""

    types: tuple[Any, ...]  # Of each variable.
    constants: tuple[int, ...]
    arguments: tuple[int, ...]
    equations: tuple[Equation, ...]
    results: tuple[int, ...]
    literals: Mapping[int, Any] = dataclasses.field(compare=False)  # Scalars.
    literal_bytes: tuple[tuple[int, bytes], ...]  # Unlike numbers, these tell 0 from -0.
    # A custom rule closes over a traced value. Equality means nothing then, so do not cache this.
    hides_rule: bool = False

    @property
    def has_effects(self) -> bool:
        return any(equation.operation.source.effects for equation in self.equations)

    def needed(
        self, results: Iterable[int], known: Iterable[int], *, effects: bool = False
    ) -> list[Equation]:
        """The equations from the `known` variables to `results`, and maybe those with effects."""
        return _needed(self.equations, results, known, effects)

    def evaluate(
        self, results: Sequence[int], known: Mapping[int, Any], *, effects: bool = False
    ) -> list[Any]:
        """The values of `results`, from the equations that are `needed`."""
        values = {**self.literals, **known}
        for operation, inputs, outputs in _needed(self.equations, results, known, effects):
            values.update(zip(outputs, operation(*(values[v] for v in inputs)), strict=True))
        return [values[v] for v in results]


def trace(function: Callable[..., Any], *types: Any) -> tuple[Trace, list[Any], Any]:
    """The trace, the values of its constants, and the shapes of the function's result."""
    # The lambda keeps the function, and so its tracers, out of JAX's caches.
    jaxpr, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*types)
    try:
        flat, constants = flatten(jaxpr, with_rules=True)
    except _TracedRuleError:
        flat, constants = flatten(jaxpr, with_rules=False)
        flat = dataclasses.replace(flat, hides_rule=True)
    return flat, constants, result


def flatten(jaxpr: Any, *, with_rules: bool) -> tuple[Trace, list[Any]]:
    """A jaxpr's trace and constants. Without `with_rules`, equality ignores its custom rules."""
    types: list[Any] = []
    constants: dict[int, tuple[int, Any]] = {}  # By the value's id.
    literals: dict[Hashable, tuple[int, Any]] = {}
    equations: dict[Hashable, Equation] = {}

    def new(aval: Any) -> int:
        types.append(aval)
        return len(types) - 1

    def given(aval: Any, value: Any, *, is_literal: bool) -> int:
        is_literal = is_literal and not aval.shape and not isinstance(value, jax.Array)
        table: Any = literals if is_literal else constants
        key = (aval, np.asarray(value).tobytes()) if is_literal else id(value)
        if key not in table:
            table[key] = new(aval), value
        return table[key][0]

    def inline(closed: Any, operands: Sequence[int]) -> list[int]:
        opened, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        names = dict(zip(opened.invars, operands, strict=True))
        for var, value in zip(opened.constvars, consts, strict=True):
            names[var] = given(var.aval, value, is_literal=False)

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                return given(atom.aval, atom.val, is_literal=True)
            return names[atom]

        for eqn in opened.eqns:
            inputs = tuple(map(read, eqn.invars))
            if eqn.primitive.name in _TRANSPARENT:
                outputs = inline(eqn.params[_TRANSPARENT[eqn.primitive.name]], inputs)
            else:
                operation = _operation(eqn, with_rules)
                ignores_rule = not with_rules and eqn.primitive.name in WITH_RULE
                # Merged, two calls would clip the sum of their cotangents.
                is_unique = eqn.effects or ignores_rule or has_backward_rule(eqn)
                key = len(equations) if is_unique else (operation, inputs)
                if key not in equations:
                    outputs = tuple(new(var.aval) for var in eqn.outvars)
                    equations[key] = Equation(operation, inputs, outputs)
                outputs = equations[key].outputs
            names.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, opened.outvars))

    arguments = tuple(new(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars)
    results = tuple(inline(jaxpr, arguments))
    flat = Trace(
        types=tuple(types),
        constants=tuple(var for var, _ in constants.values()),
        arguments=arguments,
        equations=tuple(_needed(list(equations.values()), results, (), effects=True)),
        results=results,
        literals=dict(literals.values()),
        literal_bytes=tuple((v, np.asarray(x).tobytes()) for v, x in literals.values()),
    )
    return flat, [value for _, value in constants.values()]


def body(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of a call `WITH_RULE`."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"]
    call: Any = jax.jit(lambda *operands: Operation(None, eqn)(*operands))
    return call.trace(*(atom.aval for atom in eqn.invars)).lojax.jaxpr


def is_float(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)


def has_backward_rule(eqn: core.JaxprEqn) -> bool:
    """Whether it is or holds a `custom_vjp`, whose rule need not be linear in the cotangents."""
    if eqn.primitive.name in WITH_RULE:
        return eqn.primitive.name != "custom_jvp_call"
    inner = (other for jaxpr in core.jaxprs_in_params(eqn.params) for other in jaxpr.eqns)
    return any(map(has_backward_rule, inner))


def differentiable(operation: Operation) -> tuple[int, ...]:
    """The operands that may have a cotangent. What a custom rule closes over has none."""
    eqn = operation.source
    first = eqn.params.get("num_consts", 0) if operation.name in WITH_RULE else 0
    return tuple(n for n, atom in enumerate(eqn.invars) if n >= first and is_float(atom.aval))


def pullback(operation: Operation, active: tuple[int, ...]) -> tuple[Trace, list[Any]]:
    """From the operands and the float results' cotangents, to those of the `active` operands."""

    def gradients(operands: list[Any], cotangents: list[Any]) -> Any:
        def floats(*moved: Any) -> list[Any]:
            replaced = dict(zip(active, moved, strict=True))
            results = operation(*(replaced.get(n, x) for n, x in enumerate(operands)))
            return [y for y in results if is_float(jax.typeof(y))]

        return jax.vjp(floats, *(operands[n] for n in active))[1](cotangents)

    eqn = operation.source
    types = [v.aval for v in eqn.invars], [v.aval for v in eqn.outvars if is_float(v.aval)]
    return flatten(jax.make_jaxpr(gradients)(*types), with_rules=False)


def _operation(eqn: core.JaxprEqn, with_rules: bool) -> Operation:
    types = tuple(atom.aval for atom in eqn.invars)
    if eqn.primitive.name not in WITH_RULE:
        params = _key(tuple(eqn.params.items()), with_rules)
        return Operation((eqn.primitive, types, params), eqn)
    # The rule is a new closure at each trace, so compare what it computes.
    operation = Operation((eqn.primitive, types, _key(body(eqn), False)), eqn)
    if not with_rules:
        return operation
    try:
        rule, constants = pullback(operation, differentiable(operation))
    except Exception as error:  # A rule that fails is no error until a derivative needs it.
        raise _TracedRuleError from error
    if any(isinstance(value, Tracer) for value in constants):
        raise _TracedRuleError
    return Operation((operation.key, rule, pickle.dumps(constants)), eqn)


def _key(param: Any, with_rules: bool) -> Hashable:
    if hasattr(param, "eqns"):  # A jaxpr, which is equal only to itself.
        flat, constants = flatten(param, with_rules=with_rules)
        return flat, pickle.dumps(constants)
    if isinstance(param, tuple | list):
        return tuple(_key(item, with_rules) for item in param)
    return param


def _needed(
    equations: Sequence[Equation], results: Iterable[int], known: Iterable[int], effects: bool
) -> list[Equation]:
    known = set(known)
    wanted, needed = set(results) - known, []
    for equation in reversed(equations):
        if wanted.intersection(equation.outputs) or (effects and equation.operation.source.effects):
            wanted.update(v for v in equation.inputs if v not in known)
            needed.append(equation)
    return needed[::-1]
