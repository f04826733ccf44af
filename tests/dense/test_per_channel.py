"""`prelu` and `add_shared_bias`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")


def test_onnx_prelu():
    for case in onnx_cases("PRelu"):
        x, slope = case.inputs  # The slope spans the last axes of x.
        y = quick_jit(jaxops.prelu)(x.reshape(-1, slope.size), slope.ravel())
        assert_close(np.reshape(y, x.shape), case.outputs[0], err_msg=case.name)


def test_prelu_at_zero_and_infinity():
    x = np.float32([0, np.inf, -2])
    y, dx, dslope = with_gradients(jaxops.prelu)(np.float32([1, 2, 3]), x, np.float32(0.25))
    np.testing.assert_array_equal([y, dx], [[0, np.inf, -0.5], [0.25, 2, 0.75]])
    assert dslope == -6


@pytest.mark.parametrize(("function", "sign"), [(jaxops.prelu, -1), (jaxops.add_shared_bias, 1)])
def test_a_shared_gradient_is_added_up_in_float32(function, sign):
    ones = np.ones((1024, 12), jnp.bfloat16)
    *_, grad = with_gradients(function)(ones, -ones, ones[0, :2])
    np.testing.assert_array_equal(np.float32(grad), [sign * 6144] * 2)


def test_types_promote_as_in_jnp():
    half, single, integers = (np.ones(2, dtype) for dtype in (jnp.bfloat16, np.float32, np.int32))
    for call, dtype in [
        (lambda: jaxops.prelu(half, 0.1), jnp.bfloat16),
        (lambda: jaxops.prelu(half, single), np.float32),
        (lambda: jaxops.prelu(integers, integers), np.int32),
        (lambda: jaxops.add_shared_bias(integers, integers), np.float32),
        (lambda: jaxops.add_shared_bias(integers, integers, scale=2), np.int32),
    ]:
        assert jax.eval_shape(call).dtype == dtype


def test_rows_with_no_features():
    results = quick_jit(lambda x: [jaxops.prelu(x, x[0]), jaxops.add_shared_bias(x, x[0])])(
        normal(2, 0)
    )
    assert [result.shape for result in results] == [(2, 0)] * 2
