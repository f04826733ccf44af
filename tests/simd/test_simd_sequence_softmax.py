"""The sequence softmax kernel on every vector width: lengths, threads and hostile offsets."""

import functools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxops._simd import library
from jaxops._simd.sequence_softmax import sequence_softmax
from tests.support import matrix_oracles
from tests.support.matrix_cases import assert_close, normal, with_gradients

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.version_independent]


@functools.cache
def programs():
    configs = map(library.SimdConfig, library.widths())
    return [with_gradients(functools.partial(sequence_softmax, config=c)) for c in configs]


def check(x, offsets):
    grad, meant = normal(x.size, seed=1), np.maximum.accumulate(offsets.clip(0, x.size))
    for program in programs():
        y, dx = program(grad, x, offsets)
        assert_close(y, matrix_oracles.sequence_softmax(np.float64(x), meant), atol=0)
        assert_close(dx, matrix_oracles.sequence_softmax_gradient(np.float64(x), meant, grad))


@pytest.mark.parametrize(
    "lengths",
    [
        range(70),
        [2, 0, 70_001, 5],
        range(300),
        *(np.random.default_rng(0).integers(n, size=9000) for n in (3, 10)),
    ],
)
def test_lengths(lengths):
    offsets = np.cumsum([3, *lengths], dtype=np.int32)
    check(normal(offsets[-1] + 2), offsets)


def test_tiny_weights_keep_their_digits():
    check(np.linspace(0, -84, 999, dtype=np.float32), np.int32([0, 999]))


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.integers(-9, 40_009) | st.integers(-(2**31), 2**31 - 1), min_size=1))
def test_no_offset_goes_out_of_bounds(offsets):
    check(normal(40_000), np.resize(np.int32(offsets), 9))
