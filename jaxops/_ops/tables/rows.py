"""The moves of `xla.py`, on the CPU kernel or not, and on a table that a mesh may have split."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jaxops._dispatch import sharding
from jaxops._dispatch.guard import Function
from jaxops._dispatch.plan import Plan
from jaxops._ops.tables import xla


class Moves(NamedTuple):
    """Under a mesh the batch's rows are whole on every device, and a table stays as it is split.

    An automatic mesh does not show how that is, so there XLA makes the moves that touch a table.
    """

    plan: Plan
    mesh: AbstractMesh

    def merge(self, ids: Array, rows: Array, *, limit: int, size: int) -> tuple[Array, Array]:
        merge = self._with_kernel(xla.merge, limit=limit, size=size)

        def flat(ids: Array, rows: Array) -> tuple[Array, Array]:
            return merge(ids.ravel(), rows.reshape(ids.size, *rows.shape[ids.ndim :]))

        whole = PartitionSpec()
        return sharding.over_devices(flat, self.mesh, (whole, whole), whole)(ids, rows)

    def take(self, ids: Array, table: Array) -> Array:
        return self._on_table(xla.take, PartitionSpec(), ids, table)

    def put(self, ids: Array, table: Array, rows: Array) -> Array:
        return self._on_table(xla.put, jax.typeof(table).sharding.spec, ids, table, rows)

    def add(self, ids: Array, table: Array, rows: Array) -> Array:
        return self._on_table(xla.add, jax.typeof(table).sharding.spec, ids, table, rows)

    def _on_table(
        self, move: Function, spec: PartitionSpec, ids: Array, table: Array, *rows: Array
    ) -> Array:
        args = ids, table, *(jnp.broadcast_to(x, (ids.size, *table.shape[1:])) for x in rows)
        is_local = self.mesh.empty or self.mesh.are_all_axes_manual
        # The plan was made for the table, but an optimizer's state may have any shape and type.
        if is_local and 0 not in table.shape and table.dtype.itemsize in (2, 4):
            return self._with_kernel(move)(*sharding.vary_alike(args, like=args))
        return sharding.partitioned_by_xla(move, self.mesh, spec)(*args)

    def _with_kernel(self, move: Function, **sizes: int) -> Function:
        plain = functools.partial(move, **sizes)
        if self.plan.kernel is None:
            return plain
        kernel = functools.partial(self.plan.kernel, move=move.__name__, **sizes)
        run = jax.custom_jvp(self.plan.guard(kernel, plain))

        @run.defjvp
        def differentiate(primals: Any, tangents: Any) -> Any:
            return run(*primals), jax.jvp(plain, primals, tangents)[1]

        return run
