"""What the row-sparse step computes, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from jaxops import update_rows
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.support.programs import compilations
from tests.tables.cases import batch, dense_gradient, dense_step, lazy_step

pytestmark = pytest.mark.optimize(False)

SGD, ADAM, TABLE = optax.sgd(0.5), optax.adam(0.1), normal(13, 5)
CLIP, SCHEDULE = optax.clip_by_global_norm(0.7), optax.linear_schedule(0.3, 0.1, 4)


def check_steps(tx, expected_step, table=TABLE, implementation=None, **extra_args):
    options = {"extra_args": extra_args, "implementation": implementation}
    expected_step = jax.jit(functools.partial(expected_step, tx, **extra_args))
    step = jax.jit(functools.partial(update_rows, tx, **options))  # An id is past the end.
    actual = expected = table, jax.jit(tx.init)(table)
    for seed in range(3):
        ids, row_grads = batch(table, seed=seed)
        actual = step(*actual, ids, row_grads)
        expected = expected_step(*expected, *dense_gradient(table, ids, row_grads))
    assert_same(actual, expected)


@pytest.mark.parametrize("tx", [optax.chain(CLIP, optax.sgd(SCHEDULE)), optax.adagrad(0.1)])
def test_sgd_and_adagrad_equal_the_dense_step(tx, implementation):
    check_steps(tx, lambda *args: dense_step(*args[:-1]), implementation=implementation)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(CLIP, optax.inject_hyperparams(optax.adamw)(SCHEDULE, weight_decay=0.3)),
        optax.apply_if_finite(optax.sgd(0.1, momentum=0.9), 2),
    ],
)
@pytest.mark.version_independent
def test_other_optimizers_are_lazy(tx):
    check_steps(tx, lazy_step)


@pytest.mark.parametrize("shape", [(5,), (6, 6), (40, 2, 3)])
@pytest.mark.version_independent
def test_tables_of_any_shape(shape):
    check_steps(ADAM, lazy_step, normal(*shape))


def test_extra_args():
    check_steps(optax.polyak_sgd(), lazy_step, value=0.3)
    with pytest.raises(TypeError, match="'value'"):
        check_steps(optax.polyak_sgd(), lazy_step)


def test_columns_may_be_picked_by_their_place():
    check_steps(optax.stateless(lambda g, _: g.at[:, 0].set(0) * jnp.arange(5)), lazy_step)


def test_state_of_another_shape_and_type_and_fillers_with_fresh_state():
    """With a state of zeros, a filler would put 0 / 0 into the norm."""

    def update(grads, visits, _):
        return grads / visits[:, None], visits + (grads != 0).any(1)

    by_visits = optax.GradientTransformation(lambda table: jnp.ones(table.shape[0], int), update)
    check_steps(optax.chain(by_visits, CLIP), lazy_step)


def test_a_norm_of_the_table_is_that_of_the_named_rows():
    tx, ids = optax.lamb(0.1), np.array([3, -1, 3, 8, -1])
    row_grads, named = normal(5, 5), TABLE[[3, 8]]
    table, _ = update_rows(tx, TABLE, tx.init(TABLE), ids, row_grads)
    gradient = dense_gradient(TABLE, ids, row_grads)[0][[3, 8]]
    expected, _ = jax.jit(lambda: dense_step(tx, named, tx.init(named), gradient))()
    assert_same(np.asarray(table)[[3, 8]], expected)


@pytest.mark.parametrize(("rows", "ids"), [(13, []), (13, [-1, -5]), (0, [-1, -1])])
@pytest.mark.version_independent
def test_a_batch_with_no_rows_only_counts(rows, ids, implementation):
    table, row_grads = TABLE[:rows], np.ones((len(ids), 5))
    state = ADAM.init(table)
    actual = update_rows(ADAM, table, state, ids, row_grads, implementation=implementation)
    assert_same(actual, (table, optax.tree.set(state, count=np.int32(1))), 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent
def test_a_16_bit_row_is_rounded_once(dtype, implementation):
    """Summed in 16 bits, the gradient would stop at 256 or 2048. Rounded, it would be 3000."""
    tx, table = optax.sgd(1.0, momentum=0.5), np.full((3, 9), 3008, dtype)
    ids, row_grads = np.ones(3001, int), np.ones((3001, 9), dtype)
    with jax.numpy_dtype_promotion("strict"):
        args = tx, table, tx.init(table.astype("f")), ids, row_grads
        actual = update_rows(*args, implementation=implementation)
    trace = np.outer([0, 3001, 0], np.ones(9)).astype("f")
    state = optax.tree.set(tx.init(table), trace=trace)
    assert_same(actual, ((3008 - trace).astype(dtype), state), 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.version_independent
def test_a_16_bit_state_is_refused_and_the_cure_works(dtype):
    """In bfloat16, Adagrad's sum of unit gradients would stop at 256."""
    tx, table = optax.adagrad(0.1, initial_accumulator_value=2048.0), jnp.ones((3, 1), dtype)
    step = functools.partial(update_rows, tx, table, ids=[1], row_grads=table[:1])
    message = rf"sum_of_squares must be float32, got {dtype}.*tx.init\(table.astype\('float32'\)\)"
    with pytest.raises(ValueError, match=message) as error:
        step(tx.init(table))
    cure = str(error.value).partition("opt_state, with ")[2]
    _, state = step(eval(cure, {"jax": jax, "state": tx.init(table)}))
    assert state[0].sum_of_squares.tolist() == [[2048], [2049], [2048]]


@pytest.mark.version_independent
def test_16_bit_hyperparameters_are_refused_but_a_moment_may_be_narrow_on_request():
    table = TABLE.astype(jnp.bfloat16)
    tx = optax.inject_hyperparams(optax.sgd)(0.1)
    with pytest.raises(ValueError, match=r"\['learning_rate'\] must be float32"):
        update_rows(tx, table, tx.init(table), [1], table[:1])
    tx = optax.adam(0.1, mu_dtype=jnp.bfloat16)
    _, (state, _) = update_rows(tx, table, tx.init(TABLE), [1], table[:1])
    assert (state.mu.dtype, state.nu.dtype) == (jnp.bfloat16, jnp.float32)


def test_float64():
    with jax.enable_x64():
        table, _ = update_rows(SGD, np.ones(3), SGD.init(np.ones(3)), [1, 1], np.full(2, 2.0**-40))
        assert table.tolist() == [1, 1 - 2.0**-40, 1]


def test_vmap_and_grad(implementation):
    tables, (ids, row_grads) = normal(2, 13, 5), batch(TABLE)

    def score(step, table, rate, row_grads):
        tx = optax.sgd(rate, momentum=0.5)
        table, state = step(tx, table, tx.init(table), row_grads)
        return jnp.sum(jnp.sin(table)) + optax.tree.norm(state)

    def ours(tx, table, state, row_grads):
        return update_rows(
            tx, table, state, jnp.asarray(ids), row_grads, implementation=implementation
        )

    def plain(tx, table, state, row_grads):
        gradient = jnp.zeros_like(table).at[np.where(ids < 0, 99, ids)].add(row_grads)
        return dense_step(tx, table, state, gradient)

    def run(step):
        both = jax.value_and_grad(functools.partial(score, step), (0, 1, 2))
        return jax.vmap(both, (0, 0, None))(tables, jnp.array([0.1, 0.4]), row_grads)

    assert_same(*jax.jit(lambda: (run(ours), run(plain)))())


@pytest.mark.parametrize("shapes", [("13, 5", "4, 3", "4, 3, 5"), ("v, 5", "n, 3", "n, 3, 5")])
def test_export(shapes):
    def step(table, ids, row_grads):
        return update_rows(ADAM, table, ADAM.init(table), ids, row_grads)[0]

    args = TABLE, *batch(TABLE)
    exported = jax.export.export(jax.jit(step))(*jax.export.symbolic_args_specs(args, shapes))
    assert "jaxops_rows" not in exported.mlir_module()
    assert_same(exported.call(*args), jax.jit(step)(*args))


def test_checkify_reports_an_id_past_the_end():
    step = functools.partial(update_rows, SGD, TABLE, SGD.init(TABLE))
    error, _ = jax.jit(checkify.checkify(step))(jnp.array([13]), TABLE[:1])
    assert "ids must be less than 13" in error.get()


def test_a_traced_rate_does_not_leak():
    def step(rate):
        tx = optax.sgd(rate)
        return update_rows(tx, TABLE, tx.init(TABLE), [1], TABLE[1:2])[0]

    with jax.checking_leaks():
        assert_same(jax.jit(step)(0.5)[1], TABLE[1] / 2)


def test_a_second_eager_call_does_not_compile():
    step = functools.partial(update_rows, SGD, TABLE, SGD.init(TABLE), [1], TABLE[:1])
    step()
    with compilations() as events:
        step()
    assert not events


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.adafactor(0.1), "row-wise state, but its layout depends"),
        (optax.sm3(0.1), r"row-wise state, but state\[0\].mu\[1\] has shape \(width,\)"),
        (optax.lbfgs(), r"row-wise state, but .* \(10, rows, width\)"),
        (optax.MultiSteps(SGD, 2), "acc_grads saves them"),
        (optax.apply_every(2), "grad_acc saves them"),
        (optax.clip_by_block_rms(1.0), "must not depend on the number of rows"),
        (optax.adaptive_grad_clip(1.0), "must not depend on the number of rows"),
        (optax.contrib.muon(0.1), "must not depend on the number of rows"),
        (optax.stateless(lambda g, _: g.at[0].set(0)), "on a row's place"),
        (optax.stateless(lambda g, _: g * jnp.arange(g.shape[0])[:, None]), "on a row's place"),
    ],
)
def test_refused_optimizers(tx, message):
    """Rows, width, batch and L-BFGS's memory all have one size, so no shape tells them apart."""
    table = normal(10, 10)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: update_rows(tx, x, tx.init(x), np.arange(10), x), table)


def test_a_rate_for_each_row_is_refused_though_it_does_not_fit_the_batch():
    tx = optax.stateless(lambda g, _: g * np.ones((13, 1)))
    with pytest.raises(ValueError, match="on a row's place"):
        update_rows(tx, TABLE, tx.init(TABLE), [1, 2], TABLE[:2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tx": optax.adam}, TypeError, "tx must be an optax transformation"),
        ({"table": np.ones((13, 5), int)}, TypeError, "table must be a floating-point"),
        ({"state": SGD.init(TABLE)}, ValueError, r"state must come from tx.init\(table\)"),
        ({"state": ADAM.init(TABLE[:5])}, ValueError, r"state\[0\].mu must have shape \(13, 5\)"),
        ({"ids": [2**32 + 1]}, ValueError, "ids must be less than 13"),
        ({"ids": [1.0]}, TypeError, "ids must hold integers"),
        ({"row_grads": TABLE}, ValueError, r"row_grads must have shape \(1, 5\)"),
        ({"extra_args": {"value_fn": abs}}, TypeError, r"extra_args\['value_fn'\] must be an"),
        ({"implementation": "pallas"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_input(change, error, message):
    good = {"tx": ADAM, "table": TABLE, "state": ADAM.init(TABLE), "ids": [1]}
    with pytest.raises(error, match=message):
        update_rows(**good | {"row_grads": TABLE[:1]} | change)
