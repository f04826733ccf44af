"""softmax and sequence_softmax."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import checkify

import jaxops
from jaxops._ops import segments
from tests.matrix import oracles
from tests.matrix.cases import assert_close, normal, with_gradients
from tests.support.checking import check_numerical_gradient
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

SIZE = 67
sequence_softmax = with_gradients(jaxops.sequence_softmax)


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
    check_numerical_gradient(jaxops.softmax, oracles.softmax, normal(2, 19))


@pytest.mark.parametrize("width", [5, 19])
def test_nothing_in_a_masked_place_reaches_a_result(width):
    where = normal(3, width, seed=1) > -0.5
    where[1] = False
    x, grad = normal(3, width), normal(3, width, seed=2)
    program = with_gradients(lambda x, where: jaxops.softmax(x, where=where))
    y, dx = program(grad, x, where)
    assert_close(y, oracles.softmax(x, where=where))
    assert not np.any(np.asarray([y, dx])[:, ~where])
    for junk in np.float32([np.nan, np.inf]):
        spoiled = program(np.where(where, grad, junk), np.where(where, x, junk), where)
        np.testing.assert_array_equal(spoiled, (y, dx))


def test_minus_infinity_gets_no_weight_and_nan_fills_its_row():
    x = normal(4, 3000) + np.float32([[1e4], [0], [0], [-np.inf]])
    x[0, 5], x[1, 1234] = -np.inf, np.nan
    y = np.asarray(quick_jit(jaxops.softmax)(x))
    assert_close(y, oracles.softmax(np.float64(x)), atol=0)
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


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    cuts=st.lists(st.integers(0, SIZE), min_size=1, max_size=40),
    spread=st.sampled_from([1, 30, 1e30]),
    junk=st.dictionaries(
        st.integers(0, SIZE - 1), st.sampled_from([np.nan, np.inf, -np.inf]), max_size=3
    ),
)
def test_sequences_keep_to_themselves(cuts, spread, junk):
    offsets = np.pad(np.sort(np.int32(cuts)), (0, 40 - len(cuts)), "edge")
    x, grad = normal(SIZE) * np.float32(spread), normal(SIZE, seed=1)
    x[list(junk)] = list(junk.values())
    grad[: offsets[0]] = grad[offsets[-1] :] = np.nan
    y, dx = sequence_softmax(grad, x, offsets)
    assert_close(y, oracles.sequence_softmax(np.float64(x), offsets))
    assert_close(dx, oracles.sequence_softmax_gradient(np.float64(x), offsets, grad))


def test_other_sequences_change_no_bit():
    x, grad, offsets = normal(SIZE), normal(SIZE, seed=1), np.int32([0, 30] + [SIZE] * 38)
    expected = np.asarray(sequence_softmax(grad, x, offsets))
    for junk in 1e3, np.nan:
        x[30] = junk
        found = np.asarray(sequence_softmax(grad, x, offsets))
        np.testing.assert_array_equal(found[:, :30], expected[:, :30])


def test_sequences_that_span_several_levels_of_blocks(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_BLOCKS", 12)
    x, grad = normal(301), normal(301, seed=1)
    offsets = np.int32([2, 7, 8, 64, 65, 250, 256, 300])
    x[64] = np.nan
    assert len(jax.eval_shape(lambda o: segments.starting_at(o, 301), offsets).levels) == 2
    y, dx = sequence_softmax(grad, x, offsets)
    assert_close(y, oracles.sequence_softmax(np.float64(x), offsets))
    assert_close(dx, oracles.sequence_softmax_gradient(np.float64(x), offsets, grad))


def test_vmap_over_offsets():
    x, offsets = normal(9), np.int32([[0, 4, 9], [3, 3, 3]])
    y = quick_jit(jax.vmap(jaxops.sequence_softmax, (None, 0)))(x, offsets)
    assert_close(y, [oracles.sequence_softmax(x, row) for row in offsets])


@hypothesis.given(st.lists(st.integers(-9, 80) | st.integers(-(2**31), 2**31 - 1), min_size=4))
@hypothesis.settings(max_examples=25)
def test_wrong_traced_offsets_are_harmless(offsets):
    y, dx = sequence_softmax(normal(SIZE, seed=1), normal(SIZE), np.resize(np.int32(offsets), 40))
    assert np.all((np.asarray(y) >= 0) & (np.asarray(y) <= 1))
    assert np.isfinite(dx).all()


def test_checkify_reports_wrong_offsets():
    checked = quick_jit(checkify.checkify(jaxops.sequence_softmax))
    assert checked(normal(5), np.int32([0, 2, 5]))[0].get() is None
    for offsets in np.int32([[-1, 2, 5], [0, 2, 6], [0, 3, 2]]):
        assert "offsets must ascend" in checked(normal(5), offsets)[0].get()
