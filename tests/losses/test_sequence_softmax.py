"""sequence_softmax, on each implementation."""

import functools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import checkify

import jaxops
from tests.support import matrix_oracles
from tests.support.checking import check_numerical_gradient
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.programs import quick_jit

SIZE = 67


@pytest.fixture
def softmax(implementation):
    return functools.partial(jaxops.sequence_softmax, implementation=implementation)


@pytest.mark.version_independent
def test_sequences_keep_to_themselves(softmax):
    program = with_gradients(softmax)

    @hypothesis.settings(max_examples=60)
    @hypothesis.given(
        cuts=st.lists(st.integers(0, SIZE), min_size=1, max_size=40),
        spread=st.sampled_from([1, 30, 1e30]),
        junk=st.dictionaries(
            st.integers(0, SIZE - 1), st.sampled_from([np.nan, np.inf, -np.inf]), max_size=3
        ),
    )
    def check(cuts, spread, junk):
        offsets = np.pad(np.sort(np.int32(cuts)), (0, 40 - len(cuts)), "edge")
        x, grad = normal(SIZE) * np.float32(spread), normal(SIZE, seed=1)
        x[list(junk)] = list(junk.values())
        grad[: offsets[0]] = grad[offsets[-1] :] = np.nan
        y, dx = program(grad, x, offsets)
        assert_close(y, matrix_oracles.sequence_softmax(np.float64(x), offsets))
        assert_close(dx, matrix_oracles.sequence_softmax_gradient(np.float64(x), offsets, grad))

    check()


def test_numerical_gradient(softmax):
    offsets = np.int32([1, 3, 3, 4, 21])
    check_numerical_gradient(
        lambda x: softmax(x, offsets),
        lambda x: matrix_oracles.sequence_softmax(x, offsets),
        normal(22),
    )


@pytest.mark.version_independent
def test_other_sequences_change_no_bit(softmax):
    program = with_gradients(softmax)
    x, grad, offsets = normal(SIZE), normal(SIZE, seed=1), np.int32([0, 30, SIZE])
    expected = np.asarray(program(grad, x, offsets))
    for junk in 1e3, np.nan:
        x[30] = junk
        found = np.asarray(program(grad, x, offsets))
        np.testing.assert_array_equal(found[:, :30], expected[:, :30])


def test_vmap_over_offsets(softmax):
    x, offsets = normal(9), np.int32([[0, 4, 9], [3, 3, 3]])
    y = quick_jit(jax.vmap(softmax, (None, 0)))(x, offsets)
    assert_close(y, [matrix_oracles.sequence_softmax(x, row) for row in offsets])


def test_wrong_traced_offsets_clamp_and_are_reported(softmax):
    checked = quick_jit(checkify.checkify(softmax))
    assert checked(normal(5), np.int32([0, 2, 5]))[0].get() is None
    for offsets, meant in ([-1, 2, 5], [0, 2, 5]), ([0, 2, 6], [0, 2, 5]), ([0, 3, 2], [0, 3]):
        error, y = checked(normal(5), np.int32(offsets))
        assert "offsets must ascend" in error.get()
        assert_close(y, matrix_oracles.sequence_softmax(normal(5), meant))
