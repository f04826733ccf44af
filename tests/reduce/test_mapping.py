"""`apply` and `aggregate`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax

import jaxops
from tests.support.cases import assert_close, assert_identical
from tests.support.checking import check_transforms
from tests.support.matrix_cases import normal
from tests.support.programs import compilations, quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


def integers(*shape):
    return arrays(np.int32, shape, elements=st.integers(-1000, 1000))


@quick_jit
def mapped_and_reduced(a, b, c):
    def fn(a, b, c):
        assert a.shape == b.shape == c.shape == ()
        return {"value": lax.cond(a > b, lambda: a * c, lambda: b - c), "constant": 1}

    options = [("sum", 1, False), ("max", (0, -1), True), ("min", None, False)]
    return jaxops.apply(fn, a, b, c), [
        jaxops.aggregate(fn, a, b, c, reduce=reduce, axis=axis, keepdims=keepdims)["value"]
        for reduce, axis, keepdims in options
    ]


@settings(max_examples=30)
@given(integers(2, 1, 5), integers(3, 1), integers())
def test_broadcasting_branches_and_several_results(a, b, c):
    y = np.where(a > b, a * c, b - c)
    reduced = y.sum(1, np.int32), y.max((0, 2), keepdims=True), y.min()
    expected = {"value": y, "constant": np.ones_like(y)}, reduced
    assert_identical(mapped_and_reduced(a, b, c), expected)


def test_transforms_reach_operands_and_what_fn_closes_over():
    def ours(x, row, scale):
        def fn(a, b):
            return lax.cond(a > 0, lambda: jnp.sqrt(a) * b, lambda: a * scale)

        return jaxops.aggregate(fn, x, row, axis=1)

    def oracle(x, row, scale):
        return np.where(x > 0, np.sqrt(abs(x)) * row, x * scale).sum(1)

    x = np.float32([[1, -2, 0.5], [-1, 3, 2]])
    check_transforms(ours, oracle, x, normal(3), np.float32(0.7))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_python_scalars_stay_weak(dtype):
    x = jax.ShapeDtypeStruct((3,), dtype)
    scalar = 2.5 if dtype == jnp.bfloat16 else 2
    assert jax.eval_shape(lambda x: jaxops.apply(jnp.multiply, scalar, x), x).dtype == dtype


def test_16_bit_sums_and_broadcast_gradients_accumulate_in_float32():
    def total(row, scale, x):
        return jaxops.aggregate(lambda *xs: xs[0] * xs[1] * xs[2], x, row, scale, axis=0)[0]

    args = np.ones(2, jnp.bfloat16), 1.0, np.ones((1000, 2), jnp.bfloat16)
    run = jax.value_and_grad(total, (0, 1))
    value, (d_row, d_scale) = quick_jit(run)(*args)
    assert (value, d_row.tolist(), d_scale) == (1000, [1000, 0], 1000)
    # Whether a 16-bit sum stalls depends on the order that XLA picks, so look for one too.
    sums = [line for line in str(jax.make_jaxpr(run)(*args)).splitlines() if "reduce_sum" in line]
    assert sums
    assert not [line for line in sums if "bf16" in line]


def test_scalars_and_empty_axes():
    @quick_jit
    def run(empty):
        lowest = jaxops.aggregate(jnp.add, empty, np.ones(1), axis=1, reduce="max")
        return jaxops.apply(jnp.add, 1, 2), jaxops.apply(jnp.add, empty, np.ones((2, 1))), lowest

    empty = np.zeros((2, 0), np.float32)
    assert_identical(run(empty), (np.int32(3), empty, np.float32([-np.inf] * 2)))


def test_fresh_eager_functions_are_neither_compiled_nor_kept():
    x = jnp.asarray(normal(3))

    def call(scale):
        def fn(a):
            return lax.cond(a > 0, lambda: a * scale, lambda: a)

        assert_close(jaxops.aggregate(fn, x, axis=0), np.where(x > 0, x * scale, x).sum())
        return weakref.ref(fn)

    call(1.0)
    with compilations() as compiled:
        functions = [call(scale) for scale in (2.0, 3.0)]
    gc.collect()
    assert not compiled
    assert [function() for function in functions] == [None, None]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_only_some_operands_are_sharded(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    x, y, row = normal(4, 3), normal(4, 1), normal(3)

    def loss(x, y, row):
        sums = jaxops.aggregate(lambda a, b, c: a * b * c, y, x, row, axis=1)
        return sums.sum(), sums

    with jax.set_mesh(mesh):
        step = quick_jit(jax.grad(loss, (1, 2), has_aux=True))
        grads, sums = step(jax.device_put(x, jax.P("data")), y, row)
    assert_close((grads, sums), ((x @ row[:, None], (x * y).sum(0)), (x * y) @ row))
    assert sums.sharding.shard_shape((4,)) == (2,)


def test_export_with_a_symbolic_batch_and_no_rank_promotion():
    def largest(x, row):
        return jaxops.aggregate(jnp.subtract, x, row, axis=0, reduce="max")

    x, row = normal(4, 3), normal(3)
    with jax.numpy_rank_promotion("raise"):
        specs = jax.export.symbolic_args_specs((x, row), ("n, 3", "3"))
        exported = jax.export.export(jax.jit(largest))(*specs)
    assert_close(quick_jit(exported.call)(x, row), (x - row).max(0))


def test_explain_lists_each_call_once():
    def both(x):
        return jaxops.aggregate(lambda a: (a, -a), jaxops.apply(jnp.sin, x), axis=0)[0]

    choices = jaxops.explain(jax.grad(both), jnp.asarray(normal(3)))
    assert [choice.op for choice in choices] == ["apply", "aggregate"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jaxops.apply(x, x), TypeError, "fn must be a function"),
        (lambda x: jaxops.apply(abs), ValueError, "xs must hold at least one"),
        (lambda x: jaxops.apply(max, x, "text"), TypeError, r"xs\[1\] must be an array"),
        (lambda x: jaxops.apply(max, x, x.T), ValueError, r"broadcast.*\(2, 3\), \(3, 2\)"),
        (lambda x: jaxops.apply(lambda a: a + x, x), ValueError, r"return scalars.*\(2, 3\)"),
        (lambda x: jaxops.apply(lambda a: None, x), TypeError, "must return a scalar.*None"),
        (lambda x: jaxops.apply(max, x, np.int64(2**31)), ValueError, "jax_enable_x64"),
        (lambda x: jaxops.aggregate(abs, x, axis=2), ValueError, r"axis.*\(2, 3\), got 2"),
        (lambda x: jaxops.aggregate(abs, x, axis=0, reduce="mean"), ValueError, "reduce must be"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, normal(2, 3))
