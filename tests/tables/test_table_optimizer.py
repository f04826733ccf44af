"""`table_optimizer` against optax's dense step: chunks, types, meshes and what may wrap it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxops
from jaxops._ops.tables import entries
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.support.meshes import MESH_TYPES, make_mesh, shapes_in
from tests.tables.losses import (
    ADAGRAD,
    ADAM,
    IDS,
    PARAMS,
    ROWS,
    WEIGHTS,
    Plain,
    bag,
    dense_step,
    look,
    mean,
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


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(entries, "_CPU_CHUNK", 9)
    jax.clear_caches()
    yield
    jax.clear_caches()


LAZY = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 2)),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0, momentum=0.9)),
    "lamb": optax.lamb(0.1),
}


@pytest.mark.parametrize("name", LAZY)
def test_bags_in_chunks_equal_update_rows(name, implementation, small_chunks):
    """Id 7 spans three chunks. Neither NaN in the padding nor an id past the end may spread."""
    tx, ids = LAZY[name], np.where(IDS == 9, ROWS, IDS)
    weights, cotangent = np.where(ids < 0, np.nan, WEIGHTS), normal(4, 3)

    def loss(table, ids):
        pooled = jaxops.embedding_bag(table, ids, weights=weights)
        return jnp.vdot(pooled, cotangent) + jaxops.embedding_lookup(table, ids[0, :2]).sum()

    def by_hand(table, state, ids):
        rows = (weights[..., None] * cotangent[:, None]).reshape(-1, 3)
        ids, rows = jnp.append(ids, ids[0, :2]), jnp.concatenate([rows, jnp.ones((2, 3))])
        return jaxops.update_rows(tx, table, state, ids, rows)

    ours = jaxops.table_optimizer(tx, implementation=implementation)
    step = step_of(ours, jaxops.row_sparse(jax.grad(loss)))
    table, results = PARAMS["embedding"], []
    for state, run in (ours.init(table), step), (tx.init(table), by_hand):
        new, run = table, jax.jit(run)
        for batch in ids, np.where(ids > 0, ids - 1, ids):
            new, state = run(new, state, batch)
        results.append(jax.tree.leaves((new, state)))
    assert_same(*results)
    assert jaxops.explain(step, table, ours.init(table), IDS)[-1][:2] == (
        "update_rows",
        implementation,
    )


def test_chunks_do_not_repeat_random_numbers(small_chunks):
    table, ids = jnp.zeros((12, 3)), np.arange(12).reshape(2, 6)
    tx = jaxops.table_optimizer(optax.add_noise(1.0, 0.0, key=0))
    grad_fn = jaxops.row_sparse(jax.grad(lambda table: jaxops.embedding_bag(table, ids).sum()))
    table, _ = jax.jit(step_of(tx, grad_fn))(table, tx.init(table))
    assert np.unique(table).size == table.size


@pytest.mark.parametrize("shape", [(2**21,), (300, 2, 2)])
def test_many_entries_in_rows_of_any_shape(shape, implementation):
    """The ids of the tall table take two passes of the radix sort."""
    random = np.random.default_rng(0)
    ids = random.integers(-1, shape[0], (300, 250)).astype(np.int32)
    ids[:, ::5] = shape[0] - 1
    table, tx = jnp.zeros(shape), jaxops.table_optimizer(ADAGRAD, implementation=implementation)
    grad_fn = jaxops.row_sparse(jax.grad(lambda table, ids: jaxops.embedding_bag(table, ids).sum()))
    _, state = jax.jit(step_of(tx, grad_fn))(table, tx.init(table), ids)
    counts = np.bincount(ids[ids >= 0], minlength=shape[0])
    (squares,) = jax.tree.leaves(state)
    np.testing.assert_allclose(squares.reshape(shape[0], -1)[:, -1], 0.1 + counts**2, rtol=1e-6)


@pytest.mark.parametrize("loss", [several, tied])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_types(loss, dtype, small_chunks):
    with jax.enable_x64(dtype == "float64"):
        params = PARAMS | {"embedding": jnp.asarray(PARAMS["embedding"], dtype)}
        new, state = trained(*sparse_step(loss), params)
    assert new["embedding"].dtype == dtype
    assert state[0].dtype == {"bfloat16": "float32"}.get(dtype, dtype)
    expected = trained(*dense_step(loss))[0]["embedding"]
    np.testing.assert_allclose(np.float32(new["embedding"]), expected, atol=0.03)


def test_the_step_under_vmap_scan_and_grad(small_chunks):
    def outer(tx, step):
        def final(params, ids):
            run = lambda carry, ids: (step(*carry, ids), None)  # noqa: E731
            (params, _), _ = lax.scan(run, (params, tx.init(params)), jnp.stack([ids, ids[::-1]]))
            return jnp.sum(params["embedding"] ** 2)

        both = jax.vmap(jax.value_and_grad(final), (None, 0))
        return jax.jit(both)(PARAMS, np.stack([IDS, IDS - 1]))

    assert_same(outer(*sparse_step(bag)), outer(*dense_step(bag)), 1e-4)


def test_an_export_with_a_symbolic_batch():
    tx, step = sparse_step(several)
    state, ids = tx.init(PARAMS), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), "int32")
    exported = jax.export.export(jax.jit(lambda p, ids: step(p, state, ids)[0]))(PARAMS, ids)
    assert_same(exported.call(PARAMS, IDS), jax.jit(step)(PARAMS, state, IDS)[0])


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.parametrize("rows", [None, "model"])
@pytest.mark.parametrize("loss", [several, look])
def test_on_a_mesh(kind, rows, loss, small_chunks):
    def run(step):
        def sharded(params, state, ids):
            args = params, state, jax.device_put(ids, P("data"))
            assert "is dense" not in str(jaxops.explain(step, *args))
            if rows:
                assert (ROWS, 3) not in shapes_in(jitted.lower(*args).compile().as_text())
            return jitted(*args)

        jitted = jax.jit(step)
        return sharded

    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        params = jax.device_put(PARAMS, {"embedding": P(rows), "w": P()})
        loss = {several: lambda *args: look(*args) * bag(*args), look: look}[loss]
        found = trained(*sparse_step(loss), params, transform=run)
    assert found[0]["embedding"].sharding.is_equivalent_to(params["embedding"].sharding, 2)
    assert_same(found, trained(*dense_step(loss)))


def test_in_a_shard_map_the_gradient_is_summed_over_the_devices():
    def on_shards(step):
        mesh = make_mesh(MESH_TYPES[0], data=4)
        return jax.jit(
            jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
        )

    assert_same(trained(*sparse_step(look), transform=on_shards), trained(*dense_step(look)))


def test_in_a_shard_map_each_device_trains_its_own_rows_beside_replicated_weights():
    def trained_on_shards(tx, step):
        specs = {"embedding": P("data"), "w": P()}
        run = jax.shard_map(
            lambda params, ids: step(params, tx.init(params), ids)[0],
            mesh=make_mesh(MESH_TYPES[0], data=4),
            in_specs=(specs, P("data")),
            out_specs=specs,
        )
        return jax.jit(run)(PARAMS, IDS % (ROWS // 4))

    assert_same(trained_on_shards(*sparse_step(look)), trained_on_shards(*dense_step(look)))


@pytest.mark.parametrize(
    ("loss", "rows", "tx"),
    [
        (bag, 100_000, ADAM),
        (wrapped(jax.checkpoint, bag), 100_000, ADAM),
        (scanned(switched(mean, unread)), 100_000, ADAM),
        (bag, 1000, LAZY["clipped"]),
    ],
    ids=["bag", "remat", "scan of cond", "clipped"],
)
def test_a_bags_step_holds_no_entries_x_width_and_no_second_table(loss, rows, tx, implementation):
    like, width = jax.ShapeDtypeStruct, 64
    params = {"embedding": like((rows, width), "float32"), "w": like((width,), "float32")}
    ids = like((8, 100, 20, 5), "int32")

    def long_bags(ops, p, ids):
        class Flat:
            @staticmethod
            def embedding_bag(table, ids, weights=None, **options):
                ids, weights = jax.tree.map(lambda x: lax.collapse(x, x.ndim - 2), (ids, weights))
                return ops.embedding_bag(table, ids, weights=weights, **options)

        return loss(Flat, p, ids)

    tx, step = sparse_step(long_bags, tx, implementation=implementation)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), ids
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < ids.size * width * 4 / 4


def test_tables_of_any_name_in_a_partition_and_a_table_left_to_the_rest():
    params = {"a": PARAMS["embedding"], "b": PARAMS["embedding"], "embedding": PARAMS["embedding"]}

    def loss(ops, params, ids):
        return sum(look(ops, PARAMS | {"embedding": table}, ids) for table in params.values())

    def partition(wrap):
        labels = {"a": "a", "b": "others", "embedding": "others"}
        others = jaxops.table_optimizer(ADAGRAD, rest=ADAM)
        return optax.partition({"a": wrap(optax.sgd(0.5)), "others": others}, labels)

    ours, dense = partition(jaxops.table_optimizer), partition(lambda tx: tx)
    found = trained(
        ours, step_of(ours, jaxops.row_sparse(jax.grad(functools.partial(loss, jaxops)))), params
    )
    assert_same(
        found, trained(dense, step_of(dense, jax.grad(functools.partial(loss, Plain))), params)
    )


def test_extra_arguments_reach_both_optimizers():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, _, *, rate: (jax.tree.map(lambda x: rate * x, g), state)
    )
    tx = jaxops.table_optimizer(inner, rest=inner)
    grads = jaxops.row_sparse(jax.grad(look, 1))(jaxops, PARAMS, IDS)
    updates, _ = tx.update(grads, tx.init(PARAMS), PARAMS, rate=2.0)
    expected = jax.tree.map(lambda p, g: p + 2 * g, PARAMS, jax.grad(look, 1)(Plain, PARAMS, IDS))
    assert_same(optax.apply_updates(PARAMS, updates), expected)


def test_the_layout_of_the_state_is_what_checkpoints_hold():
    state = jaxops.table_optimizer(ADAGRAD, rest=ADAM).init({"layers": [PARAMS]})
    found = {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(state)}
    assert found == {
        ".tables['layers/0/embedding'][0].sum_of_squares": (ROWS, 3),
        ".rest[0].count": (),
        ".rest[0].mu['layers'][0]['w']": (3,),
        ".rest[0].nu['layers'][0]['w']": (3,),
    }
    assert state.rest[0].mu["layers"][0]["embedding"] is None
    bare = jaxops.table_optimizer(ADAGRAD).init(PARAMS["embedding"])
    assert (list(bare.tables), bare.rest) == ([""], None)


AROUND = {
    "inject_hyperparams": lambda wrap: optax.inject_hyperparams(lambda rate: wrap(optax.sgd(rate)))(
        optax.linear_schedule(0.5, 0.1, 2)
    ),
    "frozen table": lambda wrap: optax.partition(
        {"embedding": optax.set_to_zero(), "w": ADAM}, {name: name for name in PARAMS}
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_transformations_around_it_that_do_no_arithmetic(name):
    ours, dense = AROUND[name](jaxops.table_optimizer), AROUND[name](lambda tx: tx)
    grad_fn = jax.grad(functools.partial(look, jaxops))
    found = trained(ours, step_of(ours, jaxops.row_sparse(grad_fn)))
    assert_same(found, trained(dense, step_of(dense, grad_fn)))


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.MultiSteps(tx, 2),
        lambda tx: optax.apply_if_finite(tx, 2),
        lambda tx: optax.chain(optax.clip(1.0), tx),
        lambda tx: optax.chain(tx, optax.scale(2.0)),
        lambda tx: optax.chain(tx, optax.add_decayed_weights(0.1)),
    ],
    ids=["MultiSteps", "apply_if_finite", "clip before", "scale after", "decay after"],
)
def test_other_transformations_around_it_are_told_where_to_go(around):
    tx = around(jaxops.table_optimizer(ADAGRAD, rest=ADAM))
    step = step_of(tx, jaxops.row_sparse(jax.grad(functools.partial(look, jaxops))))
    with pytest.raises((TypeError, ValueError), match="put any other transformation inside"):
        trained(tx, step)


def test_what_would_be_wrong_is_refused():
    tx = jaxops.table_optimizer(ADAGRAD, rest=ADAM)
    grads, state = jaxops.row_sparse(jax.grad(look, 1))(jaxops, PARAMS, IDS), tx.init(PARAMS)
    for other in ADAM, ADAGRAD, optax.sgd(0.1), optax.chain(optax.clip_by_global_norm(1.0), tx):
        with pytest.raises((TypeError, ValueError), match="RowGradient"):
            other.update(grads, other.init(PARAMS), PARAMS)
    with pytest.raises(TypeError, match="Add or scale gradients inside"):
        jax.tree.map(lambda a, b: a + b, grads, grads)
    with pytest.raises(ValueError, match="the params that it was given"):
        optax.apply_updates(jax.tree.map(jnp.sin, PARAMS), tx.update(grads, state, PARAMS)[0])
    with pytest.raises(ValueError, match="params must be given"):
        tx.update(grads, state)
    with pytest.raises(ValueError, match=r"comes from tx.init"):
        tx.update(grads, ADAM.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"grads must have shape \(9, 3\) at 'embedding'"):
        tx.update(grads, state, PARAMS | {"embedding": normal(9, 3)})
    with pytest.raises(ValueError, match='a table named "embedding"'):
        tx.init({"table": PARAMS["embedding"]})
    with pytest.raises(TypeError, match="the type of embedding"):
        tx.init({"embedding": IDS})
    with pytest.raises(ValueError, match="row-wise state"):
        jaxops.table_optimizer(optax.sm3(0.1)).init(PARAMS)
    with pytest.raises(TypeError, match="rest must be an optax transformation"):
        jaxops.table_optimizer(ADAM, rest=optax.adam)
    with pytest.raises(TypeError, match="grad_fn must be a function"):
        jaxops.row_sparse(grads)
