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
        for optimizer in RowOptimizer(placed, TX), under_jit:
            squares = optimizer.opt_state[0].sum_of_squares[...]
            assert squares.addressable_shards[0].data.shape == (2, 2)


def test_bad_input_is_refused_at_once():
    with pytest.raises(ValueError, match="tx must keep row-wise state"):
        RowOptimizer(embed_of(jnp.ones((9, 2))), optax.adafactor(0.1))
    with pytest.raises(TypeError, match="embed must be an Embed module, got ndarray"):
        RowOptimizer(np.ones((9, 2)), TX)
