"""`row_sparse` and `table_optimizer`, against plain JAX's gradient and optax's dense step."""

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

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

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


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(entries, "_CPU_CHUNK", 9)
    jax.clear_caches()
    yield
    jax.clear_caches()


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


def test_a_table_that_is_cast_first_stays_sparse():
    loss = on_table(lambda table: table.astype("bfloat16"), look)
    assert "20 ids" in repr(jaxops.row_sparse(jax.grad(loss, 1))(jaxops, PARAMS, IDS)["embedding"])
    assert_same(trained(*sparse_step(loss))[0], trained(*dense_step(loss))[0], 0.01)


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
