"""Look up, pool and update the rows of a table.

A negative id is padding: it reads zeros and updates nothing. An id past the end is an error on the
host. In a JAX array it reads NaN, updates nothing, and is reported under `checkify`.
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._checks import ids as id_rules
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch import plan as planning
from jaxops._dispatch.choice import Choice, Implementation, record
from jaxops._dispatch.partitioning import Split
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.sparse import contraction, sharded
from jaxops._ops.sparse.structure import Structure, of_bags
from jaxops._ops.tables.rows import Moves


def embedding_lookup(
    table: ArrayLike, ids: ArrayLike, *, fill_value: ArrayLike | None = None
) -> Array:
    """`table[ids]`, with zeros for a negative id.

    Args:
        table: [V, ...], of any type.
        ids: Integers of any shape.
        fill_value: What an id past the end reads, which is then no error. By default it is what
            `jnp.take` gives: NaN, or an integer type's extreme.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jaxops.embedding_lookup(table, [1, -1, 7], fill_value=9).tolist()
    [[3.0, 4.0], [0.0, 0.0], [9.0, 9.0]]
    """
    table = _checked_table(table)
    ids = _checked_ids(ids, table.shape[0] if fill_value is None else None)
    if fill_value is not None:
        fill_value = check.scalar("fill_value", fill_value, table.dtype)
    return _lookup(table, ids, fill_value, find_target((table, ids)))


@functools.partial(jax.jit, static_argnames="target")
def _lookup(table: Array, ids: Array, fill_value: Any, target: Target) -> Array:
    if fill_value is None:
        ids = id_rules.reported("ids", ids, table.shape[0])
        fill_value = jnp.array(_missing(table.dtype), table.dtype)
    take = functools.partial(_take, True, _split(target, table, ids, ids.ndim))
    take = sharding.partitioned_by_xla(take, target.mesh, _spec_of_rows(table, ids, ids.ndim))
    return take(table, ids, jax.lax.stop_gradient(fill_value).astype(table.dtype))


def _missing(dtype: np.dtype) -> Any:
    """What `jnp.take` reads past the end."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.nan
    lowest, highest = dtypes.extremes(dtype)
    return lowest if lowest < 0 else highest


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _take(records: bool, split: Split | None, table: Array, ids: Array, fill_value: Array) -> Array:
    """It `records` its own choice, because its derivative makes another."""
    mesh = (target := find_target((table, ids))).mesh
    plan = _plan_copy(target, ids, table)
    if records:
        table = plan.recorded(table)
    at = ids.reshape(*ids.shape, *[1] * (table.ndim - 1))
    missing = jnp.where(at < 0, jnp.zeros_like(fill_value), fill_value)
    if table.shape[0] == 0:
        return jnp.broadcast_to(missing, (*ids.shape, *table.shape[1:]))
    if sharding.can_split(mesh) and (split is None or any(map(dict(split).get, sharded.INNER))):
        # Left to itself, XLA gathers a table for a batch that is split over the same devices.
        rows = _read(_plan_scatter("xla", target, ids, table), split, ids, table)
    elif plan.kernel:
        rows = Moves(plan, mesh).take(ids.ravel(), table).reshape(*ids.shape, *table.shape[1:])
    else:
        rows = table.at[ids].get(mode="clip", wrap_negative_indices=False)
    return jnp.where((at >= 0) & (at < table.shape[0]), rows, missing)


@_take.defjvp
def _take_jvp(
    records: bool, split: Split | None, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    """Differentiated as written, it would mask a copy of the cotangent, and sum in 16 bits."""
    (table, ids, fill_value), d_table = primals, tangents[0]
    if not jnp.issubdtype(table.dtype, jnp.floating):
        rows = _take(records, split, *primals)
        return rows, jnp.zeros(rows.shape, jax.dtypes.float0)
    plan = _plan_scatter(None, find_target(primals), ids, table)
    if records:
        reason = f"for its derivative: {plan.reason}"
        table = record(Choice("embedding_lookup", plan.implementation, reason), table)
    _, d_rows = jax.jvp(functools.partial(_read, plan, split, ids), (table,), (d_table,))
    return _take(False, split, table, ids, fill_value), d_rows


def _read(plan: Plan, split: Split | None, ids: Array, table: Array) -> Array:
    """`table[ids]` as a sparse product, with zeros for any id outside the table."""
    structure = _one_id_a_row(ids, table)
    rows = contraction.gather(plan, split, structure, None, _as_matrix(table), table.dtype)
    return rows.reshape(*ids.shape, *table.shape[1:])


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    combiner: Literal["sum", "mean"] = "sum",
    implementation: Implementation | None = None,
) -> Array:
    """The sum over the last axis of `ids` of `weights * table[ids]`, without the rows in between.

    Pad a short bag with -1; an empty one gives zeros. For bags of very different lengths, multiply
    the table by a `CSR` instead.

    Args:
        table: [V, ...].
        ids: Integers [..., L].
        weights: Shaped like `ids`, or None for ones. Those of the padding are ignored.
        combiner: "sum", or "mean" to divide by the number of real ids in the bag.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jaxops.embedding_bag(table, [[0, 1], [1, -1], [-1, -1]], combiner="mean").tolist()
    [[2.0, 3.0], [3.0, 4.0], [0.0, 0.0]]
    """
    check.one_of("combiner", combiner, ("sum", "mean"))
    check.implementation(implementation, Implementation)
    table = _checked_table(table)
    ids = check.ranked("ids", _checked_ids(ids, table.shape[0]), ("*batch", "L"))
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
    entries, width = _entries(target, ids, ids.ndim - 1), _width(table)
    plan = contraction.plan(
        "embedding_bag", requested, target, table, weights, entries=entries, width=width
    )
    split = _split(target, table, ids, ids.ndim - 1)
    sum_type = wide if combiner == "mean" else dtype

    def pool(table: Array, ids: Array, weights: Array | None) -> Array:
        bags, weights = jax.tree.map(jnp.atleast_2d, (ids, weights))
        sums = contraction.gather(plan, split, of_bags(bags), weights, _as_matrix(table), sum_type)
        if combiner == "mean":
            sums /= jnp.maximum(jnp.sum(bags >= 0, -1, keepdims=True), 1).astype(wide)
        return sums.astype(dtype).reshape(*ids.shape[:-1], *table.shape[1:])

    pool = sharding.partitioned_by_xla(pool, target.mesh, _spec_of_rows(table, ids, ids.ndim - 1))
    return pool(plan.recorded(table), ids, weights)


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
        table: [V, ...].
        ids: Integers of any shape.
        rows: One row of the table for each id.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    >>> rows = jnp.array([[1.0], [2.0], [4.0]])
    >>> jaxops.embedding_scatter_add(jnp.zeros((2, 1)), [1, -1, 1], rows).tolist()
    [[0.0], [5.0]]
    """
    check.implementation(implementation, Implementation)
    table = _checked_table(table)
    ids = _checked_ids(ids, table.shape[0])
    rows = check.shaped("rows", rows, (*ids.shape, *table.shape[1:]), "a row of table for each id")
    return _scatter_add(table, ids, rows, implementation, find_target((table, ids, rows)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _scatter_add(
    table: Array, ids: Array, rows: Array, requested: Implementation | None, target: Target
) -> Array:
    dtype = jnp.result_type(table, rows, 0)
    ids = id_rules.reported("ids", ids, table.shape[0])
    table = table.astype(dtype)
    plan = _plan_scatter(requested, target, ids, table, rows)
    split = _split(target, table, ids, ids.ndim)

    def add(table: Array, ids: Array, rows: Array) -> Array:
        flat = _as_matrix(table)
        structure = _one_id_a_row(ids, table)
        rows = rows.reshape(*structure.indices.shape[:-1], flat.shape[1])
        return contraction.scatter_into(plan, split, structure, rows, flat).reshape(table.shape)

    add = sharding.partitioned_by_xla(add, target.mesh, jax.typeof(table).sharding.spec)
    return add(table, ids, plan.recorded(rows))


def _checked_table(table: ArrayLike) -> Array:
    table = check.ranked("table", table, ("V", "*row"))
    check.within_int32("the number of rows in table", table.shape[0])
    return table


def _checked_ids(ids: ArrayLike, limit: int | None) -> Array:
    ids = id_rules.checked("ids", ids, limit)
    check.within_int32("the number of ids", ids.size)
    return ids


def _plan_copy(target: Target, ids: Array, table: Array) -> Plan:
    """XLA waits for each row that misses the cache, where the CPU kernel loads them ahead.

    The processor does that by itself within a long row, and XLA's fusion saves more on a tiny one.
    """
    sizes, row_bytes = (ids.size, *table.shape), _width(table) * table.dtype.itemsize
    kernel_wins = (
        not any(map(jax.export.is_symbolic_dim, sizes))
        and (target.mesh.empty or target.mesh.are_all_axes_manual)
        and 64 <= row_bytes <= 512
        and table.shape[0] * row_bytes >= 2**24
        and ids.size >= 2**13
    )
    xla_wins = None if kernel_wins else "the CPU kernel is for many short rows of a large table"
    cpu = Offer("rows", {"dtype": table.dtype}, xla_wins)
    return planning.plan("embedding_lookup", None, target, sizes, cpu=cpu)


def _plan_scatter(
    requested: Implementation | None, target: Target, ids: Array, *operands: Array
) -> Plan:
    """For a scatter-add into the first operand, which is also what a look-up's gradient is."""
    xla_wins = None
    if target.platform == "cpu" and all(x.dtype == dtypes.accumulator(x.dtype) for x in operands):
        xla_wins = "XLA's own scatter is as fast, except for 16-bit types"
    entries = _entries(target, ids, ids.ndim)
    work = {"entries": entries, "width": _width(operands[0]), "xla_wins": xla_wins}
    return contraction.plan("embedding_scatter_add", requested, target, *operands, **work)


def _entries(target: Target, ids: Array, batch_ndim: int) -> int:
    """How many of the ids are one device's."""
    split = sharding.split_batch(target.mesh, ids, range(batch_ndim))
    return ids.size // sharding.count_shards(target.mesh, *split)


def _split(target: Target, table: Array, ids: Array, batch_ndim: int) -> Split | None:
    batch = partitioning.batch_names(batch_ndim)
    return partitioning.typed_split(target.mesh, (table, sharded.INNER), (ids, batch))


def _spec_of_rows(table: Array, ids: Array, batch_ndim: int) -> PartitionSpec:
    """How a result with one of the table's rows for each place in the batch is split."""
    batch = sharding.typed_axes(ids)[:batch_ndim]
    return PartitionSpec(*batch, *sharding.spec_beside(table, ids)[1:])


def _one_id_a_row(ids: Array, table: Array) -> Structure:
    """An id past the end becomes padding, whose derivative is zero and not NaN."""
    return of_bags(jnp.atleast_1d(jnp.where(ids < table.shape[0], ids, -1))[..., None])


def _as_matrix(table: Array) -> Array:
    return table.reshape(table.shape[0], _width(table))


def _width(table: Array) -> int:
    return math.prod(table.shape[1:])
