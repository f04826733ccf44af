"""The row-sparse step: merge repeated ids, gather their rows, run optax, and scatter back."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._checks import ids as id_rules
from jaxops._dispatch import user_functions
from jaxops._dispatch.choice import CpuImplementation
from jaxops._dispatch.guard import Function
from jaxops._dispatch.plan import Offer, Plan, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.tables import entries, optimizer, row_operations
from jaxops._ops.tables.arguments import check_ids, check_rows, check_table
from jaxops._ops.tables.optimizer import Transformation, has_rows
from jaxops._ops.tables.scatters import Scatter


def update_rows(
    tx: Transformation,
    table: ArrayLike,
    state: Any,
    ids: ArrayLike,
    row_grads: ArrayLike,
    *,
    extra_args: Mapping[str, ArrayLike] | None = None,
    implementation: CpuImplementation | None = None,
) -> tuple[Array, Any]:
    """One step of an optax optimizer on the rows that `ids` names, and on no others.

    The gradients of a repeated id add up first. For SGD and Adagrad the result is that of the dense
    step. Momentum and weight decay act on a row only when it is named, so Adam becomes lazy Adam.
    Under `jit`, donate the table and the state to have them updated in place.

    Args:
        tx: An optax transformation. One that is not known to be right on a few rows, such as one
            that takes a mean over the table, raises `ValueError`.
        table: Floats `[V, ...]`.
        state: From `tx.init(table)`, or from the last step. A 16-bit table needs float32 state,
            from `tx.init(table.astype("float32"))`.
        ids: Integers of any shape. A negative id is padding, and its gradient is ignored.
        row_grads: The gradient of the loss for `embedding_lookup(table, ids)`.
        extra_args: Arrays to pass to `tx.update` by keyword, such as `{"value": loss}`.
        implementation: "xla", "simd", or None for the best.

    Returns:
        The new table and the new state, in the types that they came in.

    >>> import optax
    >>> tx, table, ids = optax.sgd(0.25), jnp.ones((3, 1)), jnp.array([2, 0, 2])
    >>> row_grads = jax.grad(jnp.sum)(jaxops.embedding_lookup(table, ids))
    >>> table, state = jaxops.update_rows(tx, table, tx.init(table), ids, row_grads)
    >>> table.tolist()
    [[0.75], [1.0], [0.5]]
    """
    optimizer.check_type(tx)
    check.implementation(implementation, CpuImplementation)
    table = check_table(table)
    check.float_dtype("the type of table", table.dtype)
    ids = check_ids(ids, table.shape[0])
    row_grads = check_rows("row_grads", row_grads, ids, table)
    return update(tx, table, state, (ids, row_grads), extra_args, implementation)


def update(
    tx: Transformation,
    table: Array,
    state: Any,
    gradient: tuple[Array, Array] | list[Scatter],
    extra_args: Mapping[str, ArrayLike] | None,
    implementation: CpuImplementation | None,
) -> tuple[Array, Any]:
    """`update_rows`, for ids with a row each or for a sum of scatters."""
    extras = {k: check.array(f"extra_args[{k!r}]", x) for k, x in dict(extra_args or {}).items()}
    target = find_target((table, gradient))
    snapshot = optimizer.snapshot(tx, table, extras)
    static = {"tx": tx, "requested": implementation, "target": target}
    return _update_jit(snapshot, table, state, gradient, extras, **static)


def _update(
    table: Array,
    state: Any,
    gradient: tuple[Array, Array] | list[Scatter],
    extra_args: dict[str, Array],
    *,
    tx: Transformation,
    requested: CpuImplementation | None,
    target: Target,
) -> tuple[Array, Any]:
    layout = optimizer.state_layout(tx, table)
    optimizer.check_state(tx, state, table)
    needs = optimizer.check_update(tx, table, layout, extra_args)
    is_scatters = isinstance(gradient, list)
    count = entries.count(gradient) if is_scatters else gradient[0].size
    cpu = Offer("rows", {"floats": [table.dtype]})
    plan = choose("update_rows", requested, target, (count, *table.shape), cpu=cpu)
    size = max_dim(1, min_dim(count + int(needs.idle_row), table.shape[0]))
    step = functools.partial(_step, tx, plan, layout, extra_args)

    if is_scatters and (chunk := entries.chunk_size(gradient, table, target)):
        chunks = entries.Chunks(plan, gradient, table, chunk)
        if needs.all_rows:
            return step(table, state, *chunks.joined(size))
        return _step_in_chunks(step, chunks, layout, table, state)

    ids, row_grads = entries.expanded(gradient, table) if is_scatters else gradient
    wide = dtypes.accumulator(table.dtype)
    ids = id_rules.reported("ids", ids, table.shape[0])
    if row_grads.dtype != table.dtype:
        row_grads = row_grads.astype(wide)
    if ids.size == 0:  # The optimizer still counts a step.
        ids, row_grads = jnp.full(1, -1, jnp.int32), jnp.zeros((1, *table.shape[1:]), wide)
    row_grads = plan.recorded(row_grads)
    merged = row_operations.merge(plan, ids, row_grads, limit=table.shape[0], size=size)
    return step(table, state, *merged)


def _step_in_chunks(
    step: Function, chunks: entries.Chunks, layout: Any, table: Array, state: Any
) -> tuple[Array, Any]:
    """Each chunk starts from the same shared state, such as the count, and ends with the same."""

    def by_rows(rows: Any, shared: Any) -> Any:
        return jax.tree.map(lambda like, a, b: a if has_rows(like) else b, layout, rows, shared)

    absent = jax.tree.map(lambda _: None, layout)

    def on_chunk(carry: tuple[Array, Any], ids: Array, grads: Array) -> tuple[Any, Any]:
        table, new = step(carry[0], by_rows(carry[1], state), ids, grads)
        return (table, by_rows(new, absent)), by_rows(absent, new)

    (table, rows), shared = chunks.scan(on_chunk, (table, by_rows(state, absent)))
    return table, by_rows(rows, jax.tree.map(lambda x: x[-1], shared))


def _step(
    tx: Transformation,
    plan: Plan,
    layout: Any,
    extra_args: dict[str, Array],
    table: Array,
    state: Any,
    ids: Array,
    grads: Array,
) -> tuple[Array, Any]:
    """The step for distinct ids."""
    size, wide = ids.size, dtypes.accumulator(table.dtype)

    def gather(like: jax.ShapeDtypeStruct, x: Array, fresh: Array) -> Array:
        """Padding gets the state of an untrained row of zeros, which adds nothing to any norm."""
        if not has_rows(like):
            return _cast(x, like.dtype)
        is_padding = (ids < 0).reshape(size, *[1] * (x.ndim - 1))
        return jnp.where(is_padding, fresh, _cast(row_operations.gather(plan, ids, x), fresh.dtype))

    def scatter(like: jax.ShapeDtypeStruct, x: Array, new: Array) -> Array:
        new = _cast(new, x.dtype)
        return row_operations.scatter(plan, ids, x, new) if has_rows(like) else new

    row_state = jax.tree.map(gather, layout, state, tx.init(jnp.zeros(grads.shape, wide)))
    rows = row_operations.gather(plan, ids, table).astype(wide)
    updates, row_state = tx.update(grads, row_state, rows, **extra_args)
    table = row_operations.scatter_add(plan, ids, table, updates.astype(wide))
    return table, jax.tree.map(scatter, layout, state, row_state)


_update_jit = user_functions.jit(_update, "tx", "requested", "target")


def _cast(x: Array, dtype: Any) -> Array:
    """Only floats: a state may also hold counts and random keys."""
    return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
