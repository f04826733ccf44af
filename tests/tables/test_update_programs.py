"""The compiled step holds no second table, on one device or on four."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.support.meshes import exchanged
from tests.tables.cases import batch, training_step

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
STEP = jax.jit(functools.partial(training_step, TX), donate_argnums=(0, 1))
TABLE = normal(40_000, 6)
IDS = np.where(np.arange(24).reshape(8, 3) == 1, 7, batch(TABLE, (8, 3))[0])  # None past the end.


@functools.cache
def unsharded():
    return jax.device_get(STEP(TABLE, TX.init(TABLE), IDS))


def assert_in_place(compiled, bytes_on_a_device):
    memory = compiled.memory_analysis()
    assert 3 * bytes_on_a_device <= memory.alias_size_in_bytes  # The table and two moments.
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 3.2 * bytes_on_a_device


@pytest.mark.parametrize(
    "table",
    [TABLE, TABLE.astype(jnp.bfloat16), TABLE.ravel(), TABLE.reshape(-1, 2, 3)],
    ids=["float32", "bfloat16", "one axis", "three axes"],
)
def test_the_kernel_updates_in_place(table, simd):
    args = table, jax.eval_shape(TX.init, table.astype("f")), IDS
    assert jaxops.explain(STEP, *args)[-1][:2] == ("update_rows", "simd")
    compiled = STEP.lower(*args).compile()
    assert "jaxops_rows" in compiled.as_text()
    assert_in_place(compiled, (table.nbytes + 2 * TABLE.nbytes) / 3)  # The moments are float32.


def test_stacked_tables_are_updated_in_place_under_vmap(simd):
    tables, ids = TABLE.reshape(2, -1, 6), IDS.reshape(2, -1)
    args = tables, jax.eval_shape(jax.vmap(TX.init), tables), ids
    compiled = jax.jit(jax.vmap(STEP), donate_argnums=(0, 1)).lower(*args).compile()
    assert "jaxops_rows" in compiled.as_text()
    assert_in_place(compiled, tables.nbytes)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("shape", "table_axis"), [((4, 1), "data"), ((2, 2), "model")])
def test_a_table_sharded_by_rows_stays_sharded(axis_type, shape, table_axis):
    mesh = jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        table, ids = jax.device_put((TABLE, IDS), (P(table_axis), P("data")))
        state, sharding = TX.init(table), table.sharding
        compiled = STEP.lower(table, state, ids).compile()
        actual = compiled(table, state, ids)
    assert_same(actual, unsharded())
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in jax.tree.leaves(actual) if x.ndim)
    assert_in_place(compiled, TABLE.nbytes // mesh.shape[table_axis])

    text = compiled.as_text()
    assert f"[{len(TABLE)}," not in text
    sizes = [math.prod(shape) for shapes in exchanged(text).values() for shape in shapes]
    assert max(sizes) <= IDS.size * TABLE.shape[1]


def test_inside_shard_map_each_device_updates_its_own_rows():
    tx, mesh = optax.adagrad(0.1), jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    row_grads = normal(*IDS.shape, 6)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def step(table):
        ids = IDS - jax.lax.axis_index("x") * len(table)
        return jaxops.update_rows(tx, table, tx.init(table), ids, row_grads)

    actual = jax.jit(step)(jax.device_put(TABLE, jax.NamedSharding(mesh, P("x"))))
    assert_same(actual, jaxops.update_rows(tx, TABLE, tx.init(TABLE), IDS, row_grads))


def test_a_gradient_inside_shard_map_where_only_the_row_gradients_vary(implementation):
    tx, table, ids = optax.sgd(0.5), np.ones((3, 2), "f"), np.int32([2, 0])

    def total(grads):
        step = functools.partial(jaxops.update_rows, implementation=implementation)
        return step(tx, table, tx.init(table), ids, grads)[0].sum()

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    mapped = jax.shard_map(jax.grad(total), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    np.testing.assert_array_equal(jax.jit(mapped)(np.ones((4, 2), "f")), np.full((4, 2), -0.5))
