"""A caller's own transformation runs if it is row-wise, and is refused if it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from optax.projections import projection_l2_ball

from jaxops import update_rows
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.tables.cases import dense_gradient, lazy_step

pytestmark = pytest.mark.optimize(False)

TABLE, MATRIX, IDS = normal(7, 4), normal(4, 4, seed=1), np.array([3, 5, 4])
GRADS = -np.abs(normal(3, 4, seed=2))  # All below the zeros of the rows that are not named.
SCHEDULE = optax.linear_schedule(0.3, 0.1, 4)


def norm(x):
    return jnp.linalg.norm(x, axis=1, keepdims=True)


def unit(x):
    return x / jnp.linalg.norm(x)


ROW_WISE = {
    "max norm": lambda g, p: (p - g) / jnp.maximum(1, norm(p - g)) - p,
    "tangent": lambda g, p: g - p * jnp.einsum("vd,vd->v", g, p)[:, None],
    "vmap": lambda g, p: jax.vmap(lambda g, p: jnp.outer(g, p) @ p)(g, p),
    "map": lambda g, _: lax.map(jnp.cumsum, g),
    "matrix": lambda g, _: (MATRIX @ g.T).T @ MATRIX,
    "solve": lambda g, _: jnp.linalg.solve(MATRIX + 4 * np.eye(4, dtype="f"), g.T).T,
    "activations": lambda g, p: jax.nn.softmax(g) + jax.nn.relu(p) + jax.nn.softplus(g),
    "columns joined": lambda g, _: jnp.concatenate([jnp.zeros_like(g[:, :1]), g[:, 1:]], axis=1),
    "columns moved": lambda g, _: jnp.roll(g, 1, 1) + g[:, ::-1] + g[:, np.int32([1, 0, 3, 3])],
    "columns set": lambda g, _: g.at[:, np.int32([0, 2])].add(1).at[:, 1].multiply(2),
    "columns padded": lambda g, _: jnp.pad(g[:, 1:], ((0, 0), (1, 0))),
    "columns stacked": lambda g, _: jnp.stack(jnp.split(g, 2, axis=1), axis=2).reshape(-1, 4),
    "order in a row": lambda g, _: jnp.take_along_axis(g, g.argsort(1), 1) + g.sort(1).cumsum(1),
    "best in a row": lambda g, _: jax.nn.one_hot(g.argmax(1), 4) * lax.top_k(g, 1)[0],
    "median of a row": lambda g, _: g - jnp.median(g, axis=1, keepdims=True) * g.std(1)[:, None],
    "loops": lambda g, _: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + g, g),
    "checkpoint": lambda g, _: jax.checkpoint(jnp.tanh)(lax.stop_gradient(g)),
    "gradient": lambda g, p: g + jax.grad(lambda p: jnp.sum(jnp.abs(p) ** 3))(p),
    # Over all the rows, to which those that are not named add zeros.
    "norm": lambda g, _: unit(jnp.clip(jnp.nan_to_num(g), -1, 1)),
    "column norms": lambda g, _: g / jnp.sqrt(jnp.einsum("vd,vd->d", g, g)),
    "second moments": lambda g, _: g @ (g.T @ g),
    "largest size": lambda g, _: g / jnp.abs(g).max(),
    "maximum": lambda g, _: g - g.max(0),
    "all": lambda g, _: jnp.where(jnp.all(g < 0), g, 2 * g),
}

NOT_ROW_WISE = {
    "first row joined": lambda g, _: jnp.concatenate([jnp.zeros_like(g[:1]), g[1:]]),
    "first row padded": lambda g, _: lax.pad(g, np.float32(0), [(-1, 1, 0), (0, 0, 0)]),
    "first row written": lambda g, _: lax.dynamic_update_slice(g, jnp.zeros((1, 4), "f"), (0, 0)),
    "first row read": lambda g, _: g - g[0],
    "last row read": lambda g, _: g - g[-1:],
    "row gathered": lambda g, _: g - g[np.int32([0])],
    "transposed": lambda g, _: g.T.at[:, 0].set(0).T,
    "flattened": lambda g, _: g.ravel().at[:4].set(0).reshape(g.shape),
    "reshaped": lambda g, _: g.reshape(4, -1).T,
    "reversed": lambda g, _: g[::-1],
    "rolled": lambda g, _: jnp.roll(g, 1, 0),
    "sorted": lambda g, _: g.sort(0),
    "running sum": lambda g, _: g.cumsum(0),
    "scan": lambda g, _: lax.scan(lambda c, row: (c + row, c), jnp.zeros(4, "f"), g)[1],
    "fft": lambda g, _: jnp.fft.fft(g, axis=0).real,
    "pairs of rows": lambda g, _: (g @ g.T) @ g,
    "argmax": lambda g, _: g * g.argmax(0),
    "product": lambda g, _: g * (1 + g).prod(0),
    "count": lambda g, _: g / jnp.ones_like(g).sum(),
    "softmax": lambda g, _: jax.nn.softmax(g, axis=0),
    "floor in a sum": lambda g, _: g / jnp.maximum(jnp.abs(g), 0.1).sum(),
    "clip in a sum": lambda g, _: g / jnp.clip(g * g, min=0.5).sum(),
    "count above a floor": lambda g, _: g / jnp.sum(g > -0.5),
    "fixed noise": lambda g, _: g * jax.random.bernoulli(jax.random.key(0), 0.5, g.shape),
    "callback": lambda g, _: jax.pure_callback(np.flipud, g, g),
    "in jit": lambda g, _: jax.jit(jnp.flipud)(g),
    "in cond": lambda g, _: lax.cond(g.sum() > 0, jnp.flipud, jnp.sin, g),
    "in a loop": lambda g, _: lax.while_loop(lambda x: x.sum() > 9, lambda x: x[::-1] / 2, g),
}


def step(tx, table):
    return update_rows(tx, table, tx.init(table), IDS, GRADS)


def test_row_wise_functions_equal_the_dense_step_in_the_named_rows(implementation):
    """One step gives all their results, so that there is one program to compile."""

    def update(grads, _, rows):
        return grads, {name: function(grads, rows) for name, function in ROW_WISE.items()}

    def init(table):
        return dict.fromkeys(ROW_WISE, jnp.zeros_like(table))

    tx = optax.GradientTransformation(init, update)
    actual = update_rows(tx, TABLE, init(TABLE), IDS, GRADS, implementation=implementation)
    dense = dense_gradient(TABLE, IDS, GRADS)
    assert_same(actual, jax.jit(lazy_step, static_argnums=0)(tx, TABLE, init(TABLE), *dense))


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_it_is_refused(name):
    with pytest.raises(ValueError, match="tx must not depend on the number of rows or on a row's"):
        jax.eval_shape(lambda x: step(optax.stateless(NOT_ROW_WISE[name]), x), TABLE)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.stateless(lambda g, p: projection_l2_ball(p + g, 5.0) - p), "table's weights"),
        (optax.stateless(lambda g, p: g / jnp.abs(p).max()), "table's weights"),
        (optax.adamw(0.1, mask=lambda p: p.shape != TABLE.shape), "other steps"),
        (optax.stateless(lambda g, _: g * (0.1 if g.shape[0] == 7 else 1.0)), "other steps"),
    ],
)
def test_what_needs_the_whole_table_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: step(tx, x), TABLE)


@pytest.mark.parametrize(
    "first",
    [
        optax.novograd(0.1),
        optax.conditionally_mask(optax.adagrad(0.1), lambda count: count % 2 == 0),
        optax.chain(
            optax.adam(0.1), optax.stateless(lambda g, _: g / jnp.where(unit(g).sum() == 0, 1, 2))
        ),
    ],
)
def test_another_test_of_equality_is_not_taken_for_the_first_step(first):
    tx = optax.chain(first, optax.clip_by_global_norm(0.01), optax.adam(0.1))
    dense = dense_gradient(TABLE, IDS, GRADS)
    assert_same(step(tx, TABLE), lazy_step(tx, TABLE, tx.init(TABLE), *dense))


@pytest.mark.parametrize("flag", sorted({"jax_custom_jvp3", "jax_remat3"} & {*jax.config.values}))
def test_jaxs_coming_forms_of_a_call_are_opened(flag):
    def trace(function):
        tx = optax.stateless(lambda g, _: jax.checkpoint(function)(jax.nn.relu(g)))
        return jax.eval_shape(lambda x: step(tx, x)[0], TABLE)

    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert trace(jnp.fliplr).shape == TABLE.shape
        with pytest.raises(ValueError, match="applies `rev` to the rows"):
            trace(jnp.flipud)
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize(
    ("init", "update", "rate"),
    [
        (jnp.copy, lambda g, first, p: (first - p - g, first), SCHEDULE),
        (jnp.copy, lambda g, last, p: (0.9 * (p - last) - g, p), 0.5),
        (lambda p: 0 * p, lambda g, trace, _: (trace - g, trace / 2 - g), SCHEDULE),
    ],
    ids=["decay to the start", "heavy ball", "zeros"],
)
def test_the_state_may_start_from_the_table(init, update, rate):
    tx = optax.chain(optax.GradientTransformation(init, update), optax.sgd(rate))
    dense = dense_gradient(TABLE, IDS, GRADS)
    assert_same(step(tx, TABLE), lazy_step(tx, TABLE, tx.init(TABLE), *dense))


def test_a_norm_of_the_updates_may_be_recorded_but_not_learned_from():
    def with_norm(scale):
        def update(grads, total, _):
            return grads * scale(total), total + jnp.linalg.norm(grads)

        keep = optax.GradientTransformation(lambda _: jnp.ones(()), update)
        return optax.chain(optax.adam(0.1), keep)

    _, (_, total) = step(with_norm(lambda _: 1), TABLE)
    assert total == pytest.approx(1 + 0.1 * 12**0.5, rel=1e-4)
    with pytest.raises(ValueError, match=r"total over the table, but state\[1\] keeps one"):
        step(with_norm(jnp.reciprocal), TABLE)
