"""`top_k` along a sharded axis exchanges only each device's candidates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.support.meshes import MESH_TYPES, exchanged, make_mesh, run_sharded
from tests.support.ranking import assert_top_k, awkward_rows, ranking

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.optimize(False),
    pytest.mark.parametrize("kind", MESH_TYPES, ids=str),
]

WIDTH = 120


@pytest.mark.parametrize(
    ("dtype", "k", "largest", "axes"),
    [
        (jnp.float32, 5, True, ("a", "b")),
        (jnp.bfloat16, 5, False, ("b", "a")),
        (jnp.uint32, 47, True, ("a", "b")),  # More than one device holds.
    ],
)
def test_the_order_is_that_of_one_device(kind, dtype, k, largest, axes, implementation):
    def select(x):
        return jaxops.top_k(x, k, largest=largest, implementation=implementation)

    x = awkward_rows(WIDTH, dtype)
    found, text = run_sharded(select, make_mesh(kind, a=2, b=2), (x,), (P(None, axes),))
    assert_top_k(found, x, k, largest=largest)
    sent = exchanged(text)
    assert set(sent) == {"all-gather"}
    assert {np.prod(shape) for shape in sent["all-gather"]} == {len(x) * 4 * min(k, WIDTH // 4)}
    assert ("jaxops_top_k" in text) == (implementation == "simd")


def test_the_gradient_along_a_sharded_first_axis(kind):
    def step(x):
        return x - jax.grad(lambda x: jnp.sum(jaxops.top_k(x, 3, axis=0)[0] ** 2) / 2)(x)

    x = np.random.default_rng(0).normal(size=(WIDTH, 6)).astype(np.float32)
    found, text = run_sharded(step, make_mesh(kind, a=2, b=2), (x,), (P("a", "b"),))
    np.testing.assert_array_equal(found, np.where(x < np.sort(x, 0)[-3], x, 0))
    assert max(np.prod(shape) for shapes in exchanged(text).values() for shape in shapes) == 3 * 6


@pytest.mark.parametrize("mapped", [False, True])
def test_sharded_rows_exchange_nothing(kind, mapped, implementation):
    def step(x):
        def total(x):
            values, indices = jaxops.top_k(x, 3, implementation=implementation)
            return values.sum(), indices

        return jax.grad(total, has_aux=True)(x)

    x = np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)
    function = jax.vmap(step) if mapped else step
    (grad, indices), text = run_sharded(function, make_mesh(kind, a=4), (x,), (P("a"),))
    np.testing.assert_array_equal(indices, ranking(x)[:, :3])
    np.testing.assert_array_equal(grad, np.sort(x)[:, -3:-2] <= x)
    assert exchanged(text) == {}


def test_a_vmap_of_fewer_examples_than_devices_keeps_the_kernel(kind, simd):
    sharding = jax.NamedSharding(make_mesh(kind, data=4), P(None, "data"))
    x = jax.device_put(jnp.ones((3, 4, 8)), sharding)
    (choice,) = jaxops.explain(jax.vmap(lambda x: jaxops.top_k(x, 2)), x)
    assert choice.implementation == "simd"
