"""`cosine_similarity`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import matrix_oracles
from tests.support.checking import check_numerical_gradient
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

cosine = with_gradients(jaxops.cosine_similarity)


def test_cosine_gradient_of_long_rows_and_of_the_scale():
    check_numerical_gradient(
        lambda a, b, scale: jaxops.cosine_similarity(a, b, scale=scale),
        matrix_oracles.cosine_similarity,
        *(normal(2, 1, 19), normal(3, 19), np.float32(1.5)),
    )


@pytest.mark.parametrize("width", [3, 19])
@pytest.mark.version_independent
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
@pytest.mark.version_independent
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


def test_types_promote_as_in_jnp():
    half, single, integers = (np.ones(2, dtype) for dtype in (jnp.bfloat16, np.float32, np.int32))
    for pair in (half, single), (integers, integers):
        assert jax.eval_shape(jaxops.cosine_similarity, *pair).dtype == np.float32


def test_rows_with_no_features():
    assert quick_jit(jaxops.cosine_similarity)(normal(2, 0), normal(0)).tolist() == [0, 0]


def test_a_cosine_never_rounds_past_one():
    x = normal(1000, 50)
    found = quick_jit(jaxops.cosine_similarity)(np.stack([x, -x]), x)
    assert np.abs(found).max() == 1
