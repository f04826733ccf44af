"""The reductions, with each way that a maximum takes to keep NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests.support.cases import assert_close, assert_identical
from tests.support.checking import check_transforms
from tests.support.matrix_cases import normal
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

REDUCTIONS = {
    "ReduceSum": (jaxops.reduce_sum, np.sum),
    "ReduceMax": (jaxops.reduce_max, np.max),
    "ReduceMin": (jaxops.reduce_min, np.min),
}
SHAPE = 67, 5, 71  # Large enough for XLA to skip NaN, with a long axis at each end and a short one.
AXES = 0, 1, 2, (0, 2), None


@functools.partial(jax.jit, static_argnums=1)  # With the optimisations, which lose the NaN.
def extremes(x, implementation):
    both = jaxops.reduce_max, jaxops.reduce_min
    return [reduce(x, axis, implementation=implementation) for reduce in both for axis in AXES]


positions = st.tuples(*(st.integers(0, size - 1) | st.just(-1) for size in SHAPE))
specials = st.sampled_from([np.nan, -np.nan, np.inf, -np.inf, 9.0, -9.0])


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@settings(max_examples=40)
@given(planted=st.dictionaries(positions, specials, max_size=6))
def test_nan_of_either_sign_and_infinities_anywhere(dtype, implementation, planted):
    x = normal(*SHAPE).astype(dtype)
    for position, value in planted.items():
        x[position] = value
    with jax.enable_x64(dtype == "float64"):
        results = jax.device_get(extremes(x, implementation))
    expected = [reduce(x.astype(float), axis) for reduce in (np.max, np.min) for axis in AXES]
    assert all(result.dtype == dtype for result in results)
    assert_identical([result.astype(float) for result in results], expected)


def test_nan_is_kept_on_a_machine_with_one_device(monkeypatch):
    """There a new enough XLA is trusted to keep it."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    x = normal(67, 5, 73)  # A shape of its own, since traces are cached.
    x[3, 1, 40], x[50, 4, 2] = np.nan, -np.nan
    run = jax.jit(lambda x: [jaxops.reduce_max(x, axis, implementation="xla") for axis in (0, 2)])
    assert_identical(run(x), [x.max(0), x.max(2)])


def test_axes_integers_and_booleans():
    x = normal(2, 3, 5)
    cases = [(x, None, False), (x, -2, True), (x, (2, 0), True), (x, (), False)]
    cases += [(np.int8([[100, 100], [-5, 3]]), 1, False), (x > 0, 0, False)]

    def run(which):
        return [
            pair[which](x, axis, keepdims=keepdims)
            for pair in REDUCTIONS.values()
            for x, axis, keepdims in cases
        ]

    assert_close(quick_jit(lambda: run(0))(), run(1))


@pytest.mark.parametrize("operator", REDUCTIONS)
@pytest.mark.version_independent
def test_onnx_cases(operator):
    cases = onnx_cases(operator)

    def run(case, x):
        axes = case.inputs[1].tolist() if case.inputs[1:] else []
        axis = axes or (() if case.attributes.get("noop_with_empty_axes") else None)
        return REDUCTIONS[operator][0](x, axis, keepdims=bool(case.attributes.get("keepdims", 1)))

    results = quick_jit(lambda xs: list(map(run, cases, xs)))([case.inputs[0] for case in cases])
    for result, case in zip(results, cases, strict=True):
        np.testing.assert_allclose(result, *case.outputs, 1e-5, strict=True, err_msg=case.name)


def test_transforms(implementation):
    def all_three(which):
        add, *others = (pair[which] for pair in REDUCTIONS.values())
        options = {} if which else {"implementation": implementation}
        largest, smallest = (functools.partial(reduce, **options) for reduce in others)
        return lambda x: add(x, 0, keepdims=True) * largest(x, 1, keepdims=True) + smallest(x)

    check_transforms(all_three(0), all_three(1), normal(2, 3))


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "Manual", "in_shardings"])
def test_large_sharded_maxima_keep_nan_and_have_gradients(mode):
    axis_type = getattr(jax.sharding.AxisType, "Explicit" if mode == "Explicit" else "Auto")
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    x, by_rows = normal(200, 71), jax.P("data")
    x[150, 3] = np.nan

    def maxima(x):
        rows, pullback = jax.vjp(lambda x: jaxops.reduce_max(x, 1), x)
        return rows, *pullback(rows), jaxops.reduce_max(x, 0), jaxops.reduce_max(x, keepdims=True)

    blocks = np.split(x, 2 if mode == "Manual" else 1)
    if mode == "Manual":
        maxima = jax.shard_map(maxima, in_specs=by_rows, out_specs=by_rows)
    if mode == "in_shardings":
        results = jax.jit(maxima, in_shardings=jax.NamedSharding(mesh, by_rows))(x)
    else:
        with jax.set_mesh(mesh):
            results = jax.jit(maxima)(jax.device_put(x, by_rows))
    rows, grad, *others = jax.device_get(results)
    columns, overall = np.hstack([b.max(0) for b in blocks]), np.array([[b.max()] for b in blocks])
    assert_identical((rows, others), (x.max(1), columns, overall))
    real = ~np.isnan(rows)
    assert_identical(grad[real], np.where(x == rows[:, None], x, 0)[real])


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [
        ("float32", -np.inf, np.inf),
        ("bfloat16", -np.inf, np.inf),
        ("int8", -128, 127),
        ("uint32", 0, 2**32 - 1),
        ("bool", False, True),
    ],
)
@pytest.mark.version_independent
def test_an_empty_axis_reduces_to_the_identity(dtype, lowest, highest):
    run = quick_jit(lambda x: [reduce(x, 1) for reduce, _ in REDUCTIONS.values()])
    sums, *results = run(np.zeros((2, 0), dtype))
    assert sums.tolist() == [0, 0]
    assert_identical(results, [np.full(2, lowest, dtype), np.full(2, highest, dtype)])


@pytest.mark.parametrize(("dtype", "count"), [(jnp.bfloat16, 1000), (jnp.float16, 5000)])
def test_16_bit_sums_do_not_stall(dtype, count):
    assert_identical(jaxops.reduce_sum(np.ones((count, 2), dtype), 0), np.full(2, count, dtype))


@pytest.mark.parametrize("reduce", [jaxops.reduce_max, jaxops.reduce_min])
def test_ties_share_the_gradient(reduce):
    grad = quick_jit(jax.grad(reduce))
    for value in 2, -np.inf, np.inf:
        x = np.full(1024, value, jnp.bfloat16)
        assert_identical(grad(x), np.full(1024, 1 / 1024, jnp.bfloat16))
