"""Ids as a sparse matrix of ones, and a table as the dense matrix that it multiplies."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._checks import dtypes
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.target import Target
from jaxops._ops.sparse import contraction, sharded
from jaxops._ops.sparse.primitive import ProductPlan
from jaxops._ops.sparse.structure import Structure, of_bags


def as_matrix(table: Array) -> Array:
    return table.reshape(table.shape[0], width(table))


def width(table: Array) -> int:
    return math.prod(table.shape[1:])


def one_hot(ids: Array, table: Array) -> Structure:
    """A row for each id. An id past the end becomes padding, so its derivative is 0 and not NaN."""
    return of_bags(jnp.atleast_1d(jnp.where(ids < table.shape[0], ids, -1))[..., None])


def choose_product(
    op: str,
    requested: Implementation | None,
    target: Target,
    ids: Array,
    batch_ndim: int,
    *operands: Any,
    xla_wins: str | None = None,
) -> ProductPlan:
    """The table is the first operand, and the first `batch_ndim` axes of `ids` are the batch."""
    mesh, table = target.mesh, operands[0]
    shape = sharding.local_shape(mesh, ids.shape, sharding.batch_spec(mesh, ids, range(batch_ndim)))
    work = {"entries": math.prod(shape), "width": width(table), "xla_wins": xla_wins}
    batch = partitioning.batch_names(batch_ndim)
    return ProductPlan(
        contraction.choose_kernel(op, requested, target, *operands, **work),
        partitioning.explicit_partition(mesh, (table, sharded.INNER), (ids, batch)),
    )


def choose_scatter(
    requested: Implementation | None, target: Target, ids: Array, *operands: Array
) -> ProductPlan:
    """For a scatter-add into the table. The gradient of a look-up is one too."""
    op, xla_wins = "embedding_scatter_add", None
    if target.platform == "cpu" and all(x.dtype == dtypes.accumulator(x.dtype) for x in operands):
        # Above these sizes the two are level, unless XLA must sum a frequent id in parts.
        sizes = ids.size, width(operands[0])
        if any(map(jax.export.is_symbolic_dim, sizes)) or sizes[0] < 2**14 or sizes[1] < 32:
            xla_wins = "XLA's own scatter is as fast, except for 16-bit types and many wide rows"
    return choose_product(op, requested, target, ids, ids.ndim, *operands, xla_wins=xla_wins)


def rows_spec(table: Array, ids: Array, batch_ndim: int) -> PartitionSpec:
    """The sharding of a result that has a row of the table for each element of the batch."""
    of_ids, of_table = sharding.explicit_spec(ids), sharding.explicit_spec(table)
    of_row = (sharding.without(names, of_ids) for names in of_table[1:])
    return PartitionSpec(*of_ids[:batch_ndim], *of_row)
