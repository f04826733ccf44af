"""Ids as a sparse matrix of ones, and a table as the dense matrix that it multiplies."""

import math

import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jaxops._checks import dtypes
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.partitioning import Partition
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.target import Target
from jaxops._ops.sparse import contraction, sharded
from jaxops._ops.sparse.structure import Structure, of_bags


def as_matrix(table: Array) -> Array:
    return table.reshape(table.shape[0], width(table))


def width(table: Array) -> int:
    return math.prod(table.shape[1:])


def one_hot(ids: Array, table: Array) -> Structure:
    """A row for each id. An id past the end becomes padding, so its derivative is 0 and not NaN."""
    return of_bags(jnp.atleast_1d(jnp.where(ids < table.shape[0], ids, -1))[..., None])


def choose_scatter(
    requested: Implementation | None, target: Target, ids: Array, table: Array, *rows: Array
) -> Plan:
    """For a scatter-add into the table. The gradient of a look-up is one too."""
    xla_wins = None
    is_wide = all(x.dtype == dtypes.accumulator(x.dtype) for x in (table, *rows))
    if target.platform == "cpu" and is_wide:
        xla_wins = "XLA's own scatter is as fast, except for 16-bit types"
    work = {"entries": local_ids(target.mesh, ids, ids.ndim), "width": width(table)}
    op = "embedding_scatter_add"
    return contraction.choose(op, requested, target, table, *rows, **work, xla_wins=xla_wins)


def local_ids(mesh: AbstractMesh, ids: Array, batch_ndim: int) -> int:
    """How many of the ids one device holds."""
    spec = sharding.batch_spec(mesh, ids, range(batch_ndim))
    return math.prod(sharding.local_shape(mesh, ids.shape, spec))


def partition(mesh: AbstractMesh, table: Array, ids: Array, batch_ndim: int) -> Partition | None:
    """How the table and the batch are sharded, if their types show it."""
    batch = partitioning.batch_names(batch_ndim)
    return partitioning.explicit_partition(mesh, (table, sharded.INNER), (ids, batch))


def rows_spec(table: Array, ids: Array, batch_ndim: int) -> PartitionSpec:
    """The sharding of a result that has a row of the table for each element of the batch."""
    of_ids, of_table = sharding.explicit_spec(ids), sharding.explicit_spec(table)
    of_row = (sharding.without(names, of_ids) for names in of_table[1:])
    return PartitionSpec(*of_ids[:batch_ndim], *of_row)
