"""Run, on a batch of one row, a cell that was traced on the whole batch.

Flax calls a cell on the whole batch, so that trace is what the cell means. A second one, on a
single row, could differ in any way that Python can. Here each equation runs with the axes that
hold the rows cut to length 1, or raises `UnsafeCellError` if that might change its results.

On the way, 16-bit arithmetic is widened, so that only a conversion or a product's operand rounds.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from jaxops._cell import trace
from jaxops._cell.trace import Operation, Trace
from jaxops._checks import dtypes
from jaxops._dispatch import sharding
from jaxops._flax import axes, opening


class UnsafeCellError(Exception):
    """Only Flax's loop can run a cell. The message continues "this cell"."""


class _Value(NamedTuple):
    """An axis that is cut to length 1 either holds rows, or is the same all along."""

    array: Any
    shape: tuple[int, ...]  # In the trace.
    rows: tuple[int, ...] | None = None  # Their axes, major first. None for a constant.

    def cut(self, axes: Collection[int]) -> Array:
        """The array with just these axes cut."""
        held = jnp.shape(self.array)
        if any(held[axis] != 1 for axis in axes):
            raise UnsafeCellError("uses an array that differs from one row to the next")
        shape = _cut(self.shape, axes)
        return self.array if shape == held else jnp.broadcast_to(self.array, shape)


@functools.partial(jax.jit, static_argnames=("cell", "batch_shape"))
def step(
    constants: Sequence[Any], arguments: Sequence[Array], *, cell: Trace, batch_shape: tuple
) -> list[Array]:
    """One row's results, which may be wider than in the trace. Nothing here has batch axes."""
    rank = len(batch_shape)
    rows = tuple(axis for axis, size in enumerate(batch_shape) if size != 1)
    values = [
        _Value(lax.expand_dims(x, range(rank)), cell.types[var].shape, rows)
        for var, x in zip(cell.arguments, arguments, strict=True)
    ]
    results = _evaluate(cell, constants, values, check_rules=True)
    if any(y.shape[:rank] != batch_shape or y.rows not in (None, rows) for y in results):
        raise UnsafeCellError("returns an array that does not start with the batch axes")
    return [lax.squeeze(y.cut(rows), range(rank)) for y in results]


def _evaluate(
    flat: Trace, constants: Sequence[Any], arguments: Sequence[_Value], *, check_rules: bool
) -> list[_Value]:
    known = {**flat.literals, **dict(zip(flat.constants, constants, strict=True))}
    values = {var: _Value(x, flat.types[var].shape) for var, x in known.items()}
    values.update(zip(flat.arguments, arguments, strict=True))
    for operation, inputs, outputs in flat.equations:
        operands = [values[var] for var in inputs]
        if operation.name == "debug_print":  # Adding one must not change what padding means.
            operation(*(x.cut(x.rows or ()) for x in operands))
            continue
        if operation.source.effects:
            raise UnsafeCellError(f"has a side effect, in {operation.name}")
        is_constant = all(x.rows is None for x in operands)
        if operation.name in ("pvary", "sharding_constraint"):  # The loop does its own sharding.
            results = operands
        elif operation.name == "custom_vjp_call" or (
            operation.name == "custom_jvp_call" and not is_constant
        ):
            results = _with_rule(operation, operands, check_rules)
        elif not is_constant and (loop := opening.unrolled(operation)):
            results = _evaluate(*loop, operands, check_rules=check_rules)
        else:
            results = _apply(operation, operands)
        values.update(zip(outputs, results, strict=True))
    return [values[var] for var in flat.results]


def _apply(operation: Operation, operands: Sequence[_Value]) -> list[_Value]:
    eqn: Any = operation.source
    parallel = axes.parallel_axes(eqn)
    rows = _rows_of_results(operation, operands, parallel)
    cut = _uniform_axes(operation, operands, parallel) if rows is None else rows
    if any(var.aval.sharding.spec[axis] for var in eqn.outvars for axis in cut):
        raise UnsafeCellError(f"shards its rows itself, in {operation.name}")
    cuts = [
        x.rows or [axis for axis in to if to[axis] in cut]
        for x, to in zip(operands, parallel, strict=True)
    ]
    arrays = [x.cut(axes) for x, axes in zip(operands, cuts, strict=True)]

    params = dict(eqn.params)
    if cut:
        params |= {k: _cut(params[k], cut) for k in params.keys() & {"shape", "new_sizes", "reps"}}
        sizes = params.keys() & {"limit_indices", "slice_sizes"}
        params |= {k: _cut(params[k], cuts[0]) for k in sizes}
    if rows is not None and operation.name not in axes.ANY_WIDTH:
        arrays = [_as(x, atom.aval.dtype) for x, atom in zip(arrays, eqn.invars, strict=True)]
        if operation.name == "dot_general" and dtypes.is_half(eqn.outvars[0].aval.dtype):
            params["preferred_element_type"] = jnp.dtype(jnp.float32)
    elif rows is not None and operation.name != "convert_element_type":
        arrays = list(map(dtypes.widen, arrays))
    operation = dataclasses.replace(operation, source=eqn.replace(params=params))
    is_arithmetic = rows is not None and operation.name in axes.ARITHMETIC
    function = functools.partial(_without_unit_axes, operation) if is_arithmetic else operation
    results = function(*sharding.vary_alike(arrays))
    return [_Value(y, var.aval.shape, rows) for y, var in zip(results, eqn.outvars, strict=True)]


def _without_unit_axes(operation: Operation, *arrays: Any) -> list[Array]:
    """XLA fuses a step into twice as many loops if its results still have to lose these axes."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
    units = [axis for axis, size in enumerate(shape) if size == 1]
    results = operation(*(lax.squeeze(x, units) if jnp.ndim(x) else x for x in arrays))
    return [lax.expand_dims(y, units) for y in results]


def _rows_of_results(
    operation: Operation, operands: Sequence[_Value], parallel: Sequence[axes.Parallel]
) -> tuple[int, ...] | None:
    if operation.name == "reshape" and operands[0].rows:
        found: set[Any] = {axes.after_reshape(operation.source, operands[0].rows) or (None,)}
    else:
        pairs = zip(operands, parallel, strict=True)
        found = {tuple(map(to.get, x.rows)) for x, to in pairs if x.rows is not None}
    if len(found) > 1 or any(None in rows for rows in found):
        raise UnsafeCellError(f"may mix the rows of its batch, in {operation.name}")
    return found.pop() if found else None


def _uniform_axes(
    operation: Operation, operands: Sequence[_Value], parallel: Sequence[axes.Parallel]
) -> set[int]:
    """The axes along which a constant is the same, as `zeros_like(h)` is. They may meet rows."""
    result: Any = operation.source.outvars[0].aval
    candidates = {axis for to in parallel for axis in to.values()}
    if operation.name in ("broadcast_in_dim", "iota"):
        candidates = set(range(result.ndim)) - {operation.source.params.get("dimension")}
    if operation.name == "tile":
        candidates |= {axis for axis, size in enumerate(operands[0].shape) if size == 1}
    for x, to in zip(operands, parallel, strict=True):
        candidates -= {to[axis] for axis in to if jnp.shape(x.array)[axis] != 1}
    return {a for a in candidates if result.shape[a] != 1 and not result.sharding.spec[a]}


def _with_rule(operation: Operation, operands: Sequence[_Value], check: bool) -> list[_Value]:
    """A function with a custom derivative, whose rule must keep the rows apart too."""
    eqn: Any = operation.source
    if not all(trace.is_float(var.aval) for var in eqn.outvars):
        raise UnsafeCellError("has a custom derivative with a result that is not a float")
    active, is_jvp = trace.differentiable(operation), operation.name == "custom_jvp_call"
    if not is_jvp:  # Such a rule need not be linear, so it must not see one row's share of a sum.
        if any(operands[n].rows is None and isinstance(operands[n].array, Tracer) for n in active):
            raise UnsafeCellError("gives a custom_vjp an array that all the rows share")
        active = tuple(n for n in active if operands[n].rows is not None)
    arrays = sharding.vary_alike([x.array for x in operands])
    outputs: list[_Value] = []  # With types in place of arrays.
    inputs = [x._replace(array=jax.typeof(a)) for x, a in zip(operands, arrays, strict=True)]
    moved = [inputs[n] for n in active]

    def run(flat: opening.Opened, like: Sequence[_Value], arrays: Sequence[Any]) -> list[_Value]:
        values = [x._replace(array=array) for x, array in zip(like, arrays, strict=True)]
        return _evaluate(*flat, values, check_rules=False)

    def function(*xs: Any) -> list[Array]:
        results = run(opening.body(operation), inputs, xs)
        outputs[:] = [y._replace(array=jax.typeof(y.array)) for y in results]
        return [y.array for y in results]

    def jvp(xs: Any, dxs: Any) -> Any:
        rule = opening.pushforward(operation, active)
        results = run(rule, [*inputs, *moved], [*xs, *(dxs[n] for n in active)])
        results = list(map(_like, results, outputs * 2))
        return results[: len(outputs)], results[len(outputs) :]

    def backward(xs: Any, dys: Any) -> tuple:
        results = run(trace.pullback(operation, active), [*inputs, *outputs], [*xs, *dys])
        gradients = dict(zip(active, map(_like, results, moved), strict=True))
        return tuple(map(gradients.get, range(len(xs))))

    custom: Callable[..., Any]
    if is_jvp:
        (custom := jax.custom_jvp(function)).defjvp(jvp)
    else:
        (custom := jax.custom_vjp(function)).defvjp(lambda *xs: (custom(*xs), xs), backward)
    results = custom(*arrays)
    # Only the outermost rule is checked now, since a rule usually calls its own function.
    if check and is_jvp:
        jax.eval_shape(jvp, arrays, arrays)
    elif check:
        jax.eval_shape(backward, arrays, results)
    return [y._replace(array=array) for y, array in zip(outputs, results, strict=True)]


def _like(derivative: _Value, primal: _Value) -> Array:
    """A derivative in the form of its primal, which holds a type."""
    if derivative.rows and derivative.rows != primal.rows:
        raise UnsafeCellError("may mix the rows of its batch, in a custom derivative")
    cut = [axis for axis, size in enumerate(primal.array.shape) if size == 1]
    return _as(derivative.cut(cut), primal.array.dtype)


def _cut(shape: Sequence[int], axes: Collection[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _as(x: Any, dtype: Any) -> Array:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)
