"""The sparse kernels, compiled for several H100s."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct

import jaxops
from tests.gpu import h100
from tests.support import tables
from tests.support.meshes import exchanged, shapes_in

ENTRIES, ROWS = 2**21, 2**14


def _every_kind_of_row(ids, offsets, values, narrow, wide):
    """With the loss, each structure and type, on widths that take the most registers and slots."""
    matrix = jaxops.CSR(values, ids, offsets, (ROWS, ROWS))
    return (
        jaxops.sparse_matmul(matrix, narrow, implementation="pallas"),
        jaxops.sampled_matmul(wide, wide.T, matrix, implementation="pallas").data,
        jaxops.embedding_scatter_add(wide, ids[:ROWS], wide, implementation="pallas"),
    )


@jax.checkpoint
def _loss(rows, bags):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    looked_up = jax.shard_map(jaxops.embedding_lookup, **specs)(rows, bags[:, 0])
    return (jaxops.embedding_bag(rows, bags) * looked_up).sum()


def _program():
    """The loss leaves the choice to a table, in which the kernels win."""
    jax.config.update("jax_enable_x64", True)
    problem = {"dtype": "float16", "entries": ROWS, "width": 301}
    ops = "embedding_bag", "embedding_scatter_add"
    tables.write(h100.KIND, sparse=[tables.won({**problem, "op": op}) for op in ops])

    def run(ids, offsets, values, narrow, odd, wide, bags):
        products = _every_kind_of_row(ids, offsets, values, narrow, wide)
        return products, jax.grad(_loss)(odd, bags)

    arguments = [
        ShapeDtypeStruct((ENTRIES,), jnp.int32),
        ShapeDtypeStruct((ROWS + 1,), jnp.int32),
        ShapeDtypeStruct((ENTRIES,), jnp.float32),
        ShapeDtypeStruct((ROWS,), jnp.float32),
        ShapeDtypeStruct((ROWS, 301), jnp.float16),
        ShapeDtypeStruct((ROWS, 1024), jnp.bfloat16),
        ShapeDtypeStruct((2 * ROWS, ENTRIES // ROWS), jnp.int32),
    ]
    return run, arguments, [jax.P()] * 6 + [jax.P("data")]


@pytest.fixture(scope="module")
def report():
    return h100.compile_in_child(_program, gpus=2)


def test_nothing_spills_or_is_atomic(report):
    assert len(report.kernels) == report.launches
    for kernel in report.kernels:
        assert kernel.spill_bytes == 0
        assert list(filter(kernel.uses, ("ld", "atom", "red"))) == ["ld"]
    assert report.count("scatter") == report.count("while") == 0


def test_a_sum_takes_two_launches_and_short_bags_and_a_sample_one(report):
    assert report.launches == 4 * 2 + 1 + 1


def test_nothing_holds_entries_by_width_or_gathers_the_batch(report):
    assert report.temporaries < ENTRIES * 64  # One row of the width 301 has 602 bytes.
    assert report.count("all-gather") == 0


def _step_on_a_sharded_table():
    def step(rows, bags):
        def loss(rows):
            return (jaxops.embedding_bag(rows, bags, implementation="pallas") ** 2).sum()

        return jax.grad(loss)(rows), jaxops.embedding_lookup(rows, bags)

    arguments = ShapeDtypeStruct((2**20, 64), jnp.float32), ShapeDtypeStruct((256, 4), jnp.int32)
    return step, arguments, [jax.P("data")] * 2


@pytest.mark.oldest_jax
def test_none_of_eight_cards_holds_a_table_that_is_sharded_by_rows():
    report = h100.compile_in_child(_step_on_a_sharded_table, gpus=8)
    assert report.launches == 1 + 2
    assert max(map(math.prod, shapes_in(report.text))) == 2**20 * 64 // 8
    sent = set().union(*exchanged(report.text).values())
    assert max(map(math.prod, sent)) == 256 * 4 * 64
