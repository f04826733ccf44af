"""The axes along which a primitive treats every position alike and independently.

A primitive that is not listed has none, so the list can be too short but not wrong.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

Parallel = dict[int, int]  # From an operand's axis to that of the results.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite jaxops_choice le le_to lgamma
    log log1p log2 logistic lt lt_to max min mul name ne neg not one_minus_square or polygamma
    population_count pow real rem reshard round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
""")
_DROP = _names("""
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    squeeze unstack
""")
_ALONG = _names("concatenate cumlogsumexp cummax cummin cumprod cumsum rev sort split top_k")
_MOVES = _names("broadcast_in_dim pad reshape slice stack tile transpose")
# What the usual cells end in. None of them has a parameter that names an axis.
ARITHMETIC = _names("add div logistic max mul sub tanh")
# These give the same results when their operands are widened.
ANY_WIDTH = _ELEMENTWISE | _DROP | _ALONG | _MOVES


def parallel_axes(eqn: JaxprEqn) -> list[Parallel]:
    """The parallel axes of each operand. One that lacks an axis of the results is broadcast."""
    name, params = eqn.primitive.name, eqn.params
    shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    first = shapes[0] if shapes else ()
    every = range(len(first))

    def keep(axes: Iterable[int]) -> list[Parallel]:
        kept = {axis: axis for axis in axes}
        return [kept if shape else {} for shape in shapes]

    if name in _ELEMENTWISE or name in ("nextafter", "reduce_precision"):
        return keep(range(max(map(len, shapes))))
    if name in _DROP:
        return [_numbered(_others(every, _named_axes(params)))]
    if name in _ALONG:
        return keep(_others(every, _named_axes(params)))
    match name:
        case "broadcast_in_dim":
            return [dict(enumerate(params["broadcast_dimensions"]))]
        case "transpose":
            return [_numbered(params["permutation"])]
        case "stack":
            return [{axis: axis + (axis >= params["axis"]) for axis in every}] * len(shapes)
        case "slice" | "dynamic_slice" | "tile":
            result: Any = eqn.outvars[0].aval
            return keep(axis for axis in every if first[axis] == result.shape[axis])
        case "dynamic_update_slice":
            return keep(axis for axis in every if first[axis] == shapes[1][axis])
        case "pad":
            return keep(axis for axis in every if not any(params["padding_config"][axis]))
        case "fft":
            return keep(range(len(first) - len(params["fft_lengths"])))
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            sizes = "window_dimensions", "window_strides", "base_dilation"
            unpadded = (axis for axis in every if not any(params["padding"][axis]))
            return keep(axis for axis in unpadded if all(params[k][axis] == 1 for k in sizes))
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            numbers = params["dimension_numbers"]
            return [{numbers.lhs_spec[0]: numbers.out_spec[0]}, {}]
        case "dot_general":
            return _dot(shapes, *params["dimension_numbers"])
        case "gather":
            return _gather(shapes, params["dimension_numbers"], params["slice_sizes"])
        case "scatter" | "scatter-add" | "scatter-max" | "scatter-min" | "scatter-mul":
            return _scatter(shapes, params["dimension_numbers"])
    return [{}] * len(shapes)


def after_reshape(eqn: JaxprEqn, axes: Sequence[int]) -> tuple[int, ...] | None:
    """The result's axes that hold the same positions as these, in order, and nothing else."""
    operand: Any = eqn.invars[0].aval
    old, new = operand.shape, eqn.params["new_sizes"]
    spanned = [axis for axis in range(axes[0], axes[-1] + 1) if old[axis] != 1]
    if eqn.params["dimensions"] is not None or spanned != list(axes):
        return None
    sizes = math.prod(old[: axes[0]]), math.prod(old[axis] for axis in axes)
    for stop in range(len(new) + 1):
        for start in range(stop):
            if (math.prod(new[:start]), math.prod(new[start:stop])) == sizes:
                return tuple(axis for axis in range(start, stop) if new[axis] != 1)
    return None


def _named_axes(params: dict[str, Any]) -> Sequence[int]:
    [axes] = (params[key] for key in ("axes", "axis", "dimensions", "dimension") if key in params)
    return axes if isinstance(axes, Sequence) else [axes]


def _others(axes: Iterable[int], without: Sequence[int]) -> list[int]:
    return [axis for axis in axes if axis not in without]


def _numbered(axes: Iterable[int], start: int = 0) -> Parallel:
    return {axis: n for n, axis in enumerate(axes, start)}


def _dot(shapes: Sequence[Any], contracted: Any, batch: Any) -> list[Parallel]:
    left, right = (_others(range(len(shapes[n])), [*contracted[n], *batch[n]]) for n in (0, 1))
    return [
        _numbered([*batch[0], *left]),
        _numbered(batch[1]) | _numbered(right, len(batch[0]) + len(left)),
    ]


def _gather(shapes: Sequence[Any], numbers: Any, sizes: Sequence[int]) -> list[Parallel]:
    operand, indices = shapes
    rank = len(indices) - 1 + len(numbers.offset_dims)
    of_indices = dict(enumerate(_others(range(rank), numbers.offset_dims)))
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    window = zip(_others(range(len(operand)), dropped), numbers.offset_dims, strict=True)
    whole = {a: b for a, b in window if sizes[a] == operand[a] and a not in numbers.start_index_map}
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return [whole | {a: of_indices[b] for a, b in paired}, of_indices]


def _scatter(shapes: Sequence[Any], numbers: Any) -> list[Parallel]:
    operand, _, updates = shapes
    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    window = zip(_others(range(len(operand)), dropped), numbers.update_window_dims, strict=True)
    indexed = numbers.scatter_dims_to_operand_dims
    whole = {b: a for a, b in window if updates[b] == operand[a] and a not in indexed}
    return [{a: a for a in whole.values()}, {}, whole]
