"""The rules that hold for all the matrix functions."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.checking import check_transforms
from tests.support.matrix_cases import CASES, assert_close, normal, with_gradients
from tests.support.programs import compilations, quick_jit

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.optimize(False),
    pytest.mark.parametrize("case", CASES, ids=lambda case: case.op),
]


@pytest.mark.version_independent(except_for="softmax|entropy|prelu|col2vol")
def test_transforms_and_numerical_gradients(case):
    check_transforms(case.call, case.oracle, *case.floats)


@pytest.mark.version_independent
def test_values(case):
    program = quick_jit(case.call)
    low, high = (2**-20, 1 - 2**-20) if case.op.endswith("cross_entropy") else (-40, 40)
    values = st.floats(low, high, width=32).map(lambda x: x if abs(x) > 1e-7 else 1.0)

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(st.tuples(*(arrays("f4", x.shape, elements=values) for x in case.floats)))
    def check(floats):
        assert_close(program(*floats), case.oracle(*map(np.float64, floats)), atol=1e-5)

    check()


@pytest.mark.version_independent
def test_64_bit_mode_keeps_each_type_and_its_digits(case):
    floats = [x / np.float64(1.1) for x in case.floats]
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        assert_close(quick_jit(case.call)(*floats), case.oracle(*floats), rtol=1e-13, atol=1e-15)
        for dtype in jnp.float16, jnp.bfloat16, jnp.float32:
            narrow = [x.astype(dtype) for x in floats]
            cotangent = case.oracle(*floats).astype(dtype)
            results = jax.eval_shape(with_gradients(case.call), cotangent, *narrow)
            assert {result.dtype for result in results} == {jnp.dtype(dtype)}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.version_independent
def test_sharded_batch(case, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    by_batch = NamedSharding(mesh, jax.P("data"))
    expected = case.oracle(*map(np.float64, case.floats))
    cotangent, directions = normal(*expected.shape), [normal(*x.shape, seed=2) for x in case.floats]
    args = (
        *jax.device_put((cotangent, *case.args[: case.batched]), by_batch),
        *case.args[case.batched :],
    )
    with jax.set_mesh(mesh):
        program = with_gradients(case.call).lower(*args).compile()
        y, *grads = program(*args)
    assert_close(y, expected)
    moved = case.oracle(
        *(x + 1e-7 * np.float64(d) for x, d in zip(case.floats, directions, strict=True))
    )
    slope = np.vdot(cotangent, moved - expected) / 1e-7
    assert_close(sum(map(np.vdot, grads, directions)), slope, rtol=1e-4)
    if case.op != "sequence_softmax":  # Its sequences cross between the devices.
        assert y.sharding.is_equivalent_to(by_batch, y.ndim)
        assert "all-gather" not in program.as_text()


def test_export_with_a_symbolic_batch(case):
    (batch,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]) if i < case.batched else x.shape, x.dtype)
        for i, x in enumerate(case.args)
    ]
    exported = jax.export.export(jax.jit(case.call))(*types)
    assert_close(quick_jit(exported.call)(*case.args), case.oracle(*map(np.float64, case.floats)))


@pytest.mark.version_independent
def test_an_empty_batch(case):
    args = [x[:0] if i < case.batched else x for i, x in enumerate(case.args)]
    if case.op == "sequence_softmax":
        args[1] = np.int32([0])
    y, *grads = with_gradients(case.call)(np.float32(case.oracle(*case.floats)[:0]), *args)
    for grad, x in zip(grads, args, strict=False):
        np.testing.assert_array_equal(grad, np.zeros_like(x), strict=True)
    assert len(y) == 0


@pytest.mark.version_independent
def test_one_call_is_one_line_of_explain_and_compiles_once(case):
    floats = jax.device_put(case.floats)
    for function in case.call, jax.grad(lambda *floats: case.call(*floats).sum()):
        assert [choice.op for choice in jaxops.explain(function, *floats)] == [case.op]
    case.call(*floats)
    with compilations() as events:
        case.call(*floats)
    assert not events
