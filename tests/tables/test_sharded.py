"""A sharded table stays sharded, in every operation and in their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.meshes import MESH_TYPES, exchanged, make_mesh, run_sharded, shapes_in
from tests.support.programs import quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

ROWS, WIDTH = 52, 6  # No other axis here has 52 entries.
AUTO, EXPLICIT = MESH_TYPES


def example(length, dtype=np.float32):
    """Small integers, whose sums are exact in any order. The ids are [2, batch, length]."""
    random = np.random.default_rng(length)
    table = random.integers(-2, 3, (ROWS, WIDTH)).astype(dtype)
    ids = random.integers(-8, ROWS, (2, 4, length), np.int32)
    ids[:, :, 0] = [[0, 12, 13, 25], [26, 38, 39, 51]]  # Each device's first and last row.
    return table, ids, random.integers(-1, 2, ids.shape).astype(dtype)


def step(table, ids, weights):
    def read(table, weights):
        rows = jaxops.embedding_lookup(table, ids)
        return rows, jaxops.embedding_bag(table, ids, weights=weights)

    (rows, bags), pullback = jax.vjp(read, table, weights)
    return rows, bags, *pullback((rows, bags)), jaxops.embedding_scatter_add(table, ids, rows)


def step_in_numpy(table, ids, weights):
    dtype, table, weights = table.dtype, np.float64(table), np.float64(weights)
    picks = ids[..., None] == np.arange(ROWS)
    rows = picks @ table
    bags = np.einsum("abl,ablw->abw", weights, rows)
    added = np.einsum("ablv,ablw->vw", picks, rows)
    d_bags = np.einsum("ablv,abl,abw->vw", picks, weights, bags)
    d_table = added.astype(dtype) + d_bags.astype(dtype)
    results = rows, bags, d_table, np.einsum("abw,ablw->abl", bags, rows), table + added
    return tuple(x.astype(dtype) for x in results)


def assert_table_is_not_replicated(text):
    assert not [shape for shape in shapes_in(text) if ROWS in shape and WIDTH in shape]


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "batch", "length", "dtype"),
    [
        (("b", "a"), None, 3, jnp.float32),
        (("a", "b"), ("a", "b"), 9, jnp.float32),  # More ids than rows.
        ("b", "a", 9, jnp.bfloat16),
        ("b", ("a", "b"), 3, jnp.bfloat16),
    ],
    ids=["a replicated batch", "the same axes", "another axis", "both"],
)
@pytest.mark.version_independent(except_for="both|replicated")
def test_rows_stay_on_their_devices(kind, rows, batch, length, dtype, simd):
    mesh, args = make_mesh(kind, a=2, b=2), example(length, dtype)
    results, text = run_sharded(step, mesh, args, (P(rows), P(None, batch), P(None, batch)))
    jax.tree.map(np.testing.assert_array_equal, results, step_in_numpy(*args))
    assert_table_is_not_replicated(text)
    assert "jaxops_sparse_" in text
    looked_up, bags, d_table, _, updated = (x.sharding for x in results)
    for found in looked_up, bags:
        assert found.is_equivalent_to(NamedSharding(mesh, P(None, batch)), 4)
    for found in d_table, updated:
        assert found.is_equivalent_to(NamedSharding(mesh, P(rows)), 2)


def test_rows_and_columns_sharded_over_two_kinds_of_axis():
    mesh, args = make_mesh((AUTO, EXPLICIT), a=2, b=2), example(3)
    results, text = run_sharded(step, mesh, args, (P("a", "b"), P(), P()))
    jax.tree.map(np.testing.assert_array_equal, results, step_in_numpy(*args))
    assert not [shape for shape in shapes_in(text) if ROWS in shape or WIDTH in shape]


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_a_replicated_table_and_a_sharded_batch_exchange_only_its_gradient(kind):
    args, batch = example(9), P(None, "a")
    results, text = run_sharded(step, make_mesh(kind, a=4), args, (P(), batch, batch))
    jax.tree.map(np.testing.assert_array_equal, results, step_in_numpy(*args))
    assert exchanged(text) == {"all-reduce": {(ROWS, WIDTH)}}


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.version_independent(except_for="Explicit")
def test_ids_past_the_end_and_other_types(kind):
    def read(table, ids):
        return (
            jaxops.embedding_bag(table, ids, combiner="mean"),
            jaxops.embedding_lookup(table, ids, fill_value=7),
            jaxops.embedding_lookup(table[:, 0] > 0, ids[1, 1]),
            jaxops.embedding_lookup(table.astype(jnp.int8).reshape(ROWS, 2, 3), ids),
            jaxops.embedding_scatter_add(table, ids, jnp.ones((*ids.shape, WIDTH))),
        )

    with jax.enable_x64():
        args = example(3, np.float64)[0] / 3, np.int32([[ROWS, 1], [-1, 40], [2**31 - 1, -1]])
        results, _ = run_sharded(read, make_mesh(kind, a=4), args, (P("a"), P()))
        jax.tree.map(np.testing.assert_array_equal, results, quick_jit(read)(*args))
    assert np.isnan(results[0]).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_vmap_scan_and_second_derivatives(kind):
    def loss(table, ids):
        def of_one_step(ids):
            rows = jax.vmap(jaxops.embedding_lookup, (None, 0))(table, ids[:, 0])
            return jnp.sum(rows * jax.vmap(jaxops.embedding_bag, (None, 0))(table, ids))

        return jax.lax.map(jax.checkpoint(of_one_step), ids).sum()

    def curvature(table, ids):
        return jax.jvp(lambda table: jax.grad(loss)(table, ids), (table,), (table,))

    table, ids, _ = example(3)
    with jax.set_mesh(mesh := make_mesh(kind, a=2, b=2)):
        found, text = run_sharded(curvature, mesh, (table, ids), (P("b"), P(None, "a")))
    picks = (ids[..., None] == np.arange(ROWS)).astype(np.float32)
    pairs = np.einsum("abu,ablv->uv", picks[:, :, 0], picks)
    np.testing.assert_array_equal(found, [(pairs + pairs.T) @ table] * 2)  # The loss is quadratic.
    assert_table_is_not_replicated(text)


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_the_sparse_products_read_a_sharded_table(kind):
    table, ids, weights = example(3)
    dense = np.einsum("bl,blv->bv", weights[0], ids[0, ..., None] == np.arange(ROWS))
    s = jaxops.CSR.fromdense(dense)

    def products(table):
        pooled, pullback = jax.vjp(lambda table: s @ table, table)
        return pooled, *pullback(pooled), jaxops.sampled_matmul(pooled, table.T, s).data

    found, text = run_sharded(products, make_mesh(kind, a=4), (table,), (P("a"),))
    pooled = dense @ table
    expected = pooled, dense.T @ pooled, (pooled @ table.T)[dense != 0]
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert_table_is_not_replicated(text)


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_a_few_rows_are_updated_in_place(kind):
    mesh = make_mesh(kind, a=2, b=2)

    def typed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    args = typed((10**6, 8), "f4", P("b")), typed((4,), "i4", P("a")), typed((4, 8), "f4", P("a"))
    compiled = jax.jit(jaxops.embedding_scatter_add, donate_argnums=0).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**4


def test_a_batch_sharded_over_part_of_a_mesh_axis():
    def pool(table, ids):
        return jaxops.embedding_bag(table, ids.reshape(2, 4, 3))

    table, ids, _ = example(3)
    found, _ = run_sharded(
        pool, make_mesh(AxisType.Auto, a=4), (table, ids.ravel()), (P("a"), P("a"))
    )
    np.testing.assert_array_equal(found, (ids[..., None] == np.arange(ROWS)).sum(2) @ table)


def test_the_devices_of_a_mesh_may_be_any_in_any_order():
    devices, args = jax.devices("cpu"), example(3)
    mesh = jax.sharding.Mesh([devices[3], devices[1]], "a")
    results, text = run_sharded(step, mesh, args, (P("a"), P(None, "a"), P(None, "a")))
    jax.tree.map(np.testing.assert_array_equal, results, step_in_numpy(*args))
    assert_table_is_not_replicated(text)


def test_with_the_older_partitioner(request):
    flag, args = "jax_use_shardy_partitioner", example(3)
    if flag in jax.config.values:
        jax.config.update(flag, False)
        request.addfinalizer(lambda: jax.config.update(flag, True))
    results, _ = run_sharded(
        lambda *args: step(*args), make_mesh(AUTO, a=4), args, (P("a"), P(), P())
    )
    jax.tree.map(np.testing.assert_array_equal, results, step_in_numpy(*args))
