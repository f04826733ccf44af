"""Each of JAX's primitives that a fused step may hold, in terms of the graph."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._cell import evaluate, moves, trace
from jaxops._cell.builder import MAX_STRETCHES, Builder, Refs, UnsupportedError
from jaxops._cell.moves import MOVES
from jaxops._cell.trace import Operation, Trace

FLOATS = "float32", "bfloat16", "float16", "float64"
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}
_RENAMED = {"add_any": "add", "and": "mul", "or": "max", "xor": "ne"}
# A float holds an integer exactly if it came from a boolean or a literal, through only these.
_FOR_INTEGERS = *MOVES, "convert_element_type", "select_n", "reduce_sum"
_FOR_SIGNED_INTEGERS = "add", "sub", "mul", "neg", "max", "min"  # As in `1 - (h > 0)`.
_SCATTERS = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}


def lower(b: Builder, operation: Operation, operands: Sequence[Refs]) -> list[Refs]:
    """Add the operation to the graph, and return its results."""
    try:
        _check_types(operation)
        results = _lower(b, operation, *operands)
    except UnsupportedError as error:
        raise UnsupportedError(f"{operation.name} {error}".strip()) from None
    return [np.asarray(y) for y in (results if isinstance(results, list) else [results])]


def lower_trace(b: Builder, flat: Trace, constants: Sequence[Any], *arguments: Refs) -> list[Refs]:
    """Add the body of a custom rule, whose constants must be uniform."""
    refs = dict(zip(flat.arguments, arguments, strict=True))
    known = {**flat.literals, **dict(zip(flat.constants, constants, strict=True))}
    # The others are left over from unused equations, as the `float0` tangent of a boolean is.
    used = {*flat.results, *(var for equation in flat.equations for var in equation.inputs)}
    for var in sorted(used.intersection(known)):
        check_type(flat.types[var], or_integer=True)
        array = np.asarray(known[var])
        if len(np.unique(array)) != 1:
            raise UnsupportedError("that closes over an array, instead of taking it as an argument")
        refs[var] = b.literal(array.flat[0], array.shape)
    for operation, inputs, outputs in flat.equations:
        refs.update(zip(outputs, lower(b, operation, [refs[v] for v in inputs]), strict=True))
    return [refs[var] for var in flat.results]


def check_type(aval: Any, *, or_integer: bool = False) -> None:
    """Refuse an array that the graph cannot hold."""
    is_integer = or_integer and jnp.issubdtype(aval.dtype, jnp.integer)
    if not is_integer and str(aval.dtype) not in (*FLOATS, "bool"):
        raise UnsupportedError(f"of type {aval.dtype}")
    if 0 in aval.shape:
        raise UnsupportedError("with an empty axis")


def _check_types(operation: Operation) -> None:
    name, eqn = operation.name, operation.source
    if eqn.effects:
        raise UnsupportedError("with its side effect")
    if name in (*_FOR_INTEGERS, *evaluate.AS_IN_LAX, *_RENAMED, "not"):
        for var in eqn.outvars:
            aval: Any = var.aval
            cannot_wrap = name in _FOR_SIGNED_INTEGERS and str(aval.dtype) in ("int32", "int64")
            check_type(aval, or_integer=name in _FOR_INTEGERS or cannot_wrap)


def _lower(b: Builder, operation: Operation, *xs: Refs) -> Any:
    eqn: Any = operation.source
    name, params = operation.name, eqn.params
    f, number = b.map, b.literal
    if name in MOVES:
        return MOVES[name](*xs, **params)
    if name in trace.WITH_RULE:
        body = trace.flatten(trace.body(eqn), with_rules=False)
        return [_computed(b, y) for y in lower_trace(b, *body, *xs)]
    if name in _REDUCTIONS:
        return b.reduce(_REDUCTIONS[name], xs[0], params["axes"])
    is_apply = name == "scatter" and params["update_jaxpr"] is not None  # `x.at[0].apply(f)`.
    if name in _SCATTERS and trace.is_float(eqn.outvars[0].aval) and not is_apply:
        return moves.scatter(b, _SCATTERS[name], xs[0], xs[1], xs[2], params["dimension_numbers"])
    if name in evaluate.AS_IN_LAX or name in evaluate.COMPARISONS or name in _RENAMED:
        is_boolean = eqn.invars[0].aval.dtype == bool
        return f("max" if is_boolean and name == "add" else _RENAMED.get(name, name), *xs)
    match name, xs:
        case "gt" | "ge", (x, y):
            return f(name.replace("g", "l"), y, x)
        case "not", (x,):
            return f("sub", number(1), x)
        case "is_finite", (x,):
            return f("lt", f("abs", x), number(math.inf))
        case "square", (x,):
            return f("mul", x, x)
        case "one_minus_square", (x,):
            return f("tanh_grad", number(1), x)
        case "integer_pow", (x,):
            return _power(b, x, params["y"])
        case "clamp", (low, x, high):
            return f("min", f("max", x, low), high)
        case "select_n", (which, *cases):
            return _select(b, which, cases)
        case "cond", (which, *operands):  # As under `vmap`, every branch runs.
            branches = (trace.flatten(jaxpr, with_rules=False) for jaxpr in params["branches"])
            results = [lower_trace(b, *branch, *operands) for branch in branches]
            return [_select(b, which, cases) for cases in zip(*results, strict=True)]
        case "empty" | "empty2", ():  # What a branch saves in place of another's residuals.
            return number(0, eqn.outvars[0].aval.shape)
        case "argmax", (x,) if eqn.invars[0].aval.dtype == bool:  # As in `jnp.select`.
            return _first_true(b, np.moveaxis(x, params["axes"][0], 0))
        case "gather", (x, index):
            return moves.gather(b, x, index, **params)
        case "round", (x,) if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return f("round", x)
        case "round", (x,):
            whole = f("floor", size := f("abs", x))
            is_up = f("le", number(0.5), f("sub", size, whole))
            return f("mul", f("sign", x), f("add", whole, is_up))
        case "convert_element_type", (x,):
            return convert(b, x, eqn.invars[0].aval.dtype, params["new_dtype"])
        case "dot_general", (x, y):
            return _dot(b, x, y, params["dimension_numbers"], eqn.outvars[0].aval)
    raise UnsupportedError


def _select(b: Builder, which: Refs, cases: Sequence[Refs]) -> Refs:
    chosen = cases[0]
    for n, case in enumerate(cases[1:]):
        is_later = which if len(cases) == 2 else b.map("lt", b.literal(n), which)
        chosen = b.map("select", is_later, chosen, case)
    return chosen


def _first_true(b: Builder, rows: Refs) -> Refs:
    if len(rows) > MAX_STRETCHES:
        raise UnsupportedError(f"over more than {MAX_STRETCHES} rows")
    first = b.literal(0)
    for n in reversed(range(len(rows))):
        first = b.map("select", rows[n], first, b.literal(n))
    return first


def _computed(b: Builder, y: Refs) -> Refs:
    """A custom rule's result must not pass for an input, since its gradient may reach the carry."""
    is_plain = any(b.is_from(op, y).any() for op in ("input", "vector", "literal"))
    return b.map("max", y, y) if is_plain else y


def convert(b: Builder, x: Refs, old: np.dtype, new: np.dtype) -> Refs:
    """Only a conversion rounds. Arithmetic in 16 bits keeps more digits, as XLA's may."""
    if old in (new, bool):
        return x
    if new == np.bool_:
        return b.map("ne", x, b.literal(0))
    if not jnp.issubdtype(old, jnp.floating):
        return x
    if not jnp.issubdtype(new, jnp.floating):
        raise UnsupportedError(f"to {new}")
    return x if new.itemsize > old.itemsize else b.map(f"to_{new}", x)


def as_matrices(x: Any, contracted: Sequence[int], batch: Sequence[int]) -> Any:
    """An operand of `dot_general`, as [batch, contracted, the rest]."""
    rest = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, contracted, rest)]
    return x.transpose(*batch, *contracted, *rest).reshape(sizes)


def _dot(b: Builder, x: Refs, y: Refs, dimension_numbers: Any, result: Any) -> Refs:
    """A small product in which no factor is a constant matrix."""
    check_type(result)
    x, y = (as_matrices(*side).mT for side in zip((x, y), *dimension_numbers, strict=True))
    is_outer = x.shape[2] == 1
    if math.prod(result.shape) > MAX_STRETCHES and not (is_outer and 1 in (x.shape[1], y.shape[1])):
        raise UnsupportedError("with a matrix that is not constant, or inside a custom rule")
    return b.reduce("add", b.map("mul", x[:, :, None], y[:, None]), [3]).reshape(result.shape)


def _power(b: Builder, x: Refs, exponent: int) -> Refs:
    if exponent < 0:
        return b.map("div", b.literal(1), _power(b, x, -exponent))
    if exponent == 0:
        return b.literal(1, x.shape)
    half = _power(b, x, exponent // 2)
    square = b.map("mul", half, half)
    return b.map("mul", square, x) if exponent % 2 else square
