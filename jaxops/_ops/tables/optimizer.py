"""Find out whether an optax transformation can run on a few rows at a time.

It is traced for a table with symbolic sizes, so that a width is never mistaken for a row count.
"""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxops._checks import dtypes
from jaxops._dispatch import user_functions

_TRY = "Try sgd, adagrad, adam or rmsprop, or train this table with a dense optimizer."
# The state of `optax.MultiSteps` and `optax.apply_every`, which looks row-wise by its shape.
_DEFERRED_GRADIENTS = (".acc_grads", ".grad_acc")


class Transformation(Protocol):
    """What is used of an `optax.GradientTransformation`."""

    @property
    def init(self) -> Any: ...
    @property
    def update(self) -> Any: ...


def check_type(tx: Any) -> None:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(f"tx must be an optax transformation, such as optax.sgd(0.1), got {tx!r}")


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


def state_layout(tx: Transformation, table: Array) -> Any:
    """The symbolic shapes and the types of the state, for a table of at least float32.

    Raises unless each array either has one row for each row of the table, or has a fixed shape.
    """
    axes = ["rows", *(f"width{i or ''}" for i in range(table.ndim - 1))]
    probe = _like(table, ", ".join(axes))
    try:
        layout = jax.eval_shape(tx.init, probe)
    except jax.errors.InconclusiveDimensionOperation as error:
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
    """Raise if `state` belongs to another transformation or another table."""
    fresh = jax.eval_shape(tx.init, jax.ShapeDtypeStruct(table.shape, table.dtype))
    leaves, found = jax.tree.flatten(state)
    if found != (expected := jax.tree.structure(fresh)):
        raise ValueError(f"state must come from tx.init(table): expected {expected}, got {found}")
    for (path, like), x in zip(jax.tree.leaves_with_path(fresh), leaves, strict=True):
        if x.shape != like.shape:
            shapes = f"{like.shape} (as tx.init(table) gives), got {x.shape}"
            raise ValueError(f"{_name(path)} must have shape {shapes}")


def check_update(tx: Transformation, table: Array, extra_args: Mapping[str, Any]) -> None:
    """Raise if the step needs the number of rows, or a row's index: it sees only some rows."""
    message = (
        "tx must not depend on the number of rows or on a row's place, as a mean over the table or "
        f"a mask of rows does. To freeze a row, pass -1 for its id. {_TRY}"
    )
    try:  # `snapshot` has traced the full table, so an error here comes from the symbolic size.
        step = functools.partial(_first_step, tx)
        traced = jax.make_jaxpr(step)(_like(table, "rows, ..."), extra_args)
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ValueError(message) from error
    if _needs_all_rows(traced.jaxpr):
        raise ValueError(message)


def _first_step(tx: Transformation, rows: Array, extra_args: Mapping[str, Any]) -> Any:
    return tx.update(rows, tx.init(rows), rows, **extra_args)


def _like(table: Array, axes: str) -> jax.ShapeDtypeStruct:
    shape = jax.export.symbolic_shape(axes, like=table.shape)
    return jax.ShapeDtypeStruct(shape, dtypes.accumulator(table.dtype))


def _is_fixed(leaf: jax.ShapeDtypeStruct) -> bool:
    return not any(map(jax.export.is_symbolic_dim, leaf.shape))


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"state{jax.tree_util.keystr(path)}"


def _needs_all_rows(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "dim_as_value"
        or any(map(jax.export.is_symbolic_dim, _indexed_sizes(equation)))
        or any(map(_needs_all_rows, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _indexed_sizes(equation: Any) -> list[Any]:
    """The sizes of the axes along which an equation makes an iota, or scatters."""
    name, params = equation.primitive.name, equation.params
    if name == "iota":
        return [params["shape"][params["dimension"]]]
    if name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        return [equation.invars[0].aval.shape[axis] for axis in axes]
    return []
