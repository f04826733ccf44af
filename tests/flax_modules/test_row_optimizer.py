"""The NNX wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

from jaxops.nnx import Embed, RowOptimizer
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

TX, IDS = optax.adagrad(0.1), np.int32([[3, 7, -1], [7, 7, 0]])


def embed_of(table, **options):
    return Embed(*table.shape, embedding_init=lambda *_: table, rngs=nnx.Rngs(0), **options)


def loss(rows):
    return jnp.sum(jnp.sin(rows))


def test_it_equals_flaxs_optimizer_and_updates_in_place():
    @nnx.jit(donate_argnums=(0, 1))
    def sparse_step(embed, optimizer):
        optimizer.update(embed, IDS, jax.grad(loss)(embed(IDS)))

    @nnx.jit
    def dense_step(embed, optimizer):
        optimizer.update(embed, nnx.grad(lambda embed: loss(embed(IDS)))(embed))

    sparse, dense = (embed_of(jnp.array(normal(50, 4))) for _ in range(2))
    ours, flax = (
        (sparse, RowOptimizer(sparse, TX)),
        (dense, nnx.Optimizer(dense, TX, wrt=nnx.Param)),
    )

    def addresses():
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(ours) if x.ndim]

    before = addresses()
    for _ in range(3):
        sparse_step(*ours)
        dense_step(*flax)
    assert addresses() == before
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(flax))


def test_it_resumes_from_numpy_arrays():
    embed = embed_of(jnp.ones((9, 2)))
    both = embed, (optimizer := RowOptimizer(embed, optax.sgd(0.5)))
    nnx.update(both, jax.device_get(nnx.state(both)))
    optimizer.update(embed, [1], np.ones((1, 2)))
    assert embed.embedding[:3, 0].tolist() == [1, 0.5, 1]
    assert (optimizer.step[...], optimizer.step.dtype) == (1, np.uint32)


def test_a_16_bit_table_gets_float32_state_and_hyperparameters():
    """In bfloat16, Adam's decay of 0.999 is 1, and its step NaN."""
    embed = embed_of(jnp.ones((9, 2), jnp.bfloat16))
    optimizer = RowOptimizer(embed, optax.inject_hyperparams(optax.adam)(0.1))
    optimizer.opt_state.hyperparams["learning_rate"][...] = jnp.float32(0.5)
    optimizer.update(embed, [1], np.full((1, 2), 1e-4))
    assert embed.embedding.dtype == jnp.bfloat16
    assert embed.embedding[:3, 0].tolist() == [1, 0.5, 1]
    assert {x.dtype.name for x in jax.tree.leaves(optimizer) if x.ndim} == {"float32"}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_sharded_as_the_table_is(axis_type):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))):
        placed = embed_of(jax.device_put(normal(8, 2), P("x")))
        annotated = embed_of(normal(8, 2), embedding_metadata={"out_sharding": ("x", None)})
        under_jit = nnx.jit(lambda embed: RowOptimizer(embed, TX))(annotated)
        (by_row,) = jax.tree.leaves(RowOptimizer(placed, adagrad_by_row()).opt_state)
        assert by_row.addressable_shards[0].data.shape == (2,)
        for optimizer in RowOptimizer(placed, TX), under_jit:
            squares = optimizer.opt_state[0].sum_of_squares[...]
            assert squares.addressable_shards[0].data.shape == (2, 2)


def adagrad_by_row():
    """Its state has one number for each row."""

    def update(grads, squares, _):
        squares += jnp.mean(grads**2, axis=1)
        return -0.1 * grads / jnp.sqrt(squares)[:, None], squares

    return optax.GradientTransformation(lambda table: jnp.ones(table.shape[0]), update)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("tx", "key"),
    [
        (TX, "optimizer_sharding"),
        (adagrad_by_row(), "optimizer_sharding"),
        (adagrad_by_row(), "out_sharding"),
    ],
)
def test_the_state_is_sharded_as_the_metadata_says_and_stays_so(axis_type, tx, key):
    def step(embed, optimizer):
        optimizer.update(embed, IDS, normal(*IDS.shape, 2))

    def rows_on_a_device(*modules):
        return [len(x.addressable_shards[0].data) for x in jax.tree.leaves(modules) if x.ndim]

    plain = embed_of(jnp.array(normal(8, 2)))
    step(plain, RowOptimizer(plain, tx))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))):
        embed = embed_of(jnp.array(normal(8, 2)), embedding_metadata={key: ("x", None)})
        expected, optimizer = [2 if key == "out_sharding" else 8, 2], RowOptimizer(embed, tx)
        assert rows_on_a_device(embed, optimizer) == expected
        nnx.jit(step)(embed, optimizer)
        assert rows_on_a_device(embed, optimizer) == expected
    assert_same(embed.embedding[...], plain.embedding[...])


def test_a_state_that_starts_as_the_table_does_not_share_its_memory():
    embed = embed_of(jnp.ones((9, 2)))
    both = embed, RowOptimizer(embed, optax.contrib.cocob())
    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(both)]
    assert len(set(addresses)) == len(addresses)


def test_a_stored_16_bit_state_is_refused_until_it_is_widened():
    embed = embed_of(jnp.ones((9, 2), jnp.bfloat16))
    optimizer = RowOptimizer(embed, TX)
    nnx.update(optimizer.opt_state, optax.tree.cast(nnx.state(optimizer.opt_state), "bfloat16"))
    with pytest.raises(ValueError, match="RowOptimizer's opt_state, with") as error:
        optimizer.update(embed, [1], np.ones((1, 2)))
    cure = str(error.value).partition("opt_state, with ")[2]
    optimizer.opt_state = eval(cure, {"jax": jax, "state": optimizer.opt_state})
    optimizer.update(embed, [1], np.full((1, 2), 16.0))
    assert optimizer.opt_state[0].sum_of_squares[1, 0] == pytest.approx(256.1, abs=1e-3)


def test_it_refuses_what_update_rows_refuses():
    embed = embed_of(jnp.ones((9, 2)))
    with pytest.raises(ValueError, match="must not learn from a total over the table"):
        RowOptimizer(embed, optax.contrib.dog()).update(embed, [1], np.ones((1, 2)))


def test_bad_input_is_refused_at_once():
    with pytest.raises(ValueError, match="tx must keep row-wise state"):
        RowOptimizer(embed_of(jnp.ones((9, 2))), optax.adafactor(0.1))
    with pytest.raises(TypeError, match="embed must be an Embed module, got ndarray"):
        RowOptimizer(np.ones((9, 2)), TX)
