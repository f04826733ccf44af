"""softmax."""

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


def test_onnx_softmax():
    cases = onnx_cases("Softmax")
    results = quick_jit(
        lambda xs: [
            jaxops.softmax(x, case.attributes.get("axis", -1))
            for x, case in zip(xs, cases, strict=True)
        ]
    )([case.inputs[0] for case in cases])
    for result, case in zip(results, cases, strict=True):
        assert_close(result, case.outputs[0], err_msg=case.name)


def test_gradient_of_long_rows():
    check_numerical_gradient(jaxops.softmax, matrix_oracles.softmax, normal(2, 19))


@pytest.mark.parametrize("width", [5, 19])
def test_nothing_in_a_masked_place_reaches_a_result(width):
    where = normal(3, width, seed=1) > -0.5
    where[1] = False
    x, grad = normal(3, width), normal(3, width, seed=2)
    program = with_gradients(lambda x, where: jaxops.softmax(x, where=where))
    y, dx = program(grad, x, where)
    assert_close(y, matrix_oracles.softmax(x, where=where))
    assert not np.any(np.asarray([y, dx])[:, ~where])
    for junk in np.float32([np.nan, np.inf]):
        spoiled = program(np.where(where, grad, junk), np.where(where, x, junk), where)
        np.testing.assert_array_equal(spoiled, (y, dx))


def test_minus_infinity_gets_no_weight_and_nan_fills_its_row():
    x = normal(4, 3000) + np.float32([[1e4], [0], [0], [-np.inf]])
    x[0, 5], x[1, 1234] = -np.inf, np.nan
    y = np.asarray(quick_jit(jaxops.softmax)(x))
    assert_close(y, matrix_oracles.softmax(np.float64(x)), atol=0)
    assert np.isnan(y[[1, 3]]).all()


def test_bfloat16_is_added_up_in_float32():
    zeros = np.zeros(4096, jnp.bfloat16)
    for function in jaxops.softmax, lambda x: jaxops.sequence_softmax(x, [0, 4096]):
        y, dx = with_gradients(function)(np.ones_like(zeros), zeros)
        np.testing.assert_array_equal(np.float32([y, dx]).T, [[2**-12, 0]] * 4096)


def test_integers_become_floats_and_an_empty_axis_stays_empty():
    y, empty = quick_jit(lambda *xs: [*map(jaxops.softmax, xs)])(np.int32([3, 3]), normal(2, 0))
    np.testing.assert_array_equal(y, np.float32([0.5, 0.5]), strict=True)
    assert empty.shape == (2, 0)


def test_a_mask_does_not_hide_that_every_kept_score_is_minus_infinity():
    found = jaxops.softmax(np.float32([[-np.inf, 1]] * 2), where=[[True, False], [False, False]])
    np.testing.assert_array_equal(found, [[np.nan, 0], [0, 0]])
