"""Look up the rows of a table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, indexing
from jaxops._checks import ids as id_rules
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Choice, record
from jaxops._dispatch.partitioning import Partition
from jaxops._dispatch.plan import Offer, Plan, choose
from jaxops._dispatch.target import Target, find_mesh, find_target
from jaxops._ops.sparse import contraction, sharded
from jaxops._ops.sparse.primitive import ProductPlan
from jaxops._ops.tables import as_sparse, row_operations
from jaxops._ops.tables.arguments import check_ids, check_table


def embedding_lookup(
    table: ArrayLike, ids: ArrayLike, *, fill_value: ArrayLike | None = None
) -> Array:
    """`table[ids]`, with zeros for a negative id.

    Args:
        table: `[V, ...]`, a table of V rows, of any type.
        ids: Integers of any shape.
        fill_value: What an id past the end reads. Without it, such an id raises `ValueError` if it
            is in a list or a NumPy array. In a JAX array it reads what `jnp.take` gives: NaN, or
            an integer type's extreme. For a table of booleans or narrow integers, where that would
            pass for data, a concrete JAX array raises too.

    Returns:
        `[*ids.shape, ...]`, a row for each id.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jaxops.embedding_lookup(table, [1, -1, 7], fill_value=9).tolist()
    [[3.0, 4.0], [0.0, 0.0], [9.0, 9.0]]
    """
    table = check_table(table)
    # A narrow integer's extreme, such as 255, would pass for data.
    marks = jnp.issubdtype(table.dtype, jnp.floating) or table.dtype.itemsize >= 4
    ids = check_ids(ids, table.shape[0] if fill_value is None else None, marks_bad_rows=marks)
    if fill_value is not None:
        fill_value = check.scalar("fill_value", fill_value, table.dtype)
    return _lookup(table, ids, fill_value, find_target((table, ids)))


@functools.partial(jax.jit, static_argnames="target")
def _lookup(table: Array, ids: Array, fill_value: Any, target: Target) -> Array:
    if fill_value is None:
        ids = id_rules.reported("ids", ids, table.shape[0])
    else:
        fill_value = lax.stop_gradient(fill_value).astype(table.dtype)
    plan = _choose_gather(target, ids, table)
    backward = as_sparse.choose_scatter(None, target, ids, table)
    _, implementation, reason = backward.plan.choice
    derivative = Choice(plan.op, implementation, f"for its derivative: {reason}")
    table = record(plan.choice, table, derivative=derivative)
    spec = as_sparse.rows_spec(table, ids, ids.ndim)
    gather = sharding.auto_sharded(functools.partial(_gather, plan, backward), spec)
    return gather(table, ids, fill_value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gather(plan: Plan, backward: ProductPlan, table: Array, ids: Array, fill: Any) -> Array:
    if _may_be_sharded(table, backward.partition):  # XLA's own gather would all-gather the table.
        rows = _one_hot_product(backward._replace(plan=plan), ids, table)
    else:
        rows = row_operations.gather(plan, ids, table)
    past_the_end = ids.reshape(*ids.shape, *[1] * (table.ndim - 1)) >= table.shape[0]
    if fill is None:
        return indexing.replace_bad(past_the_end, rows)
    return jnp.where(past_the_end, fill, rows)


@_gather.defjvp
def _gather_jvp(plan: Plan, backward: ProductPlan, primals: tuple, tangents: tuple) -> tuple:
    """JAX's own rule would mask a copy of the cotangent, and add up 16-bit rows in 16 bits."""
    table, ids, _ = primals
    rows = _gather(plan, backward, *primals)
    if not jnp.issubdtype(table.dtype, jnp.floating):
        return rows, jnp.zeros(rows.shape, jax.dtypes.float0)
    product = functools.partial(_one_hot_product, backward, ids)
    return rows, jax.jvp(product, (table,), tangents[:1])[1]


def _one_hot_product(how: ProductPlan, ids: Array, table: Array) -> Array:
    """`table[ids]` as a sparse product, with zeros for any id outside the table."""
    one_hot, matrix = as_sparse.one_hot(ids, table), as_sparse.as_matrix(table)
    rows = contraction.gather(how, one_hot, None, matrix, table.dtype)
    return rows.reshape(*ids.shape, *table.shape[1:])


def _choose_gather(target: Target, ids: Array, table: Array) -> Plan:
    """The CPU kernel prefetches rows, where XLA waits for each one that misses the cache.

    The processor prefetches within a long row by itself, and XLA's fusion saves more on a tiny one.
    """
    sizes, row_bytes = (ids.size, *table.shape), as_sparse.width(table) * table.dtype.itemsize
    kernel_wins = (
        not any(map(jax.export.is_symbolic_dim, sizes))
        and sharding.is_local(target.mesh)
        and 64 <= row_bytes <= 512
        and table.shape[0] * row_bytes >= 2**24
        and ids.size >= 2**13
    )
    xla_wins = None if kernel_wins else "the CPU kernel is for many short rows of a large table"
    cpu = Offer("rows", {"floats": [table.dtype]}, xla_wins)
    return choose("embedding_lookup", None, target, sizes, cpu=cpu)


def _may_be_sharded(table: Array, partition: Partition | None) -> bool:
    if not sharding.can_shard(find_mesh(table)):
        return False
    return partition is None or any(dict(partition).get(name) for name in sharded.INNER)
