"""The row and column kernels as compiled for an H100."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._dispatch.table import Entry
from tests.gpu import h100
from tests.support import tables

# The type, the shape, the axis and the launches.
EXTREMES = [
    ("float32", (8192, 8192), 1, 1),
    ("bfloat16", (65_537, 65_537), 1, 1),
    ("float16", (2**24, 3), 1, 1),
    ("float32", (3, 2**24 + 1), 1, 2),
    ("bfloat16", (16, 2**22), 0, 1),
    ("float16", (2**24, 3), 0, 2),
    ("bfloat16", (8191, 8191), 0, 2),
]


def extremes():
    ops = jaxops.reduce_sum, jaxops.reduce_max, jaxops.reduce_min

    def run(xs):
        axes = [axis for _, _, axis, _ in EXTREMES]
        return [ops[n % 3](x, axes[n], implementation="pallas") for n, x in enumerate(xs)]

    xs = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype, shape, *_ in EXTREMES]
    return run, [xs], [jax.P()]


def test_one_read_with_no_spills_atomics_or_padded_copies():
    report = h100.compile_in_child(extremes)
    assert report.launches == len(report.kernels) == sum(launches for *_, launches in EXTREMES)
    assert report.count("fusion") == report.count("copy") == 0
    assert report.temporaries < 2**21
    for kernel in report.kernels:
        assert kernel.spill_bytes == 0
        assert list(filter(kernel.uses, ("ld", "atom", "red"))) == ["ld"]


def sharded():
    def loss(x):
        rows = jax.checkpoint(lambda x: jaxops.reduce_max(x, 1, implementation="pallas"))(x)
        return rows.sum() + (jaxops.reduce_sum(x, 0, implementation="pallas") ** 2).sum()

    def step(x):
        own = jax.shard_map(
            lambda x: jaxops.reduce_min(x, 1, implementation="pallas"),
            in_specs=jax.P("data"),
            out_specs=jax.P("data"),
        )
        return jax.value_and_grad(loss)(x), own(x)

    return step, [jax.ShapeDtypeStruct((64, 512), jnp.bfloat16)], [jax.P("data")]


@pytest.mark.oldest_jax
def test_a_sharded_batch_is_not_gathered():
    report = h100.compile_in_child(sharded, gpus=2)
    assert report.launches >= 3
    assert report.count("all-gather") == report.count("all-to-all") == 0


@pytest.fixture
def tuned_card(monkeypatch, tmp_path):
    """Trace for cards on which the kernel was `speedup` times as fast as XLA at every size."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = {"dtype": "float32", "outer": 1, "length": 1, "inner": 1}

    def use(devices, axis_type=jax.sharding.AxisType.Auto, speedup=2.0):
        kind = f"{h100.KIND} {speedup}"  # A choice is kept with its trace.
        tables.write(kind, reduce=[Entry(problem, "passed", 1.0, speedup)])
        card = jax.sharding.AbstractDevice(kind, None, "gpu")
        mesh = jax.sharding.AbstractMesh((devices,), ("data",), (axis_type,), abstract_device=card)
        return jax.sharding.use_abstract_mesh(mesh)

    return use


def test_xla_keeps_what_it_can_fuse_or_alone_can_partition(tuned_card):
    def calls(x):
        small, fused = jaxops.reduce_sum(x[:8]), jaxops.aggregate(jnp.square, x, axis=1)
        return jaxops.reduce_sum(x, 1), jaxops.reduce_max(x, 0), small, fused

    def chosen(*mesh):
        with tuned_card(*mesh):
            choices = jaxops.explain(calls, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))
        return [choice.implementation for choice in choices]

    assert chosen(2, jax.sharding.AxisType.Explicit) == ["xla", "xla", "pallas", "pallas"]
    assert chosen(2, jax.sharding.AxisType.Auto) == ["xla"] * 4


@pytest.mark.parametrize(("speedup", "implementation"), [(1.45, "xla"), (1.55, "pallas")])
def test_the_kernel_needs_a_clear_win(tuned_card, speedup, implementation):
    with tuned_card(1, speedup=speedup):
        [choice] = jaxops.explain(jaxops.reduce_min, jax.ShapeDtypeStruct((2**21,), jnp.float32))
    assert choice.implementation == implementation


def test_an_export_has_no_kernel(tuned_card):
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    with tuned_card(1):
        assert jaxops.explain(jaxops.reduce_sum, x)[0].implementation == "pallas"
        exported = jax.export.export(jax.jit(jaxops.reduce_sum), platforms=["cuda"])(x)
    assert "mosaic" not in exported.mlir_module()
