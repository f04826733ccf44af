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
    of the table. A 16-bit table gets float32 state.

    >>> embed = jaxops.nnx.Embed(3, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> optimizer = RowOptimizer(embed, optax.sgd(0.25))
    >>> ids = jnp.array([2, 0, 2])
    >>> optimizer.update(embed, ids, jax.grad(jnp.sum)(embed(ids)))
    >>> embed.embedding[...].tolist()
    [[0.75], [1.0], [0.5]]

    Args:
        embed: the table, as our `Embed` or Flax's.
        tx: an optax transformation with row-wise state.
        implementation: as in `jaxops.update_rows`.
    """

    def __init__(
        self,
        embed: nnx.Embed,
        tx: optax.GradientTransformation,
        *,
        implementation: CpuImplementation | None = None,
    ) -> None:
        optimizer.check_type(tx)
        parameter = _parameter(embed)

        def as_variable(x: Array) -> nnx.OptState:
            if x.shape == parameter.shape:  # The metadata may say how to shard it.
                return nnx.OptVariable(x, **parameter.get_metadata())
            return nnx.OptArray(x)

        self.opt_state = nnx.data(jax.tree.map(as_variable, _initial_state(tx, parameter[...])))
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


def _initial_state(tx: optax.GradientTransformation, table: Array) -> Any:
    """`tx.init` of a table of at least float32, under `jit` so that no such copy is made."""
    layout = optimizer.state_layout(tx, table)
    # On an automatic mesh, `jit` would replicate the arrays of zeros.
    sharding = getattr(table, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    shardings = jax.tree.map(
        lambda x: sharding if optimizer.has_rows(x) and x.ndim == table.ndim else None, layout
    )
    wide = dtypes.accumulator(table.dtype)
    return jax.jit(lambda table: tx.init(table.astype(wide)), out_shardings=shardings)(table)


def _parameter(embed: nnx.Embed) -> nnx.Param[Array]:
    if not isinstance(embed, nnx.Embed):
        raise TypeError(f"embed must be an Embed module, got {type(embed).__name__}")
    return embed.embedding
