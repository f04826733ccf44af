"""The row operations for CPUs, which `jaxops/_ops/tables/xla.py` defines."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

_OPERATIONS = ("merge", "gather", "scatter", "scatter_add")  # In the order of src/rows.cc.

plan = library.widest  # The kernel takes any size.


def rows(
    ids: Array,
    *arrays: Array,
    operation: str,
    limit: int = 0,
    size: int = 0,
    config: library.SimdConfig,
) -> Any:
    """One operation, on arrays with no empty axis. `limit` and `size` are for "merge".

    No table is reshaped on its way to the kernel, since XLA would then copy it.
    """
    row_shape = arrays[0].shape[1:]
    width = math.prod(row_shape)
    options = {
        "operation": np.int32(_OPERATIONS.index(operation)),
        "limit": np.int64(limit),
        "width": np.int64(width),
        "item_size": np.int64(arrays[0].dtype.itemsize),
    }
    run = functools.partial(call, "rows", config.width, options=options)
    like = jax.ShapeDtypeStruct

    if operation == "merge":
        return run((like((size,), np.int32), like((size, *row_shape), np.float32)), (ids, arrays))

    @jax.custom_batching.custom_vmap
    def on_table(ids: Array, table: Array, *new: Array) -> Array:
        if operation == "gather":
            return run(like((*ids.shape, *row_shape), table.dtype), (ids.ravel(), table))
        return run(table, (ids.ravel(), table, new), in_place={1: 0})

    @on_table.def_vmap
    def on_tables(count: int, batched: Sequence[bool], *args: Array) -> tuple[Array, bool]:
        """Treat stacked tables as one long table. A loop over them would copy each in turn."""
        if operation == "gather" and not batched[1]:
            return on_table(*args), True
        ids, tables, *new = args = tuple(
            x if is_batched else jnp.broadcast_to(x, (count, *x.shape))
            for x, is_batched in zip(args, batched, strict=True)
        )
        length = math.prod(tables.shape[1:]) // width
        if jax.export.is_symbolic_dim(count) or not 0 < count * length < 2**31:
            return jax.lax.map(lambda args: on_table(*args), args), True
        starts = length * jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        ids = jnp.where((ids >= 0) & (ids < length), starts + ids, -1)
        return on_table(ids, tables, *new), True

    return on_table(ids, *arrays)
