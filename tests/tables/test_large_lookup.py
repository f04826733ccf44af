"""A large look-up runs on the kernel of the row-sparse step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxops import embedding_lookup, explain
from tests.support.cases import assert_same
from tests.support.matrix_cases import normal
from tests.tables.cases import batch

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu", "simd")]


@pytest.fixture(scope="module")
def case():
    table = normal(2**16, 4, 16)
    return table, jnp.asarray(batch(table, (2, 2**13))[0])


def ours(table, ids):
    return embedding_lookup(table, ids, fill_value=7)


def plain(table, ids):
    rows = table.at[ids].get(mode="fill", fill_value=7, wrap_negative_indices=False)
    return jnp.where(ids[..., None, None] < 0, 0, rows)


def in_shard_map(lookup):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    mapped = jax.shard_map(lookup, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    return lambda table, ids: mapped(table, jax.device_put(ids, jax.NamedSharding(mesh, P("x"))))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: jax.grad(lambda table, ids: jnp.sum(f(table, ids) ** 2)),
        in_shard_map,
    ],
    ids=["jit", "vmap", "grad", "shard_map"],
)
def test_it_keeps_the_kernel(transform, case):
    compiled = jax.jit(transform(ours)).lower(*case).compile()
    assert "jaxops_rows" in compiled.as_text()
    assert_same(compiled(*case), jax.jit(transform(plain))(*case))


def test_a_caller_may_transpose_it(case):
    table, ids = case
    cotangent = normal(*ids.shape, *table.shape[1:])
    found = jax.linear_transpose(lambda table: ours(table, ids), table)(cotangent)
    assert_same(found, jax.vjp(lambda table: plain(table, ids), table)[1](cotangent))


def test_explain_and_export(case):
    table, ids = case
    assert explain(ours, table, ids)[0].implementation == "simd"
    for args in (table[:99], ids), (table, ids[:, :99]), (table.view(np.int32), ids):
        assert explain(ours, *args)[0].implementation == "xla"
    assert_same(jax.export.export(jax.jit(ours))(*case).call(*case), plain(jnp.array(table), ids))
