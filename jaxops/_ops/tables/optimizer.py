"""Find out whether an optax transformation can run on a few rows at a time.

It is traced for a table with symbolic sizes, so that a width is never mistaken for a row count.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.errors import InconclusiveDimensionOperation
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxops._checks import dtypes
from jaxops._dispatch import user_functions
from jaxops._ops.tables import row_flow
from jaxops._ops.tables.row_flow import (
    ACROSS,
    EXTREME,
    GRADIENT,
    PARTIAL,
    ROW_STATE,
    TABLE,
    TABLE_SIZE,
    UNSCALED,
    Value,
)

_TRY = "Try sgd, adagrad, adam or rmsprop, or train this table with a dense optimizer."
# The state of `optax.MultiSteps` and `optax.apply_every`, which looks row-wise by its shape.
_DEFERRED_GRADIENTS = (".acc_grads", ".grad_acc")
_SHARED = "state that all the rows share"
_ARGUMENT = Value(frozenset({"argument"}))  # It may differ at each step.


class Transformation(Protocol):
    """What is used of an `optax.GradientTransformation`."""

    @property
    def init(self) -> Any: ...
    @property
    def update(self) -> Any: ...


class Needs(NamedTuple):
    """What a step of a transformation must be given."""

    idle_row: bool  # To stand for the rows that are not named, in a maximum or the like.
    all_rows: bool  # All the named rows at once, as for their norm.


def check_type(tx: Any, argument: str = "tx") -> None:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        expected = "an optax transformation, such as optax.sgd(0.1)"
        raise TypeError(f"{argument} must be {expected}, got {tx!r}")


def snapshot(
    tx: Transformation, table: Array, extra_args: Mapping[str, Array]
) -> user_functions.Snapshot:
    """What a step of `tx` computes now. A schedule may read a setting that has since changed."""
    rows = jax.ShapeDtypeStruct(table.shape, dtypes.accumulator(table.dtype))
    try:
        return user_functions.snapshot(functools.partial(_first_step, tx), rows, extra_args)
    except TypeError:
        state_layout(tx, table)  # L-BFGS raises for missing arguments. Report its state instead.
        raise
    except AttributeError as error:  # Lookahead wants a pair of tables.
        problem = f"it raised {error!r}"
        raise ValueError(f"tx must run on one array, the table, but {problem}. {_TRY}") from error


def state_layout(tx: Transformation, table: Array) -> Any:
    """The symbolic shapes and the types of the state, for a table of at least float32.

    Raises unless each array either has one row for each row of the table, or has a fixed shape.
    """
    axes = ["rows", *(f"width{i or ''}" for i in range(table.ndim - 1))]
    probe = _like(table, ", ".join(axes))
    try:
        layout = jax.eval_shape(tx.init, probe)
    except InconclusiveDimensionOperation as error:
        problem = "its layout depends on the table's size"
        raise ValueError(f"tx must keep row-wise state, but {problem}. {_TRY}") from error
    for path, leaf in jax.tree.leaves_with_path(layout):
        if leaf.shape[1:].count(probe.shape[0]) or not (has_rows(leaf) or _is_fixed(leaf)):
            problem = f"{_name(path)} has shape {leaf.shape} for a table of shape {probe.shape}"
            raise ValueError(f"tx must keep row-wise state, but {problem}. {_TRY}")
        if _name(path).endswith(_DEFERRED_GRADIENTS):
            raise ValueError(
                f"tx must apply each gradient at once, but {_name(path)} saves them for a step "
                "whose batch has other rows. Join the batches' ids and row_grads, and update once."
            )
    return layout


def has_rows(leaf: jax.ShapeDtypeStruct) -> bool:
    """Whether this leaf of a layout has one row for each row of the table."""
    return leaf.ndim > 0 and str(leaf.shape[0]) == "rows"


def check_state(tx: Transformation, state: Any, table: Array) -> None:
    """Raise if `state` belongs to another transformation or another table, or is too narrow."""
    fresh = jax.eval_shape(
        tx.init, jax.ShapeDtypeStruct(table.shape, dtypes.accumulator(table.dtype))
    )
    leaves, found = jax.tree.flatten(state)
    if found != (expected := jax.tree.structure(fresh)):
        raise ValueError(f"state must come from tx.init(table): expected {expected}, got {found}")
    for (path, like), x in zip(jax.tree.leaves_with_path(fresh), leaves, strict=True):
        if x.shape != like.shape:
            shapes = f"{like.shape} (as tx.init(table) gives), got {x.shape}"
            raise ValueError(f"{_name(path)} must have shape {shapes}")
        if _is_narrow(x) and not _is_narrow(like):  # `tx` itself may ask for it, as by `mu_dtype`.
            raise ValueError(
                f"{_name(path)} must be float32, got {x.dtype}, in which sums and averages stall. "
                "Start from tx.init(table.astype('float32')). Widen a stored state, or a "
                "RowOptimizer's opt_state, with jax.tree.map(lambda x: x.astype('float32') "
                f"if x.dtype == '{x.dtype}' else x, state)"
            )


def check_update(tx: Transformation, table: Array, layout: Any, extra_args: Any) -> Needs:
    """Raise unless a step on some rows is known to be right."""
    rows = _like(table, "rows, ...")
    state = jax.eval_shape(tx.init, rows)
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(state)]
    by_row = [has_rows(leaf) for leaf in jax.tree.leaves(layout)]
    weights = Value(frozenset({TABLE, UNSCALED}), idle_zero=True)
    first = _follow(tx.init, [rows], [weights])

    inputs = [
        Value(frozenset({GRADIENT}), idle_zero=True),
        *(
            Value(frozenset({name, ROW_STATE if is_by_row else _SHARED}), is_by_row and x.idle_zero)
            for name, is_by_row, x in zip(names, by_row, first, strict=True)
        ),
        weights,
        *[_ARGUMENT] * len(extra_args),
    ]
    updates, *last = _follow(
        lambda *args: tx.update(*args[:3], **args[3]), [rows, state, rows, extra_args], inputs
    )
    if len(last) != len(names):
        raise ValueError(f"tx must return a state like that from tx.init, but it does not. {_TRY}")
    for name, is_by_row, start, end in zip(names, by_row, first, last, strict=True):
        is_trained_copy = is_by_row and TABLE in start.sources and end.sources & {GRADIENT, TABLE}
        if is_trained_copy and {name, _SHARED} <= updates.sources:  # As in SAM and schedule-free.
            raise ValueError(
                f"tx must train one copy of the table, but {name} is a second, which falls out of "
                f"step in the rows that a batch does not name. {_TRY}"
            )
        readers = [updates, *(x for other, x in zip(names, last, strict=True) if other != name)]
        if not is_by_row and PARTIAL in end.sources and any(name in x.sources for x in readers):
            raise ValueError(
                f"tx must not learn from a total over the table, but {name} keeps one for later "
                f"steps, and each step sees other rows. {_TRY}"
            )
    _check_ignores_height(tx, table, extra_args)
    if TABLE_SIZE in updates.sources:
        raise ValueError(
            "tx must not use a total over the table's weights, such as their norm, since each step "
            f"sees only some rows. Take it within each row instead. {_TRY}"
        )
    sources = updates.sources.union(*(x.sources for x in last))
    return Needs(idle_row=EXTREME in sources, all_rows=ACROSS in sources)


def _check_ignores_height(tx: Transformation, table: Array, extra_args: Any) -> None:
    """A mask or a label may test `p.shape == ...`, which is silently False for a symbolic size."""

    def steps(jaxpr: Jaxpr) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            numbers = [np.asarray(x.val) for x in equation.invars if isinstance(x, Literal)]
            yield equation.primitive.name, [x.tobytes() for x in numbers if x.dtype.kind == "f"]
            for inner in jaxprs_in_params(equation.params):
                yield from steps(inner)

    def traced(rows: int) -> list[Any]:
        like = jax.ShapeDtypeStruct((rows, *table.shape[1:]), dtypes.accumulator(table.dtype))
        return list(
            steps(jax.make_jaxpr(functools.partial(_first_step, tx))(like, extra_args).jaxpr)
        )

    rows = table.shape[0]  # JAX itself traces other steps for an axis of 0 or 1.
    if not jax.export.is_symbolic_dim(rows) and rows > 1 and traced(rows) != traced(rows + 1):
        raise ValueError(
            "tx must not depend on the number of rows, but it takes other steps for one row more. "
            "Pass the transformation that a mask or a label would pick for this table."
        )


def _follow(function: Callable[..., Any], args: list[Any], inputs: list[Value]) -> list[Value]:
    """`row_flow.follow` for a function of symbolic arguments."""
    rule = "tx must not depend on the number of rows or on a row's place"
    advice = f"To freeze a row, pass -1 for its id. {_TRY}"
    try:  # `snapshot` has traced the full table, so an error here comes from the symbolic size.
        traced = jax.make_jaxpr(lambda *args: function(*args))(*args)
    except (TypeError, ValueError, IndexError, InconclusiveDimensionOperation) as error:
        raise ValueError(f"{rule}, but it runs only at a fixed size. {advice}") from error
    consts = [_ARGUMENT if isinstance(x, Tracer) else Value() for x in traced.consts]
    try:
        return row_flow.follow(traced.jaxpr, inputs, consts)
    except row_flow.NotRowWiseError as error:
        raise ValueError(f"{rule}, but it {error}. {advice}") from None


def _first_step(tx: Transformation, rows: Array, extra_args: Mapping[str, Any]) -> Any:
    return tx.update(rows, tx.init(rows), rows, **extra_args)


def _like(table: Array, axes: str) -> jax.ShapeDtypeStruct:
    shape = jax.export.symbolic_shape(axes, like=table.shape)
    return jax.ShapeDtypeStruct(shape, dtypes.accumulator(table.dtype))


def _is_fixed(leaf: jax.ShapeDtypeStruct) -> bool:
    return not any(map(jax.export.is_symbolic_dim, leaf.shape))


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"state{jax.tree_util.keystr(path)}"


def _is_narrow(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
