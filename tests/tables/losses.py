"""Losses that read a table, and steps that train it: row-sparse, or dense in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxops
from tests.support.matrix_cases import normal

ROWS = 52
PARAMS = {"embedding": normal(ROWS, 3), "w": normal(3)}
IDS = np.int32([[3, 7, -1, 7, 9], [7, 7, 0, 7, 7], [-1] * 5, [51, 7, 2, -4, 3]])
WEIGHTS = normal(*IDS.shape)
ADAGRAD, ADAM = optax.adagrad(0.1), optax.adam(0.1)


class Plain:
    """The look-ups in plain JAX."""

    @staticmethod
    def embedding_lookup(table, ids):
        return jnp.where((ids >= 0)[..., None], table[ids], 0)

    @staticmethod
    def embedding_bag(table, ids, weights=1.0, combiner="sum"):
        sums = jnp.sum(Plain.embedding_lookup(table, ids) * jnp.expand_dims(weights, -1), -2)
        return sums / (ids >= 0).sum(-1, keepdims=True).clip(1) if combiner == "mean" else sums


def look(ops, p, ids):
    return jnp.sin(ops.embedding_lookup(p["embedding"], ids) @ p["w"]).sum()


def bag(ops, p, ids):
    weights = WEIGHTS[0] * p["w"][0] + ids  # They have a gradient too.
    return jnp.sin(ops.embedding_bag(p["embedding"], ids, weights=weights / 50) @ p["w"]).sum()


def mean(ops, p, ids):
    return jnp.sin(ops.embedding_bag(p["embedding"], ids, combiner="mean")).sum()


def several(ops, p, ids):
    return look(ops, p, ids) * bag(ops, p, ids[::-1]) + mean(ops, p, ids[..., :2])


def scanned(f, **options):
    def run(ops, p, ids):
        return lax.scan(lambda c, ids: (c / 2 + f(ops, p, ids), c), 0.0, ids, **options)[1].sum()

    return run


def wrapped(transform, f):
    return lambda ops, p, ids: transform(functools.partial(f, ops))(p, ids).sum()


def switched(*branches):
    def run(ops, p, ids):
        functions = [functools.partial(f, ops) for f in branches]
        return lax.switch(ids.ravel()[0] % len(branches), functions, p, ids)

    return run


def unread(ops, p, ids):
    return p["w"].sum()


def tied(ops, p, ids):
    return jax.nn.logsumexp(ops.embedding_lookup(p["embedding"], ids) @ p["embedding"].T)


def on_table(change, f):
    return lambda ops, p, ids: f(ops, p | {"embedding": change(p["embedding"])}, ids)


def step_of(tx, grad_fn):
    def step(params, state, *args):
        updates, state = tx.update(grad_fn(params, *args), state, params)
        return optax.apply_updates(params, updates), state

    return step


def sparse_step(loss, tx=ADAGRAD, **options):
    tx = jaxops.table_optimizer(tx, rest=ADAM, **options)
    return tx, step_of(tx, jaxops.row_sparse(jax.grad(functools.partial(loss, jaxops))))


def dense_step(loss, tx=ADAGRAD):
    tx = optax.partition({"embedding": tx, "w": ADAM}, {name: name for name in PARAMS})
    return tx, step_of(tx, jax.grad(functools.partial(loss, Plain)))


def trained(tx, step, params=PARAMS, ids=IDS, transform=jax.jit):
    state, step = tx.init(params), transform(step)
    for batch in ids, np.roll(ids, 1, -1):
        params, state = step(params, state, batch)
    return params, jax.tree.leaves(state)
