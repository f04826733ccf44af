"""The `batch_fc` kernels as compiled for an H100: launches, temporaries, registers and meshes."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._tuning.kernels.batch_fc import step
from pallas_kernels.batch_fc import matmul, tiles
from tests.gpu import h100
from tests.support import tables
from tests.support.meshes import exchanged

SHARED = jax.P()


def shapes(dtype, s, n, i, o, slot_axis=0):
    rows = (n, s) if slot_axis else (s, n)
    return [jax.ShapeDtypeStruct(z, dtype) for z in [(*rows, i), (s, i, o), (s, o), (*rows, o)]]


def steps(problems):
    """One program that trains a layer of each `(dtype, sizes, activation, slot_axis)`."""

    def function(layers):
        return [
            step("pallas", *args, activation=activation, slot_axis=slot_axis)
            for args, (_, _, activation, slot_axis) in zip(layers, problems, strict=True)
        ]

    return function, ([shapes(t, *sizes, axis) for t, sizes, _, axis in problems],), (SHARED,)


def test_training_is_two_launches_with_no_temporaries():
    sizes = 128, 2048, 64, 64
    problems = [("bfloat16", sizes, "relu", 0), ("float32", sizes, "sigmoid", 1)]
    report = h100.compile_in_child(steps, problems)
    assert report.launches == 2 * len(problems)
    assert [report.count(name) for name in ("fusion", "copy", "transpose")] == [0, 0, 0]
    assert report.temporaries < 1024
    assert {kernel.spill_bytes for kernel in report.kernels} == {0}


def test_the_extremes_use_tensor_cores_and_do_not_spill():
    problems = [
        ("bfloat16", (2, 9999, 256, 256), "tanh", 0),
        ("float16", (200, 999, 128, 128), "sigmoid", 1),
        ("float16", (2, 9999, 1, 1), "linear", 0),
        ("float32", (2, 9999, 256, 256), "sigmoid", 0),
    ]
    report = h100.compile_in_child(steps, problems)
    assert len(report.kernels) == 2 * len(problems)
    for kernel in report.kernels:
        assert kernel.spill_bytes == 0
        assert kernel.uses("wgmma")


def test_an_ensemble_that_fills_the_card_needs_no_partial_sums():
    train = jax.vmap(functools.partial(step, "interpret", activation="relu"), (None, 0, None, None))
    x, w, b, dy = shapes("bfloat16", 1, 2048, 64, 64)
    for members, partial_sums in (2, True), (132, False), (0, False):
        traced = jax.jit(train).trace(x, w.update(shape=(members, *w.shape)), b, dy)
        assert bool(re.search(rf"f32\[{members},\d+,1,64,64\]", str(traced.jaxpr))) == partial_sums


def bytes_read(low, high, rows, itemsize, transposed):
    """Where one instruction finds each element, before the swizzle: PTX's canonical layouts."""
    start, leading, stride = (16 * (field & 0x3FFF) for field in (low, low >> 16, high))
    swizzle = {1: 128, 2: 64}[high >> 30]
    row, k = np.indices((rows, 32 // itemsize))
    if not transposed:
        return start + row // 8 * stride + row % 8 * swizzle + k * itemsize
    panel, within = divmod(row * itemsize, swizzle)
    return start + panel * leading + within + k // 8 * stride + k % 8 * swizzle


@pytest.mark.parametrize(
    ("dtype", "transposes"),
    [
        ("bfloat16", (False, False)),
        ("bfloat16", (False, True)),
        ("float16", (True, True)),
        ("float32", (False, False)),
    ],
)
def test_the_descriptors_address_the_operands(dtype, transposes):
    """The interpreter never sees the assembly."""
    itemsize = jnp.dtype(dtype).itemsize

    def operand(rows, depth, transposed):
        shape = tiles.allocate(*((depth, rows) if transposed else (rows, depth)), dtype=dtype).shape
        offsets = np.hstack(itemsize * np.arange(np.prod(shape)).reshape(shape))
        tile = jax.ShapeDtypeStruct(shape, dtype)
        return matmul.Operand(tile, transposed), offsets.T if transposed else offsets

    for m, n, depth in itertools.product((64, 128), (32, 64, 192), (64 // itemsize, 64, 256)):
        (left, a), (right, b) = map(operand, (m, n), (depth, depth), transposes)
        code = matmul._assembly((m, n), left, right)
        for name, offsets, rows, transposed in zip("ab", (a, b), (64, n), transposes, strict=True):
            fields = re.findall(rf"(\d+); mov.b64 {name}, {{low, (\d+)}}", code)
            read = [bytes_read(*map(int, pair), rows, itemsize, transposed) for pair in fields]
            steps = np.hsplit(offsets, depth * itemsize // 32)
            np.testing.assert_array_equal(np.vstack(read), np.vstack(steps))


def tune_the_card(slots, batch):
    problem = {"slots": slots, "batch": batch, "in_features": 32, "out_features": 16}
    tables.write(
        h100.KIND, batch_fc=[tables.won({"dtype": "bfloat16", **problem, "aligned": True})]
    )


def sharded_steps():
    tune_the_card(6, 64)

    def function(x, w, b, dy, x1, dy1):
        def layer(x, w):
            return jaxops.batch_fc(x, w, b, activation="tanh", slot_axis=1)

        specs = {"in_specs": (jax.P("data"), SHARED), "out_specs": jax.P("data")}
        y, pullback = jax.vjp(jax.shard_map(jax.checkpoint(layer), **specs), x1, w)
        return step(None, x, w, b, dy), y, pullback(dy1)

    args = *shapes("bfloat16", 6, 512, 32, 16), *shapes("bfloat16", 6, 512, 32, 16, 1)[::3]
    rows = jax.P(None, "data")
    return function, args, (rows, SHARED, SHARED, rows, jax.P("data"), jax.P("data"))


@pytest.mark.oldest_jax
def test_a_table_picks_the_kernel_and_a_sharded_batch_is_not_gathered():
    report = h100.compile_in_child(sharded_steps, gpus=8)
    assert report.launches == 2 + 3  # The checkpoint runs the forward kernel again.
    assert set(exchanged(report.text)) == {"all-reduce"}


@pytest.fixture
def tuned_card(monkeypatch, tmp_path):
    """A mesh of two such cards. Nothing can run on it, but it can be traced and exported for."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tune_the_card(6, 64)
    device = jax.sharding.AbstractDevice(h100.KIND, None, "cuda")
    explicit = (jax.sharding.AxisType.Explicit,)
    return jax.sharding.AbstractMesh((2,), ("data",), explicit, abstract_device=device)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "y_spec", "implementation"),
    [
        (jax.P(None, "data"), SHARED, jax.P(None, "data", None), "pallas"),
        (jax.P("data"), jax.P("data"), jax.P("data", None, None), "pallas"),
        (SHARED, jax.P(None, None, "data"), jax.P(None, None, "data"), "xla"),
    ],
)
def test_an_explicit_sharding_is_kept_and_exports(
    tuned_card, x_spec, w_spec, y_spec, implementation
):
    def placed(shape, spec):
        return shape.update(sharding=jax.sharding.NamedSharding(tuned_card, spec))

    x, w = map(placed, shapes(jnp.bfloat16, 6, 64, 32, 16), (x_spec, w_spec))
    layer = jax.jit(functools.partial(jaxops.batch_fc, activation="relu"))
    with jax.sharding.use_abstract_mesh(tuned_card):
        assert jaxops.explain(layer, x, w)[0].implementation == implementation
        assert layer.eval_shape(x, w).sharding.spec == y_spec
        exported = jax.export.export(layer, platforms=["cuda"])(x, w)
    assert "mosaic" not in exported.mlir_module()
