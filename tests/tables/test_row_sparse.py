"""Which gradients `row_sparse` keeps as rows, and that they equal plain JAX's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from tests.support.cases import assert_same
from tests.tables.losses import (
    ADAM,
    IDS,
    PARAMS,
    ROWS,
    Plain,
    bag,
    dense_step,
    look,
    mean,
    on_table,
    scanned,
    several,
    sparse_step,
    step_of,
    switched,
    tied,
    trained,
    unread,
    wrapped,
)

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.1, 0.1),))

SPARSE = {
    "look-up": look,
    "one id": lambda ops, p, ids: look(ops, p, ids[0, 0]),
    "no id": lambda ops, p, ids: look(ops, p, ids[:0]),
    "weighted bag": bag,
    "mean": mean,
    "several": several,
    "unread": unread,
    "frozen": on_table(lax.stop_gradient, look),
    "scaled": on_table(lambda table: 3 * table / 2, several),
    "jit": wrapped(jax.jit, several),
    "vmap": wrapped(lambda f: jax.vmap(f, (None, 0)), several),
    "remat": wrapped(jax.checkpoint, several),
    "scan": scanned(several, reverse=True, unroll=2),
    "scan of scan of remat": scanned(scanned(wrapped(jax.checkpoint, look))),
    "cond": switched(look, bag),
    "scan of cond": scanned(switched(bag, look, unread)),
    "scan and outside": lambda *args: scanned(look)(*args) * bag(*args),
}
DENSE = {
    "tied": tied,
    "penalty": lambda ops, p, ids: look(ops, p, ids) + jnp.sum(p["embedding"] ** 2),
    "one row": lambda ops, p, ids: look(ops, p, ids) + p["embedding"][20].sum(),
    "normalised": on_table(lambda table: table / jnp.linalg.norm(table), look),
    "sliced": on_table(lambda table: table[::-1], look),
    "reshaped": on_table(lambda table: table.reshape(3, -1).T, look),
    "sparse product": lambda ops, p, ids: (
        look(ops, p, ids)
        + jnp.sin(jaxops.CSR.fromdense(np.eye(2, ROWS, 20, "f")) @ p["embedding"]).sum()
    ),
    "stacked": lambda ops, p, ids: jax.vmap(
        lambda table, ids: look(ops, p | {"embedding": table}, ids)
    )(p["embedding"].reshape(4, -1, 3), ids % 13).sum(),
    "custom rule": on_table(clip_gradient, look),
    "tied in jit": lambda *args: look(*args) + wrapped(jax.jit, tied)(*args),
    "tied in scan": scanned(lambda *args: look(*args) + tied(*args)),
    "tied in one branch": scanned(switched(look, tied)),
    "vmap of cond": wrapped(lambda f: jax.vmap(f, (None, 0)), switched(look, mean)),
    "carried and changed": lambda ops, p, ids: lax.scan(
        lambda p, ids: (jax.tree.map(jnp.sin, p), look(ops, p, ids)), p, ids
    )[1].sum(),
}


@pytest.mark.parametrize("name", SPARSE | DENSE)
def test_a_step_equals_the_dense_one(name):
    loss = (SPARSE | DENSE)[name]
    tx, step = sparse_step(loss)
    assert_same(trained(tx, step), trained(*dense_step(loss)))
    (*_, choice) = jaxops.explain(step, PARAMS, tx.init(PARAMS), IDS)
    assert choice.op == "update_rows"
    assert ("the gradient of embedding is dense" in choice.reason) == (name in DENSE)


def test_outside_jit():
    assert_same(
        trained(*sparse_step(several), transform=lambda f: f), trained(*dense_step(several))
    )


def test_the_mean_of_several_batches():
    def accumulated(ops, params, batches):
        def add(total, ids):
            return jax.tree.map(jnp.add, total, jax.grad(several, 1)(ops, params, ids)), None

        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)
        return jax.tree.map(lambda g: g / len(batches), total)

    grad_fn = jaxops.row_sparse(functools.partial(accumulated, jaxops))
    assert "48 ids" in repr(grad_fn(PARAMS, IDS)["embedding"])
    ours, dense = sparse_step(several)[0], dense_step(several)[0]
    expected = trained(dense, step_of(dense, functools.partial(accumulated, Plain)))
    assert_same(trained(ours, step_of(ours, grad_fn)), expected)


def test_an_unread_table_stays_untrained_in_a_mean_of_gradients():
    """A dense step would decay every row."""
    tx = jaxops.table_optimizer(optax.adamw(0.1, weight_decay=1.0), rest=ADAM)
    grad_fn = jaxops.row_sparse(
        lambda *args: jax.tree.map(lambda g: g / 2, jax.grad(unread, 1)(jaxops, *args))
    )
    params, _ = trained(tx, step_of(tx, grad_fn))
    np.testing.assert_array_equal(params["embedding"], PARAMS["embedding"])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_an_unread_table_of_any_name_stays_untrained(transform):
    params = {"read": PARAMS["embedding"], "unread": PARAMS["embedding"]}
    tx = jaxops.table_optimizer(optax.adamw(0.1, weight_decay=1.0))
    grad_fn = jax.grad(lambda p, ids: jaxops.embedding_lookup(p["read"], ids).sum())
    new, _ = trained(tx, step_of(tx, jaxops.row_sparse(grad_fn)), params, transform=transform)
    np.testing.assert_array_equal(new["unread"], params["unread"])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_an_auxiliary_output_of_zeros_stays_an_array(transform):
    """It has the names and the shapes of the gradient."""

    def loss(params):
        return look(jaxops, params, IDS), jax.tree.map(jnp.zeros_like, params)

    grad_fn = jaxops.row_sparse(jax.grad(loss, has_aux=True))
    aux = transform(lambda params: grad_fn(params)[1])(PARAMS)
    assert isinstance(aux["embedding"], jax.Array)
    np.testing.assert_array_equal(aux["embedding"], np.zeros((ROWS, 3)))


CHANGES = {
    "negated": jnp.negative,
    "shifted": lambda g: g + 1,
    "masked": lambda g: g * (np.arange(ROWS) != 7)[:, None],
    "normalised": lambda g: g / jnp.linalg.norm(g),
    "quantized": lambda g: g.astype("float8_e4m3fn").astype(g.dtype),
    "plus 0 / 0": lambda g: g + jnp.full_like(g, 0 / g[1, 0]),
    "doubled in a loop": lambda g: lax.fori_loop(0, 2, lambda _, x: 2 * x + g, g),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_gradient_that_is_changed_inside_the_function(name):
    def grad_fn(table, ids):
        return CHANGES[name](
            jax.grad(look, 1)(jaxops, PARAMS | {"embedding": table}, ids)["embedding"]
        )

    table, tx = PARAMS["embedding"], jaxops.table_optimizer(optax.sgd(1.0))
    new, _ = jax.jit(step_of(tx, jaxops.row_sparse(grad_fn)))(table, tx.init(table), IDS)
    np.testing.assert_allclose(new, table - grad_fn(table, IDS), atol=1e-5)


def test_other_arguments_and_results_pass_through():
    def loss(params, ids, *, mode):
        assert mode == "train"
        scattered = jaxops.embedding_scatter_add(jnp.zeros((9, 3)), [1], params["w"][None])
        return look(jaxops, params, ids), (scattered, jnp.zeros(3), jnp.float32(2))

    grad_fn = jax.value_and_grad(loss, has_aux=True)
    results, grads = jaxops.row_sparse(grad_fn)(PARAMS, IDS, mode="train")
    grads["embedding"] = grads["embedding"].todense()
    assert_same((results, grads), grad_fn(PARAMS, IDS, mode="train"))
    assert jaxops.row_sparse(lambda: ("a", None, 3))() == ("a", None, 3)


def test_a_table_that_is_cast_first_stays_sparse():
    loss = on_table(lambda table: table.astype("bfloat16"), look)
    assert "20 ids" in repr(jaxops.row_sparse(jax.grad(loss, 1))(jaxops, PARAMS, IDS)["embedding"])
    assert_same(trained(*sparse_step(loss))[0], trained(*dense_step(loss))[0], 0.01)
