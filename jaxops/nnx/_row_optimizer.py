"""Row-sparse training for an NNX table."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxops import update_rows
from jaxops._checks import dtypes
from jaxops._dispatch.choice import CpuImplementation
from jaxops._ops.tables import optimizer


class RowOptimizer(nnx.Pytree):
    """`flax.nnx.Optimizer` for an `Embed`, whose step touches only the rows in the batch.

    It runs `jaxops.update_rows`. Look the rows up outside the loss, and differentiate them in place
    of the table. A 16-bit table gets float32 state. The state is sharded as the table is, or as
    its `optimizer_sharding` says.

    >>> embed = jaxops.nnx.Embed(3, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> optimizer = RowOptimizer(embed, optax.sgd(0.25))
    >>> ids = jnp.array([2, 0, 2])
    >>> optimizer.update(embed, ids, jax.grad(jnp.sum)(embed(ids)))
    >>> embed.embedding[...].tolist()
    [[0.75], [1.0], [0.5]]

    Args:
        embed: The table, as a `jaxops.nnx.Embed` or a `flax.nnx.Embed`.
        tx: An optax transformation with row-wise state.
        implementation: As in `jaxops.update_rows`.
    """

    def __init__(
        self,
        embed: nnx.Embed,
        tx: optax.GradientTransformation,
        *,
        implementation: CpuImplementation | None = None,
    ) -> None:
        optimizer.check_type(tx)
        self.opt_state = nnx.data(_initial_state(tx, _parameter(embed)))
        self.step = nnx.OptState(jnp.zeros((), jnp.uint32))
        self.tx = tx
        self.implementation: CpuImplementation | None = implementation

    def update(
        self,
        embed: nnx.Embed,
        ids: ArrayLike,
        row_grads: ArrayLike,
        *,
        extra_args: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Updates the table and the state, given the gradient of the loss for `embed(ids)`."""
        parameter = _parameter(embed)
        table, state = update_rows(
            self.tx,
            parameter[...],
            nnx.as_pure(self.opt_state),
            ids,
            row_grads,
            extra_args=extra_args,
            implementation=self.implementation,
        )
        parameter.set_value(table)
        variables = jax.tree.leaves(self.opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
            variable.set_value(value)
        self.step.set_value(jnp.add(self.step[...], 1))  # Restored, it may be a NumPy array.


def _initial_state(tx: optax.GradientTransformation, parameter: nnx.Param[Array]) -> Any:
    """`tx.init` of a table of at least float32, under `jit` so that no device holds all of it."""
    table, metadata = parameter[...], dict(parameter.get_metadata())
    layout, wide = optimizer.state_layout(tx, table), dtypes.accumulator(table.dtype)
    # On an automatic mesh, `jit` would replicate the arrays of zeros.
    placed = getattr(table, "sharding", None)
    if "optimizer_sharding" in metadata:
        metadata["out_sharding"], placed = metadata.pop("optimizer_sharding"), None

    def as_variable(like: jax.ShapeDtypeStruct, x: Array) -> nnx.OptState:
        """A variable shards its value as its metadata says."""
        if x.shape == table.shape:
            return nnx.OptVariable(x, **metadata)
        if optimizer.has_rows(like) and (sharding := metadata.get("out_sharding")):
            return nnx.OptArray(x, **metadata | {"out_sharding": _by_rows(sharding)})
        return nnx.OptArray(x)

    def placement(like: jax.ShapeDtypeStruct) -> NamedSharding | None:
        if not (optimizer.has_rows(like) and isinstance(placed, NamedSharding)):
            return None
        has_columns = like.ndim > 1 and jax.export.is_symbolic_dim(like.shape[1])
        return placed if has_columns else _by_rows(placed)

    def initial(table: Array) -> Any:
        return jax.tree.map(as_variable, layout, tx.init(table.astype(wide)))

    return jax.jit(initial, out_shardings=jax.tree.map(placement, layout))(table)


def _by_rows(sharding: Any) -> Any:
    """For state of another shape than the table's, such as one number for each row."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=jax.P(*sharding.spec[:1]))
    return tuple(sharding)[:1]


def _parameter(embed: nnx.Embed) -> nnx.Param[Array]:
    if not isinstance(embed, nnx.Embed):
        raise TypeError(f"embed must be an Embed module, got {type(embed).__name__}")
    return embed.embedding
