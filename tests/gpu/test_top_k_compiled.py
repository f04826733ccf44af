"""The top-k kernel as compiled for an H100."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.gpu import h100
from tests.support import tables
from tests.support.meshes import exchanged

# Type, shape and k. Each takes one launch, and a few long rows one more for their maxima.
LONG = [("float32", (64, 131072), 64)]
OTHERS = [
    ("bfloat16", (50_000, 50257), 256),
    ("float32", (4096, 20001), 1024),
    ("float16", (65536, 64), 8),
    ("float32", (1, 1), 1),
]


def every_kind_of_launch():
    jax.config.update("jax_enable_x64", True)
    problems = LONG + OTHERS

    def select(*xs):
        return [
            jaxops.top_k(x, k, largest=k != 256, implementation="pallas")
            for x, (_, _, k) in zip(xs, problems, strict=True)
        ]

    xs = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype, shape, _ in problems]
    return select, xs, [jax.P()] * len(xs)


def test_nothing_spills_and_nothing_is_copied():
    report = h100.compile_in_child(every_kind_of_launch)
    assert report.launches == len(report.kernels) == 2 * len(LONG) + len(OTHERS)
    assert [kernel.spill_bytes for kernel in report.kernels] == [0] * report.launches
    assert [report.count(name) for name in ("fusion", "copy", "sort")] == [0, 0, 0]
    assert report.temporaries < 64 * 131072 * 4 / 50


def step_on_a_tuned_card():
    problem = {"dtype": "float32", "rows": 96, "width": 1001, "k": 4}
    tables.write(h100.KIND, top_k=[tables.won(problem)])

    @jax.checkpoint
    def loss(x):
        return (jax.vmap(lambda x: jaxops.top_k(x, 4)[0])(x) ** 2).sum()

    def step(x):
        by_rows = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        smallest = jax.shard_map(lambda x: jaxops.top_k(x, 2, largest=False), **by_rows)
        plain = [jaxops.top_k(x, k, implementation="xla") for k in (0, 3)]
        return jax.vmap(jax.grad(loss), 1)(x), smallest(x), plain

    return step, [jax.ShapeDtypeStruct((64, 3, 1001), jnp.float32)], [jax.P("data")]


def test_a_table_picks_the_kernel_and_sharded_rows_are_not_gathered():
    report = h100.compile_in_child(step_on_a_tuned_card, gpus=2)
    assert report.count("all-gather") == 0
    # Both maps became rows. Mapped over as it stands, the kernel would misalign its loads.
    inputs = re.findall(r'"mosaic_gpu\w*", operand_layout_constraints=\{s32(\[.*?\])', report.text)
    assert inputs == ["[96,1001]"] * 2


def along_a_sharded_axis():
    def select(x):
        return jaxops.top_k(x, 5, implementation="pallas")

    return select, [jax.ShapeDtypeStruct((16, 8 * 1000), jnp.float32)], [jax.P(None, "data")]


@pytest.mark.oldest_jax
def test_eight_cards_exchange_only_their_candidates():
    report = h100.compile_in_child(along_a_sharded_axis, gpus=8)
    assert report.launches == 1
    ((collective, shapes),) = exchanged(report.text).items()
    assert (collective, max(map(math.prod, shapes))) == ("all-gather", 16 * 8 * 5)


def test_an_export_has_no_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tables.write(h100.KIND, top_k=[tables.won({"dtype": "float32", "rows": 3, "width": 7, "k": 2})])
    card = jax.sharding.AbstractDevice(h100.KIND, None, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("data",), abstract_device=card)
    select = jax.jit(lambda x: jaxops.top_k(x, 2))
    with jax.sharding.use_abstract_mesh(mesh):
        for shape, implementation in [("6, 7", "pallas"), ("2 * b, n + 2", "xla")]:
            x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
            assert jaxops.explain(select, x)[0].implementation == implementation
            assert "mosaic" not in jax.export.export(select, platforms=["cuda"])(x).mlir_module()
