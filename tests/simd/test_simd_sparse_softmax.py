"""The sparse softmax kernel on every vector width: row lengths, threads and hostile structures."""

import functools

import jax
import numpy as np
import pytest

from jaxops._simd import library
from jaxops._simd.sparse_softmax import sparse_softmax
from tests.support.programs import quick_jit
from tests.support.sparse import assert_close, make_case, normal, softmax_with_gradient

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.version_independent]


@functools.partial(quick_jit, static_argnums=(4, 5))
def run(x, dy, indices, offsets, inner_size, by_indices):
    """For each vector width, the result and the gradient of each head."""

    def head(width, x):
        static = {"inner_size": inner_size, "by_indices": by_indices}
        kernel = functools.partial(sparse_softmax, config=library.SimdConfig(width), **static)
        y, pullback = jax.vjp(lambda x: kernel(x, indices, offsets), x)
        return y, *pullback(dy)

    return [jax.vmap(functools.partial(head, width))(x) for width in library.widths()]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("shape", "heads"), [((20_000, 3), 2), ((300, 2000), 3)], ids=str)
def test_rows_of_any_length_with_and_without_padding(shape, heads, axis):
    padded = make_case(0, shape, 70_001)
    x, dy = normal(0, (heads, 70_001), 70_001)
    for case in padded, padded._replace(indices=np.maximum(padded.indices, 0)):
        expected = [softmax_with_gradient(case._replace(data=data), axis, dy) for data in x]
        for found in run(x, dy, case.indices, case.indptr, shape[1], axis == 0):
            assert_close(np.stack(found, 1), expected)


@pytest.mark.parametrize("by_indices", [False, True])
def test_no_structure_goes_out_of_bounds(by_indices):
    ones, highest = np.ones((1, 3), np.float32), 2**31 - 1
    for indices, offsets in (
        ([0, highest, 0], [0, 1, 2]),
        ([0, 2, 0], [0, 1, 2]),
        ([0, 0, 0], [0, 1, highest]),
        ([0, 0, 0], [-highest, 1, 2]),
        ([0, 0, 0], [1, 1, 2]),
        ([0, 0, 0], [0, 3, 2]),
    ):
        found = run(ones, ones[0], np.int32(indices), np.int32(offsets), 2, by_indices)
        assert np.isnan(found).all()
