"""The row operations of `xla.py`, on the CPU kernel if the plan has it, and on any mesh.

On a mesh the batch's rows are replicated, and the table stays sharded as it is. XLA runs whatever
touches such a table, since only XLA knows its sharding over automatic axes.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks.check import INT32_MAX
from jaxops._dispatch import sharding
from jaxops._dispatch.derivatives import linear
from jaxops._dispatch.guard import Function
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.sharding import REPLICATED
from jaxops._dispatch.target import find_mesh
from jaxops._ops.tables import xla


def merge(plan: Plan, ids: Array, rows: Array, *, limit: int, size: int) -> tuple[Array, Array]:
    run = _with_kernel(plan, xla.merge, limit=limit, size=size)

    def flat(ids: Array, rows: Array) -> tuple[Array, Array]:
        return run(ids.ravel(), rows.reshape(ids.size, *rows.shape[ids.ndim :]))

    return sharding.per_device(flat, (REPLICATED, REPLICATED), REPLICATED)(ids, rows)


def argsort(plan: Plan, keys: Array, limit: int) -> Array:
    """The order of a vector of keys in [0, limit].

    On a CPU XLA's sort takes 15 times as long as this radix sort. `merge` orders each digit, with
    the key's position as the lower part of its id.
    """
    order, radix = jnp.arange(keys.size, dtype=jnp.int32), INT32_MAX // keys.size
    if plan.kernel is None or radix < 16:
        return lax.sort_key_val(keys, order)[1]
    positions, no_rows, unit = order, jnp.zeros((keys.size, 1), jnp.float32), 1
    while unit <= limit:
        ids = take(order, keys) // unit % radix * keys.size + positions
        ids, _ = merge(plan, ids, no_rows, limit=INT32_MAX, size=keys.size)
        order = take(ids % keys.size, order)
        unit *= radix
    return order


def take(positions: Array, x: Array) -> Array:
    """`gather` on XLA, which fuses it, for an array of the batch."""
    return sharding.auto_sharded(xla.gather)(positions, x)


def gather(plan: Plan, ids: Array, table: Array) -> Array:
    return _on_table(plan, xla.gather, ids, table)


def scatter(plan: Plan, ids: Array, table: Array, rows: Array) -> Array:
    return _on_table(plan, xla.scatter, ids, table, rows)


def scatter_add(plan: Plan, ids: Array, table: Array, rows: Array) -> Array:
    return _on_table(plan, xla.scatter_add, ids, table, rows)


def _on_table(plan: Plan, operation: Function, ids: Array, table: Array, *rows: Array) -> Array:
    args = ids, table, *(jnp.broadcast_to(x, (ids.size, *table.shape[1:])) for x in rows)
    # The plan was made for the table, but an optimizer's state may have any shape and type.
    fits_kernel = 0 not in table.shape and table.dtype.itemsize in (2, 4)
    if plan.kernel and fits_kernel and sharding.is_local(find_mesh(args)):
        return _with_kernel(plan, operation)(*args)
    spec = jax.typeof(table).sharding.spec if rows else REPLICATED
    return sharding.auto_sharded(operation, spec)(*args)


def _with_kernel(plan: Plan, operation: Function, **sizes: int) -> Function:
    plain = functools.partial(operation, **sizes)
    if plan.kernel is None:
        return plain
    return linear(plan.guarded(plain, operation=operation.__name__, **sizes), plain)
