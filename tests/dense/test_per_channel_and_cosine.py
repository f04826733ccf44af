"""prelu, add_shared_bias and cosine_similarity."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import matrix_oracles
from tests.support.checking import check_numerical_gradient
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

cosine = with_gradients(jaxops.cosine_similarity)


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
    half, single, whole = (np.ones(2, dtype) for dtype in (jnp.bfloat16, np.float32, np.int32))
    for call, dtype in [
        (lambda: jaxops.prelu(half, 0.1), jnp.bfloat16),
        (lambda: jaxops.prelu(half, single), np.float32),
        (lambda: jaxops.prelu(whole, whole), np.int32),
        (lambda: jaxops.add_shared_bias(whole, whole), np.float32),
        (lambda: jaxops.add_shared_bias(whole, whole, scale=2), np.int32),
        (lambda: jaxops.cosine_similarity(half, single), np.float32),
        (lambda: jaxops.cosine_similarity(whole, whole), np.float32),
    ]:
        assert jax.eval_shape(call).dtype == dtype


def test_cosine_gradient_of_long_rows_and_of_the_scale():
    check_numerical_gradient(
        lambda a, b, scale: jaxops.cosine_similarity(a, b, scale=scale),
        matrix_oracles.cosine_similarity,
        *(normal(2, 1, 19), normal(3, 19), np.float32(1.5)),
    )


@pytest.mark.parametrize("width", [3, 19])
def test_cosine_of_any_magnitudes(width):
    a, b, cotangent = normal(2, width), normal(2, width, seed=1), normal(2)
    _, da, db = map(np.asarray, cosine(cotangent, a, b))
    for m, n in itertools.product(np.float32([1e-30, 1e-20, 1e-4, 1e4, 1e20, 1e30]), repeat=2):
        y, dm, dn = map(np.asarray, cosine(cotangent, a * m, b * n))
        assert_close(y, matrix_oracles.cosine_similarity(a, b))
        assert_close([dm * m, dn * n], [da, db])
    for extreme in np.finfo(np.float32).max, np.finfo(np.float32).tiny:
        y, *_ = cosine(cotangent, np.sign(a) * extreme, b)
        assert_close(y, matrix_oracles.cosine_similarity(np.sign(a), b))


@pytest.mark.parametrize("width", [3, 19])
def test_cosine_of_zero_is_zero_and_of_nan_is_nan(width):
    a, b = normal(2, width), normal(2, width, seed=1)
    a[0] = b[1] = 0
    for result in cosine(normal(2), a, b):
        np.testing.assert_array_equal(result, 0)
    a[0, 1], a[1, 1] = np.nan, np.inf
    assert np.isnan(cosine(normal(2), a, b)[0]).all()


def test_cosine_with_a_shared_bfloat16_row():
    a = np.tile(np.array([1, 0], jnp.bfloat16), (4096, 1))
    y, _, db = cosine(a[:, 0], a, a[0, ::-1])
    np.testing.assert_array_equal(np.float32(y), 0)
    np.testing.assert_array_equal(np.float32(db), [4096, 0])


def test_rows_with_no_features():
    x = normal(2, 0)
    functions = jaxops.prelu, jaxops.add_shared_bias, jaxops.cosine_similarity
    results = quick_jit(lambda x: [function(x, x[0]) for function in functions])(x)
    assert [result.tolist() for result in results] == [[[], []], [[], []], [0, 0]]


def test_a_cosine_never_rounds_past_one():
    x = normal(1000, 50)
    found = quick_jit(jaxops.cosine_similarity)(np.stack([x, -x]), x)
    assert np.abs(found).max() == 1
