"""One optimizer for a whole model: row-sparse steps for its tables, and optax's for the rest."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import Choice, CpuImplementation, record
from jaxops._ops.tables import optimizer, update
from jaxops._ops.tables.arguments import check_table
from jaxops._ops.tables.gradients import NotAnArray, dense, scatters_of
from jaxops._ops.tables.optimizer import Transformation


class TableOptimizerState(NamedTuple):
    tables: dict[str, Any]  # The state of `tx` for each table, by its path.
    rest: Any


class TableOptimizer(NamedTuple):
    """Has the fields of `optax.GradientTransformation`, which this package does not import."""

    init: Callable[..., TableOptimizerState]
    update: Callable[..., tuple[Any, TableOptimizerState]]


def table_optimizer(
    tx: Transformation,
    *,
    rest: Transformation | None = None,
    implementation: CpuImplementation | None = None,
) -> Any:
    """An optax transformation that trains a model's tables as `update_rows` does.

    It takes gradients from `row_sparse`. A table whose gradient is dense, as with tied weights,
    takes a dense step of `tx`. Use it as the outermost transformation or in `optax.partition`, with
    `optax.apply_updates`, a `TrainState` or an `nnx.Optimizer`. Under `jit`, donate the parameters
    and the state to have them updated in place.

    Args:
        tx: The optax transformation for the tables, as in `update_rows`. Each table has a state of
            its own.
        rest: The optax transformation for the other parameters. The tables are then the parameters
            named "embedding", as in an `Embed` module. With None, every parameter is a table.
        implementation: As in `update_rows`.

    Returns:
        A transformation with optax's `init` and `update`. Its `update` must be given the params.

    >>> import optax
    >>> def loss(params):
    ...     return jaxops.embedding_lookup(params["embedding"], [2, 0, 2]).sum() + params["bias"]
    >>> params = {"embedding": jnp.ones((3, 1)), "bias": jnp.ones(())}
    >>> tx = jaxops.table_optimizer(optax.sgd(0.25), rest=optax.adam(0.1))
    >>> grads = jaxops.row_sparse(jax.grad(loss))(params)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> optax.apply_updates(params, updates)["embedding"].tolist()
    [[0.75], [1.0], [0.5]]
    """
    optimizer.check_type(tx)
    if rest is not None:
        optimizer.check_type(rest, "rest")
    check.implementation(implementation, CpuImplementation)

    def is_table(path: KeyPath) -> bool:
        return rest is None or _name(path).rpartition("/")[2] == "embedding"

    def split(tree: Any) -> tuple[dict[str, Any], Any]:
        """The tables by name, and the tree with None in their places."""
        found = jax.tree.leaves_with_path(tree, is_leaf=_is_box)
        tables = [(_name(path), x) for path, x in found if is_table(path)]
        if len(dict(tables)) < len(tables):
            raise ValueError(
                f"the tables in params must have distinct paths, got {[*dict(tables)]}"
            )
        return dict(tables), _map(lambda path, x: None if is_table(path) else x, tree)

    def init(params: Any) -> TableOptimizerState:
        tables, others = split(params)
        if rest is not None and not tables:
            raise ValueError(
                'params must hold a table named "embedding", as an Embed module has. For other '
                "names, leave out rest, and choose the tables with optax.partition."
            )
        states = {name: _initial_state(tx, name, table) for name, table in tables.items()}
        return TableOptimizerState(states, None if rest is None else rest.init(others))

    def step(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("params must be given, as in tx.update(grads, state, params)")
        (table_grads, other_grads), (tables, others) = split(grads), split(params)
        names = list(state.tables) if isinstance(state, TableOptimizerState) else None
        if names is None or not {*names} == {*tables} == {*table_grads}:
            raise ValueError(
                f"grads and state must be for the tables in params, {[*tables]}, but have "
                f"{[*table_grads]} and {names}. The state comes from tx.init(params)."
            )
        updates, states, rest_state = {}, {}, None
        for name, table in tables.items():
            args = _unboxed(table), state.tables[name], _unboxed(table_grads[name])
            new, states[name] = _step(tx, name, *args, extra_args, implementation)
            updates[name] = _boxed_like(table, new)
        if rest is not None:
            others, rest_state = rest.update(dense(other_grads), state.rest, others, **extra_args)
        joined = _map(
            lambda path, _, x: updates[_name(path)] if is_table(path) else x, params, others
        )
        return joined, TableOptimizerState(states, rest_state)

    return TableOptimizer(init, step)


def _initial_state(tx: Transformation, name: str, boxed: Any) -> Any:
    """State of the table's shape gets the table's box, which says how to shard it."""
    table = check_table(_unboxed(boxed), name or "table")
    check.float_dtype(f"the type of {name or 'table'}", table.dtype)
    optimizer.state_layout(tx, table)
    state = tx.init(table.astype(dtypes.accumulator(table.dtype)))
    return jax.tree.map(lambda x: _boxed_like(boxed, x) if x.shape == table.shape else x, state)


def _step(
    tx: Transformation,
    name: str,
    table: Any,
    boxed_state: Any,
    gradient: Any,
    extra_args: dict[str, Any],
    implementation: CpuImplementation | None,
) -> tuple[Any, Any]:
    """One table's update and new state."""
    array = check_table(table, name or "table")
    if gradient.shape != array.shape:
        raise ValueError(f"grads must have shape {array.shape} at {name!r}, got {gradient.shape}")
    state = jax.tree.map(_unboxed, boxed_state, is_leaf=_is_box)
    if (scatters := scatters_of(gradient)) is not None:
        new, state = update.update(tx, array, state, scatters, extra_args, implementation)
        result = RowUpdate(table, new)
    else:
        optimizer.check_state(tx, state, array)
        wide = dtypes.accumulator(array.dtype)
        reason = f"a dense step, since the gradient of {name or 'the table'} is dense"
        gradient = record(Choice("update_rows", "xla", reason), gradient.astype(wide))
        result, state = tx.update(gradient, state, array.astype(wide), **extra_args)
    return result, jax.tree.structure(boxed_state).unflatten(jax.tree.leaves(state))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowUpdate(NotAnArray):
    """What `optax.apply_updates` adds to a table. The sum has been made already, in place."""

    table: Any
    new: Array

    _advice = (
        "Pass it straight to optax.apply_updates, and put any other transformation inside "
        "jaxops.table_optimizer."
    )
    __array_ufunc__ = None  # So that NumPy's `+` defers to `__radd__`.

    def __radd__(self, table: Any) -> Array:
        if table is not self.table:
            raise ValueError(
                "the updates of a table_optimizer must be applied to the params that it was given, "
                "under the same jit"
            )
        return self.new

    def __repr__(self) -> str:
        return f"RowUpdate({' x '.join(map(str, self.new.shape))}, {self.new.dtype})"


def _name(path: KeyPath) -> str:
    """Such as "params/Embed_0/embedding", with or without Flax's box around the array."""
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return keystr(path, simple=True, separator="/")


def _is_box(node: Any) -> bool:
    """Whether it is an array with metadata: Linen's `Partitioned` or an NNX variable."""
    has_metadata = hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")
    return has_metadata and len(jax.tree.leaves(node)) == 1  # `optax.partition` empties some.


def _unboxed(node: Any) -> Any:
    (leaf,) = jax.tree.leaves(node)
    return leaf


def _boxed_like(box: Any, x: Any) -> Any:
    return jax.tree.map(lambda _: x, box)


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    return jax.tree.map_with_path(function, tree, *others, is_leaf=_is_box)
