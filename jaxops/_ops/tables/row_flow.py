"""Follow a table's rows through a jaxpr, and refuse any primitive not known to be right on a few.

The row-sparse step sees the named rows in some order, and then idle rows, whose gradient and
weights are zero. So a primitive must treat all rows alike and apart, or else reduce over them in a
way that idle rows do not change. The jaxpr is traced with the symbolic size "rows", so each array's
shape tells where its rows are. Arrays with no rows, as in a schedule, may go through anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

GRADIENT, TABLE, ROW_STATE = "gradient", "table", "row state"
# Sources that arise on the way.
PARTIAL = "a reduction of the table or its state, which misses the rows that are not named"
EXTREME = "a reduction that one idle row may change, and further ones do not"
TABLE_SIZE = "a reduction of the weights themselves, other than in a trust ratio"
ACROSS = "a reduction over the rows, or random numbers drawn for all of them at once"
UNSCALED = "the weights, not yet multiplied by anything else"
_ONE_STEP = "a test of equality on a counter, such as count == 0"
_PERIODIC = "a remainder, which takes each value again and again"
_STARTED = "row state that is replaced on one step"


class Value(NamedTuple):
    """What an array was computed from, and whether it is zero in an idle row."""

    sources: frozenset[str] = frozenset()
    idle_zero: bool = False
    constant: Any = None  # The number in every element, if it is known.


class NotRowWiseError(Exception):
    """Its message says what the jaxpr does."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These keep the rows apart, provided that each result has all of them. They are grouped by the
# operands that must be zero for the result to be zero.
_ZERO_IF_ALL = _names("""
    abs add add_any asin asinh atan atanh bitcast_convert_type broadcast_in_dim cbrt ceil complex
    concatenate conj convert_element_type copy device_put erf erf_inv expm1 floor imag log1p lt
    name ne neg optimization_barrier or pvary real reduce_max reduce_min reduce_or reduce_precision
    reduce_sum reshard round sharding_constraint sign sin sinh slice split sqrt square squeeze
    stack stop_gradient sub tan tanh tile transpose unstack xor
""")
_ZERO_IF_ANY = _names("and clamp dot_general max min mul select_n")
_ZERO_IF_FIRST = _names("""
    atan2 div dynamic_slice integer_pow pow reduce_and reduce_prod rem shift_left
    shift_right_arithmetic shift_right_logical top_k
""")
_NEVER_ZERO = _names("""
    acos acosh argmax argmin bessel_i0e bessel_i1e clz cos cosh digamma eq erfc exp exp2 ge igamma
    igammac is_finite le le_to lgamma log logistic lt_to nextafter not population_count
    random_bits random_fold_in random_split random_unwrap random_wrap reduce_xor rsqrt
""")
_APART = _ZERO_IF_ALL | _ZERO_IF_ANY | _ZERO_IF_FIRST | _NEVER_ZERO | {"gt"}

# These keep the rows apart unless the rows lie along the axes that this gives for their parameters.
_ALONG: dict[str, Callable[[dict[str, Any]], Sequence[int]]] = {
    **dict.fromkeys(_names("cumlogsumexp cummax cummin cumprod cumsum"), lambda p: [p["axis"]]),
    **dict.fromkeys(_names("iota sort"), lambda p: [p["dimension"]]),
    **dict.fromkeys(
        _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"),
        lambda p: p["dimension_numbers"].scatter_dims_to_operand_dims,
    ),
    **dict.fromkeys(_names("cholesky eigh lu qr svd triangular_solve"), lambda _: [-2, -1]),
    "fft": lambda p: range(-len(p["fft_lengths"]), 0),
    "gather": lambda p: p["dimension_numbers"].start_index_map,
    "pad": lambda p: [axis for axis, config in enumerate(p["padding_config"]) if any(config)],
    "rev": lambda p: p["dimensions"],
}

_COPIES = _names("broadcast_in_dim convert_element_type")
_RANDOM = _names("random_bits random_split")
_MAKE_ROWS = _names("broadcast_in_dim iota tile") | _RANDOM
_SUMS = _names("dot_general reduce_sum")
_EXTREMES = _names("reduce_and reduce_max reduce_min reduce_or")
_CALLS = _names("checkpoint closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat2")
_LOOPS = _names("custom_linear_solve scan while")


def follow(jaxpr: Jaxpr, inputs: Sequence[Value], consts: Sequence[Value] = ()) -> list[Value]:
    """The `Value` of each result. Raises `NotRowWiseError`."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update(zip(jaxpr.constvars, consts, strict=False))

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return Value(idle_zero=not np.any(atom.val), constant=np.asarray(atom.val))
        return values.get(atom, Value())

    for equation in jaxpr.eqns:
        results = _results(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _results(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name == "call_hi_primitive":  # JAX's coming form of `custom_jvp` and `checkpoint`.
        call = jax.jit(lambda *args: equation.primitive.bind(*args, **equation.params))
        lowered = call.trace(*(atom.aval for atom in equation.invars)).lojax
        return follow(lowered.jaxpr.jaxpr, operands)
    if name in _CALLS:
        return follow(inner[0], operands)
    if name == "cond":
        choice, branches = operands[0], [follow(branch, operands[1:]) for branch in inner]
        return [
            Value(_sources(choice, *results), all(result.idle_zero for result in results))
            for results in zip(*branches, strict=True)
        ]
    result = Value(_sources(*operands))
    if name in _LOOPS:  # After some turns, any of a loop's values may hold any other.
        if _counts_rows(equation.params.get("length")) and not _is_map(equation):
            raise NotRowWiseError("carries a value from row to row")
        results = [x for body in inner for x in follow(body, [result] * len(body.invars))]
        result = Value(_sources(result, *results))
    elif equation.outvars:  # Printing has none.
        result = _result(equation, operands)
    return [result] * len(equation.outvars)


def _result(equation: JaxprEqn, operands: list[Value]) -> Value:
    name = equation.primitive.name
    if name == "dim_as_value" and _counts_rows(equation.params["dim"]):
        raise NotRowWiseError("uses the number of rows, as a mean over the table does")
    before, after = _row_sizes(equation.invars), _row_sizes(equation.outvars)
    sources = _passed_on(equation, operands)
    idle_zero = _is_idle_zero(equation, operands)

    if any(before) and not any(after) and name in _SUMS | _EXTREMES:
        if name in _SUMS and not idle_zero:
            raise NotRowWiseError("sums over the rows a term that is not zero in an untrained row")
        if name in _EXTREMES:
            sources |= {EXTREME}
        # `apply_if_finite` rightly asks only about the rows that it is given.
        if sources & {TABLE, ROW_STATE} and name not in ("reduce_and", "reduce_or"):
            sources |= {PARTIAL, TABLE_SIZE} if UNSCALED in sources else {PARTIAL}
        return Value(sources | {ACROSS})
    if any(before + after) and not _keeps_rows_apart(equation, before, after):
        raise NotRowWiseError(f"applies `{name}` to the rows in a way not known to be row-wise")
    if any(after) and name in _RANDOM and not sources:
        raise NotRowWiseError("draws the same random numbers at each step, by a row's place")
    if any(after) and name in _RANDOM:
        sources |= {ACROSS}
    if name == "div" and before[1] and _STARTED in operands[1].sources:  # As in ACProp and Adan.
        raise NotRowWiseError("starts a divisor on the first step only, and most rows start later")
    return Value(sources, idle_zero, operands[0].constant if name in _COPIES else None)


def _passed_on(equation: JaxprEqn, operands: list[Value]) -> frozenset[str]:
    """The operands' sources, less those that this primitive ends, and with those that it starts."""
    name, sources = equation.primitive.name, _sources(*operands)
    if name not in _COPIES:
        sources -= {_ONE_STEP}
    has_rows = any(_row_sizes(equation.outvars))
    match name, [operand.sources for operand in operands]:
        case "mul", _ if any(x.constant is not None and not x.constant.any() for x in operands):
            return frozenset()  # `0 * table` is no copy of it.
        case "mul", [left, right] if UNSCALED not in left & right:
            return sources - {UNSCALED}
        case "div", [_, divisor] if not has_rows and GRADIENT in divisor:
            # LAMB's ratio of two norms is about the same over any rows.
            return sources if TABLE_SIZE in divisor else sources - {TABLE_SIZE, UNSCALED}
        case "rem", _:
            return sources | {_PERIODIC}
        case "eq", _ if not has_rows:
            compared: Any = equation.invars[0].aval
            is_counter = compared.dtype.kind in "iu" and _PERIODIC not in sources
            return sources - {TABLE_SIZE, UNSCALED} | ({_ONE_STEP} if is_counter else set())
        case "select_n", [test, *_] if has_rows and _ONE_STEP in test and ROW_STATE in sources:
            return sources | {_STARTED}
    return sources


def _keeps_rows_apart(equation: JaxprEqn, before: list[Any], after: list[Any]) -> bool:
    name, params = equation.primitive.name, equation.params
    if any(len(sizes) != 1 for sizes in after) or not (any(before) or name in _MAKE_ROWS):
        return False
    first = _shape((equation.invars or equation.outvars)[0])
    if name == "reshape":  # An axis may hold a run of numbers for each row, as after `ravel`.
        result = _shape(equation.outvars[0])
        return params["dimensions"] is None and _outer_size(first) == _outer_size(result)
    if any(sizes not in ([], after[0]) for sizes in before + after):
        return False
    if name == "dynamic_update_slice":
        return all(before[:2])
    if name.startswith("scatter") and not before[2]:
        return False
    if name in _ALONG:
        return not any(_counts_rows(first[axis]) for axis in _ALONG[name](params))
    return name in _APART


def _is_idle_zero(equation: JaxprEqn, operands: list[Value]) -> bool:
    name, zeros = equation.primitive.name, [operand.idle_zero for operand in operands]
    numbers = [operand.constant for operand in operands if operand.constant is not None]
    if name in ("max", "min"):  # Bounds are taken to hold zero, as a clip's do, unless they show.
        return any(zeros) and not any(np.any(x > 0 if name == "max" else x < 0) for x in numbers)
    if name == "gt":
        return zeros[0] and not any(np.any(x < 0) for x in numbers)
    if name == "select_n":
        return any(zeros[1:])
    if name == "integer_pow":
        return zeros[0] and equation.params["y"] > 0
    if name in _ZERO_IF_ANY:
        return any(zeros)
    if name in _ZERO_IF_ALL or name == "pad":
        return all(zeros)
    if name == "dynamic_update_slice":
        return all(zeros[:2])
    if name.startswith("scatter"):
        return zeros[0] and (zeros[2] or name == "scatter-mul")
    return name in _ZERO_IF_FIRST | _names("cumsum gather reshape rev sort") and zeros[0]


def _is_map(scan: JaxprEqn) -> bool:
    """Whether a scan over the rows stacks all its results, and so carries none."""
    (body,) = jaxprs_in_params(scan.params)
    return all(_shape(a) != _shape(b) for a, b in zip(scan.outvars, body.outvars, strict=True))


def _sources(*values: Value) -> frozenset[str]:
    return frozenset().union(*(value.sources for value in values))


def _shape(atom: Any) -> tuple[Any, ...]:
    return getattr(atom.aval, "shape", ())  # A token has none.


def _counts_rows(size: Any) -> bool:
    return "rows" in str(size)


def _row_sizes(atoms: Sequence[Any]) -> list[list[Any]]:
    return [[size for size in _shape(atom) if _counts_rows(size)] for atom in atoms]


def _outer_size(shape: tuple[Any, ...]) -> Any:
    """The product of the axes before that of the rows."""
    return math.prod(shape[: [*map(_counts_rows, shape)].index(True)])
