"""`fill_any_like`, `fill_zeros_like`, `add_n` and `concat`."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from tests.support.cases import assert_close, assert_identical
from tests.support.checking import check_transforms
from tests.support.outside import onnx_cases
from tests.support.programs import compilations, quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


def all_four(a, b):
    return (
        jaxops.add_n([a, b, a]),
        jaxops.concat([a, b[:, :0], b[:, :1]], -1),
        jaxops.fill_any_like(a, b[0, 0]),
        jaxops.fill_zeros_like(a),
    )


def all_four_in_numpy(a, b):
    return a + b + a, np.hstack([a, b[:, :1]]), np.full_like(a, b[0, 0]), np.zeros_like(a)


compiled_four = quick_jit(all_four)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@settings(max_examples=25)
@given(data=st.data())
def test_integers_are_exact(dtype, data):
    a, b = data.draw(arrays(dtype, (2, 2, 3)))
    with jax.enable_x64(dtype == np.int64):
        assert_identical(compiled_four(a, b), all_four_in_numpy(a, b))


def test_transforms():
    def ours(a, b):
        return jaxops.concat(all_four(a, b), 1)

    a, b = np.random.default_rng(0).normal(size=(2, 2, 3)).astype(np.float32)
    check_transforms(ours, lambda a, b: np.hstack(all_four_in_numpy(a, b)), a, b)


def test_onnx_cases():
    def constant_of_shape(shape, value):
        value = onnx.numpy_helper.to_array(value)[0]
        return jaxops.fill_any_like(np.empty(shape, bool), value, value.dtype)

    sums, joins, fills = map(onnx_cases, ["Sum", "Concat", "ConstantOfShape"])

    @quick_jit
    def run(terms, parts):
        return (
            [jaxops.add_n(xs) for xs in terms],
            [jaxops.concat(xs, **case.attributes) for xs, case in zip(parts, joins, strict=True)],
            [constant_of_shape(*case.inputs, **case.attributes) for case in fills],
        )

    results = run([case.inputs for case in sums], [case.inputs for case in joins])
    assert_identical(results, [case.outputs for case in (*sums, *joins, *fills)])


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (2**63 - 1, "int64", 2**63 - 1),
        (np.uint64(2**64 - 1), "uint64", 2**64 - 1),
        (0.1, "float64", 0.1),
        (2**32 - 1, "uint32", 2**32 - 1),
        (2**40, "float32", 2.0**40),
        (-128.9, "int8", -128),
        (np.array(2.0**24 + 1), "int32", 2**24 + 1),
        (1e-60, "bool", True),
        (-np.inf, "bfloat16", -np.inf),
    ],
)
def test_a_host_value_is_cast_once(value, dtype, expected):
    with jax.enable_x64("64" in dtype):
        filled = quick_jit(lambda: jaxops.fill_any_like([0.5, np.nan], value, dtype))()
    assert_identical(filled, np.full(2, expected, dtype))


def test_sums_accumulate_in_float32_and_booleans_count():
    @quick_jit
    def run(big, one):
        d_value = jax.grad(lambda v: jaxops.fill_any_like(jnp.zeros(1000, one.dtype), v).sum())(one)
        return jaxops.add_n([big, one, one]), d_value, jaxops.add_n([one > 0] * 3)

    big, one, total, count = np.array([256, 1, 258, 1000], jnp.bfloat16)
    assert_identical(run(big, one), (total, count, np.int32(3)))


def test_types_promote_as_in_jnp():
    half, single = (jax.ShapeDtypeStruct((), dtype) for dtype in ("bfloat16", "float32"))
    for xs, dtype in [([half, 1.0], "bfloat16"), ([half, single], "float32")]:
        assert jax.eval_shape(jaxops.add_n, xs).dtype == dtype
    assert jax.eval_shape(jaxops.concat, [np.int8([1]), np.float16([1])]).dtype == "float16"


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_eager_calls_keep_the_sharding_and_compile_once(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    host = np.arange(8, dtype=np.float32).reshape(4, 2)

    def call(x, value):
        filled = jaxops.fill_any_like(x, value), jaxops.fill_zeros_like(x)
        return *filled, jaxops.add_n([x, x]), jaxops.concat([x, x], 1)

    with jax.set_mesh(mesh):
        x = jax.device_put(host, jax.P("data"))
        call(x, 1)
        with compilations() as compiled:
            results = call(x, 7)
    assert not compiled
    assert_close(results, (0 * host + 7, 0 * host, 2 * host, np.hstack([host, host])))
    assert [y.sharding.shard_shape(y.shape)[0] for y in results] == [2] * 4


def test_export_with_a_symbolic_batch_and_explain():
    a = np.arange(6, dtype=np.int32).reshape(2, 3)
    specs = jax.export.symbolic_args_specs((a, a), "n, 3")
    exported = jax.export.export(jax.jit(all_four))(*specs)
    assert_identical(quick_jit(exported.call)(a, a + 1), all_four_in_numpy(a, a + 1))
    ops = [choice.op for choice in jaxops.explain(all_four, a, a)]
    assert ops == ["add_n", "concat", "fill_any_like", "fill_zeros_like"]


@pytest.mark.parametrize(
    "big", [2**31, -(2**31) - 1, 2**70, [1, 2**32 + 1], np.int64([2**40]), np.uint64(2**32)]
)
def test_a_host_integer_that_does_not_fit_names_the_flag(big):
    calls = [
        lambda: jaxops.add_n([big, big]),
        lambda: jaxops.concat([[0], [big]]),
        lambda: jaxops.fill_zeros_like(big),
        lambda: jaxops.fill_any_like(np.zeros(2, np.int64), big),
        lambda: jaxops.fill_any_like([0.5], big, np.int64),
        lambda: jaxops.reduce_max(big),
        lambda: jaxops.batch_fc([[[big]]], [[[1]]]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call()


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (jaxops.add_n, ([],), ValueError, "xs must hold at least one"),
        (jaxops.add_n, (np.ones(2),), TypeError, "xs must be a list or tuple.*ndarray"),
        (jaxops.add_n, ([[1, 2], [1]],), ValueError, r"xs\[1\].*\(2,\).*got \(1,\)"),
        (jaxops.concat, ([[[1]], [[1, 2]]],), ValueError, r"xs\[1\].*axis 0, got \(1, 2\)"),
        (jaxops.concat, ([[[1]], [1]], 1), ValueError, r"xs\[1\].*axis 1, got \(1,\)"),
        (jaxops.concat, ([[1]], 1), ValueError, "axis must name an axis"),
        (jaxops.concat, ([[1]], 0.0), TypeError, "axis must be a Python integer"),
        (jaxops.fill_any_like, ([1], [1]), ValueError, r"value must have shape \(\)"),
        (jaxops.fill_any_like, ([1], "1"), TypeError, "value must be an array"),
        (jaxops.fill_any_like, ([1], 128, "int8"), ValueError, "value must fit int8, got 128$"),
        (jaxops.fill_any_like, ([1], np.nan), ValueError, "value must fit int32, got nan$"),
        (jaxops.fill_any_like, ([1], 1, "complex64"), TypeError, "dtype must be.*complex64"),
        (jaxops.fill_any_like, ([1], 1, -1), TypeError, "dtype must be.*got -1"),
    ],
)
def test_errors(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)


@pytest.mark.parametrize("function", [jaxops.add_n, jaxops.concat])
def test_a_host_integer_must_fit_the_promoted_type(function):
    with pytest.raises(ValueError, match=r"xs\[0\] holds 2147483653.*jax_enable_x64"):
        function([np.uint32([2**31 + 5]), np.int32([1])])
    with pytest.raises(ValueError, match=r"xs\[1\] holds 1099511627776.*jax_enable_x64"):
        function([[1, 2], [jnp.array(1), np.int64(2**40)]])


def test_an_integer_too_large_for_any_float():
    with pytest.raises(ValueError, match="value must fit float32"):
        jaxops.fill_any_like(np.zeros(1, np.float32), 10**400)
