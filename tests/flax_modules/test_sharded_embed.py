"""`Embed` on a table that is sharded by rows."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P

import jaxops
from tests.support.meshes import MESH_TYPES, make_mesh, run_sharded
from tests.tables.test_sharded import ROWS, WIDTH, assert_table_is_not_replicated, example

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_the_modules_keep_their_table_sharded(kind):
    def losses(table, ids):
        def through_nnx(table):
            embed = jaxops.nnx.Embed(ROWS, WIDTH, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
            return embed(ids).sum() + embed.bag(ids).sum()

        def through_linen(table):
            embed = jaxops.linen.Embed(ROWS, WIDTH).bind({"params": {"embedding": table}})
            return embed(ids).sum() + embed.bag(ids).sum()

        return jax.grad(through_nnx)(table), jax.grad(through_linen)(table)

    table, ids, _ = example(3)
    with jax.set_mesh(mesh := make_mesh(kind, a=4)):
        found, text = run_sharded(losses, mesh, (table, ids), (P("a"), P(None, "a")))
    counts = np.bincount(ids[ids >= 0], minlength=ROWS)
    np.testing.assert_array_equal(found, [2 * np.outer(counts, np.ones(WIDTH))] * 2)
    assert_table_is_not_replicated(text)
