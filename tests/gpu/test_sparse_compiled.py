"""The sparse kernels, compiled for an H100."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

import jaxops
from jaxops._dispatch import table
from tests.gpu import h100

ENTRIES, ROWS = 2**21, 2**14


def _every_kind_of_row():
    """Each structure and type, on the widths that take the most registers and slots."""
    jax.config.update("jax_enable_x64", True)

    def run(ids, offsets, values, narrow, odd, wide):
        matrix, pallas = (
            jaxops.CSR(values, ids, offsets, (ROWS, ROWS)),
            {"implementation": "pallas"},
        )
        return (
            jaxops.sparse_matmul(matrix, narrow, **pallas),
            jaxops.sparse_matmul(matrix.T, odd, **pallas),
            jaxops.sampled_matmul(wide, wide.T, matrix, **pallas).data,
            jaxops.embedding_scatter_add(wide, ids[:ROWS], wide, **pallas),
        )

    arguments = [
        ShapeDtypeStruct((ENTRIES,), jnp.int32),
        ShapeDtypeStruct((ROWS + 1,), jnp.int32),
        ShapeDtypeStruct((ENTRIES,), jnp.float32),
        ShapeDtypeStruct((ROWS,), jnp.float32),
        ShapeDtypeStruct((ROWS, 301), jnp.float16),
        ShapeDtypeStruct((ROWS, 1024), jnp.bfloat16),
    ]
    return run, arguments, [jax.P()] * len(arguments)


def test_nothing_spills_or_is_atomic_or_holds_entries_by_width():
    report = h100.compile_in_child(_every_kind_of_row)
    assert report.launches == len(report.kernels) == 7
    for kernel in report.kernels:
        assert kernel.spill_bytes == 0
        assert not [name for name in kernel.opcodes if name.startswith(("ATOM", "REDG"))]
    assert report.count("scatter") == report.count("while") == 0
    assert report.temporaries < ENTRIES * 64  # One row of the width 301 has 602 bytes.


def _training_step():
    """The kernels are chosen by a table. A look-up's gradient needs a `shard_map` to have them."""
    problem = {"dtype": "float32", "entries": 2048 * 20, "width": 64}
    ops = "embedding_bag", "embedding_scatter_add"
    wins = [table.Measurement({**problem, "op": op}, 1.0, 2.0) for op in ops]
    table.update(table.user_path(h100.KIND), h100.KIND, {"sparse": wins})

    def loss(rows, ids):
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
        looked_up = jax.shard_map(jaxops.embedding_lookup, **specs)(rows, ids)
        return (jaxops.embedding_bag(rows, ids) ** 2).sum() + (looked_up**2).sum()

    arguments = ShapeDtypeStruct((ROWS, 64), jnp.float32), ShapeDtypeStruct((4096, 20), jnp.int32)
    return jax.grad(jax.checkpoint(loss)), arguments, (jax.P(), jax.P("data"))


def test_a_sharded_batch_stays_split_and_short_bags_take_one_launch():
    report = h100.compile_in_child(_training_step, gpus=2)
    assert report.launches == 1 + 2 + 2
    assert report.count("all-gather") == report.count("scatter") == 0
