"""Sum rows of a table, and add rows into it. Both are sparse products."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, indexing
from jaxops._checks import ids as id_rules
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import linear
from jaxops._dispatch.guard import Function, guarded
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.sparse import contraction
from jaxops._ops.sparse.primitive import touches_few
from jaxops._ops.sparse.structure import of_bags
from jaxops._ops.tables import as_sparse
from jaxops._ops.tables.arguments import check_ids, check_rows, check_table


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    combiner: Literal["sum", "mean"] = "sum",
    implementation: Implementation | None = None,
) -> Array:
    """The sum over the last axis of `ids` of `weights * table[ids]`, without storing those rows.

    Pad a short bag with -1; an empty one gives zeros. For bags of very different lengths, multiply
    the table by a `CSR` instead.

    Args:
        table: `[V, ...]`, a table of V rows.
        ids: Integers `[*batch, L]`, L for each bag. A negative id is padding.
        weights: Shaped like `ids`, or None for ones. Those of the padding are ignored.
        combiner: "sum", or "mean" to divide by the number of real ids in the bag.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    Returns:
        `[*batch, ...]`, one pooled row for each bag.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jaxops.embedding_bag(table, [[0, 1], [1, -1], [-1, -1]], combiner="mean").tolist()
    [[2.0, 3.0], [3.0, 4.0], [0.0, 0.0]]
    """
    check.one_of("combiner", combiner, ("sum", "mean"))
    check.implementation(implementation, Implementation)
    table = check_table(table)
    ids = check_ids(ids, table.shape[0], marks_bad_rows=True)
    ids = check.ranked("ids", ids, ("*batch", "L"))
    if weights is not None:
        weights = check.shaped("weights", weights, ids.shape, "like ids")
    return _bag(table, ids, weights, combiner, implementation, find_target((table, ids, weights)))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _bag(
    table: Array,
    ids: Array,
    weights: Array | None,
    combiner: str,
    requested: Implementation | None,
    target: Target,
) -> Array:
    dtype = jnp.result_type(*jax.tree.leaves((table, weights)), 0.0 if combiner == "mean" else 0)
    dtype = jnp.zeros(0, dtype).sum().dtype  # Narrow integers widen.
    wide = dtypes.accumulator(dtype)
    ids = id_rules.reported("ids", ids, table.shape[0])
    weights = None if weights is None else weights.astype(wide)
    op, batch_ndim = "embedding_bag", ids.ndim - 1
    how = as_sparse.choose_product(op, requested, target, ids, batch_ndim, table, weights)
    sum_type = wide if combiner == "mean" else dtype

    def pool(table: Array, ids: Array, weights: Array | None) -> Array:
        bags, weights = jax.tree.map(jnp.atleast_2d, (ids, weights))
        sums = contraction.gather(how, of_bags(bags), weights, as_sparse.as_matrix(table), sum_type)
        if combiner == "mean":
            sums /= jnp.maximum(jnp.sum(bags >= 0, -1, keepdims=True), 1).astype(wide)
        if not jnp.issubdtype(dtype, jnp.floating):  # Floats have read NaN.
            sums = indexing.replace_bad((bags >= table.shape[0]).any(-1, keepdims=True), sums)
        return sums.astype(dtype).reshape(*ids.shape[:-1], *table.shape[1:])

    pool = sharding.auto_sharded(pool, as_sparse.rows_spec(table, ids, batch_ndim))
    return pool(how.plan.recorded(table), ids, weights)


def embedding_scatter_add(
    table: ArrayLike,
    ids: ArrayLike,
    rows: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`table` with each of `rows` added to the row that its id names. Repeated ids add up.

    Under `jit`, donate the table to have it updated in place. A 16-bit row is rounded once,
    however many ids name it.

    Args:
        table: `[V, ...]`, a table of V rows.
        ids: Integers of any shape. A negative id is padding, and its row is ignored.
        rows: `[*ids.shape, ...]`, a row to add for each id.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    Returns:
        The new table.

    >>> rows = jnp.array([[1.0], [2.0], [4.0]])
    >>> jaxops.embedding_scatter_add(jnp.zeros((2, 1)), [1, -1, 1], rows).tolist()
    [[0.0], [5.0]]
    """
    check.implementation(implementation, Implementation)
    table = check_table(table)
    ids = check_ids(ids, table.shape[0])
    rows = check_rows("rows", rows, ids, table)
    return _scatter_add(table, ids, rows, implementation, find_target((table, ids, rows)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _scatter_add(
    table: Array, ids: Array, rows: Array, requested: Implementation | None, target: Target
) -> Array:
    dtype = jnp.result_type(table, rows, 0)
    ids = id_rules.reported("ids", ids, table.shape[0])
    table = table.astype(dtype)
    how = as_sparse.choose_scatter(requested, target, ids, table, rows)

    def add(ids: Array, table: Array, rows: Array) -> Array:
        matrix, one_hot = as_sparse.as_matrix(table), as_sparse.one_hot(ids, table)
        rows = rows.reshape(*one_hot.indices.shape[:-1], matrix.shape[1])
        return contraction.scatter_into(how, one_hot, rows, matrix).reshape(table.shape)

    args = ids, table, how.plan.recorded(rows)
    # With more ids than rows, the kernel is faster on a float32 copy of the table.
    in_place = how.plan.implementation == "simd" and touches_few(ids, table.shape[0])
    if in_place and table.ndim != 2 and sharding.is_local(target.mesh):
        return _without_reshaping(how.plan, add)(*args)
    return sharding.auto_sharded(add, jax.typeof(table).sharding.spec)(*args)


def _without_reshaping(plan: Plan, add: Function) -> Function:
    """`add`, with the table passed to the CPU kernel as it is. XLA would copy a reshaped one."""

    def kernel(ids: Array, table: Array, rows: Array) -> Array:
        assert plan.kernel
        one_hot, no_values = of_bags(ids.reshape(-1, 1)), jnp.zeros(0, jnp.float32)
        rows = rows.reshape(ids.size, -1)
        return plan.kernel(*one_hot, no_values, rows, table, want="inner", like=table)

    def mapped(_: int, is_batched: list[bool], *args: Array) -> tuple[Array, bool]:
        return jax.vmap(add, [0 if flag else None for flag in is_batched])(*args), True

    run = jax.custom_batching.custom_vmap(functools.partial(guarded, kernel, plan.guard(add)))
    run.def_vmap(mapped)  # `add` joins the examples into one call.
    return linear(run, add)
