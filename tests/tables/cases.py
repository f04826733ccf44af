"""Batches with every kind of id, and the step that they should give."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from tests.support.matrix_cases import normal


def batch(table, shape=(4, 3), seed=0):
    """Ids with repeats, padding and one past the end, and gradients with NaN for the last two."""
    ids = np.random.default_rng(seed).integers(len(table), size=shape, dtype=np.int32)
    ids.flat[:4] = -1, len(table), ids.flat[-1], -(2**31)
    row_grads = normal(*shape, *table.shape[1:], seed=seed)
    row_grads[(ids < 0) | (ids >= len(table))] = np.nan
    return ids, row_grads


def dense_gradient(table, ids, row_grads):
    """The table's gradient, and which rows were named."""
    real = (ids >= 0) & (ids < len(table))
    gradient = np.zeros(table.shape)
    np.add.at(gradient, ids[real], row_grads[real])
    return gradient.astype(np.float32), np.isin(np.arange(len(table)), ids)


def dense_step(tx, table, state, gradient, **extra_args):
    updates, state = tx.update(gradient, state, table, **extra_args)
    return optax.apply_updates(table, updates), state


def lazy_step(tx, table, state, gradient, named, **extra_args):
    """The dense step, undone in the rows that were not named."""

    def keep(new, old):
        return jnp.where(named, new.T, old.T).T if new.shape[:1] == named.shape else new

    return jax.tree.map(keep, dense_step(tx, table, state, gradient, **extra_args), (table, state))


def training_step(tx, table, state, ids):
    """A look-up, a loss and its update."""
    rows = jaxops.embedding_lookup(table, ids)
    loss, row_grads = jax.value_and_grad(lambda rows: jnp.sum(jnp.sin(rows)))(rows)
    return *jaxops.update_rows(tx, table, state, ids, row_grads), loss
