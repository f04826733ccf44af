"""Whole Linen and NNX models train row-sparse, and end where their dense steps do."""

import doctest

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxops
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.support.meshes import MESH_TYPES, make_mesh

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

IDS = np.int32([[3, 7, -1], [7, 7, 0], [5, -1, -1], [1, 2, 11]])
WEIGHTS = normal(*IDS.shape)
TABLES, REST = optax.adagrad(0.1), optax.sgd(0.1, momentum=0.5)
SPARSE = jaxops.table_optimizer(TABLES, rest=REST)


def labels(params):
    return jax.tree.map_with_path(lambda path, _: str("embedding" in str(path)), params)


DENSE = optax.partition({"True": TABLES, "False": REST}, labels)


def dense_tables(step, *args):
    return [x.reason.split()[-3] for x in jaxops.explain(step, *args) if "is dense" in x.reason]


class Cell(nn.Module):
    @nn.compact
    def __call__(self, h, ids):
        return jnp.tanh(h + jaxops.linen.Embed(12, 4)(ids)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        boxed = nn.with_partitioning(nn.initializers.normal(1.0), (None, None))
        shared = jaxops.linen.Embed(12, 4, embedding_init=boxed, name="shared")
        tied = jaxops.linen.Embed(12, 4, name="tied")
        x = shared(ids[:, 0]) * shared.bag(ids, weights=nn.Dense(3)(WEIGHTS)) + tied(ids[:, 1])
        broadcast = {"variable_broadcast": "params", "split_rngs": {"params": False}}
        x, _ = nn.scan(nn.remat(Cell), in_axes=1, **broadcast)(name="scanned")(x, ids)
        x, _ = nn.jit(Cell)(name="jitted")(x, ids[:, 2])
        mapped = nn.vmap(Cell, variable_axes={"params": None}, split_rngs={"params": False})
        x, _ = mapped(name="mapped")(x, ids[:, 0])
        return tied.attend(nn.BatchNorm(use_running_average=False)(x))


def test_linen_with_a_train_state():
    model = LinenModel()
    variables = jax.jit(model.init)(jax.random.key(0), IDS)

    def loss(params, stats, ids):
        logits, stats = model.apply({"params": params, **stats}, ids, mutable="batch_stats")
        return jax.nn.logsumexp(logits), stats

    def train(tx, wrap):
        @jax.jit
        def step(state, stats, ids):
            grad_fn = wrap(jax.value_and_grad(loss, has_aux=True))
            (value, stats), grads = grad_fn(state.params, stats, ids)
            return state.apply_gradients(grads=grads), stats, value

        state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)
        state, stats, _ = step(state, {"batch_stats": variables["batch_stats"]}, IDS)
        state = serialization.from_bytes(state, serialization.to_bytes(state))
        state, stats, value = step(state, stats, IDS[::-1] - 1)
        return (state.params, stats, value), state, dense_tables(step, state, stats, IDS)

    found, state, dense = train(SPARSE, jaxops.row_sparse)
    assert_same(found, train(DENSE, lambda f: f)[0], 1e-4)
    assert dense == ["tied/embedding"]
    assert len(state.opt_state.tables) == 5
    assert state.opt_state.tables["shared/embedding"][0].sum_of_squares.names == (None, None)


class NNXModel(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.tables = nnx.List(jaxops.nnx.Embed(12, 4, rngs=rngs, **options) for _ in range(3))
        self.twin = self.tables[0]
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, ids):
        first, second, tied = self.tables
        x = self.twin(ids[:, 0]) * first.bag(ids, weights=WEIGHTS) + tied(ids[:, 1])
        loop = nnx.scan(
            nnx.remat(lambda table, x, ids: jnp.tanh(x + table(ids))),
            in_axes=(None, nnx.Carry, 1),
            out_axes=nnx.Carry,
        )
        x = loop(second, x, ids)
        x += nnx.cond(ids[0, 0] > 2, lambda t: t(ids[:, 2]), lambda t: t.bag(ids), second)
        return tied.attend(self.dropout(self.norm(x)))


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_nnx_with_its_optimizer_keeps_the_state_that_the_loss_changes(jit):
    def train(tx, wrap, jit):
        @jit
        def step(model, optimizer, ids):
            grad_fn = wrap(nnx.value_and_grad(lambda m, ids, _: jax.nn.logsumexp(m(ids))))
            value, grads = grad_fn(model, ids, "not an array")
            optimizer.update(model, grads)
            is_dense[:] = (isinstance(g, jax.Array) for g in jax.tree.leaves(grads["tables"]))
            return value

        model, is_dense = NNXModel(), []
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        values = [step(model, optimizer, ids) for ids in (IDS, IDS[::-1] - 1)]
        return (values, nnx.state(model, nnx.Not(nnx.RngKey))), is_dense

    found, is_dense = train(SPARSE, jaxops.nnx.row_sparse, jit)
    assert_same(found, train(DENSE, lambda f: f, nnx.jit)[0], 1e-4)
    assert is_dense == [False, False, True]


def test_explain_takes_an_nnx_model_that_holds_a_table_under_two_names():
    def step(model, optimizer):
        grad_fn = jaxops.nnx.row_sparse(nnx.grad(lambda model: model(IDS).sum()))
        optimizer.update(model, grad_fn(model))

    model = NNXModel()
    optimizer = nnx.Optimizer(model, SPARSE, wrt=nnx.Param)
    assert dense_tables(step, model, optimizer) == ["tables/2/embedding"]
    assert optimizer.step[...] == 0


def test_nnx_with_a_partition():
    def train(tx, wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(jaxops.nnx.Embed(12, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        grad_fn = wrap(nnx.grad(lambda model: model(IDS).sum()))
        optimizer.update(model, grad_fn(model))
        return nnx.state(model)

    tx = optax.partition({"True": jaxops.table_optimizer(TABLES), "False": REST}, labels)
    assert_same(train(tx, jaxops.nnx.row_sparse), train(DENSE, lambda f: f))


def test_nnx_keeps_a_variable_that_the_loss_adds():
    def loss(embed):
        embed.rows = nnx.Intermediate(embed(IDS))
        return embed(IDS).sum()

    embed = jaxops.nnx.Embed(12, 4, rngs=nnx.Rngs(0))
    jaxops.nnx.row_sparse(nnx.grad(loss))(embed)
    assert_same(embed.rows[...], embed(IDS))
    assert isinstance(embed.rows, nnx.Intermediate)


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_nnx_keeps_every_other_change_to_a_module(jit):
    class Model(nnx.Module):
        def __init__(self):
            self.table = jaxops.nnx.Embed(12, 4, rngs=nnx.Rngs(0))
            self.calls, self.is_new, self.stale = jnp.zeros(()), True, nnx.Cache(jnp.ones(2))
            self.embedding = nnx.Cache(jnp.ones(2))

    def loss(model):
        model.calls, model.is_new = model.calls + 1, False
        model.embedding[...] = jnp.zeros(2)  # It looks like the gradient of an unread table.
        del model.stale
        return model.table(IDS).sum()

    @jit
    def step(model):
        jaxops.nnx.row_sparse(nnx.grad(loss))(model)

    step(model := Model())
    assert (model.calls, model.is_new, hasattr(model, "stale")) == (1, False, False)
    assert model.embedding[...].tolist() == [0, 0]


def test_the_example_of_the_nnx_function():
    function = jaxops.nnx.row_sparse
    names = {"jnp": jnp, "jaxops": jaxops, "nnx": nnx, "optax": optax, "row_sparse": function}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "nnx", None, None)
    assert example.examples
    assert not doctest.DocTestRunner(verbose=False).run(example).failed


def test_the_plain_function_does_not_lose_an_nnx_models_state_silently():
    with pytest.raises(Exception, match="trace level"):
        jaxops.row_sparse(nnx.grad(lambda model: model(IDS).sum()))(NNXModel())


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.parametrize(("key", "rows"), [("out_sharding", 3), ("optimizer_sharding", 12)])
def test_an_nnx_tables_state_is_sharded_as_its_metadata_says(kind, key, rows):
    @nnx.jit
    def step(embed, optimizer):
        optimizer.update(embed, jaxops.nnx.row_sparse(nnx.grad(lambda e: e(IDS).sum()))(embed))

    with jax.set_mesh(make_mesh(kind, x=4)):
        metadata = {key: ("x", None)}
        embed = jaxops.nnx.Embed(12, 4, embedding_metadata=metadata, rngs=nnx.Rngs(0))
        both = embed, nnx.Optimizer(embed, SPARSE, wrt=nnx.Param)
        step(*both)
        assert dense_tables(step, *both) == []
    assert [len(x.addressable_shards[0].data) for x in jax.tree.leaves(both) if x.ndim] == [rows, 3]
