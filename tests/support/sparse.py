"""Awkward sparse matrices in NumPy, with their dense forms as the oracle."""

import functools
from typing import NamedTuple

import numpy as np
from hypothesis import strategies

import jaxops
from tests.support.programs import quick_jit

SEEDS = strategies.integers(0, 2**32 - 1)


class SparseCase(NamedTuple):
    """The arrays of a CSR."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple

    @property
    def entries(self):
        """The numbers, the rows and the columns of the entries that are not padding or spare."""
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))
        (real,) = np.nonzero(self.indices[: len(rows)] >= 0)
        return real, rows[real], self.indices[real]

    def dense(self, data=None):
        real, *where = self.entries
        dense = np.zeros(self.shape)
        np.add.at(dense, tuple(where), np.asarray(self.data if data is None else data, float)[real])
        return dense

    def stored(self):
        return self.dense(np.ones(len(self.indices))) > 0

    def sampled(self, dense):
        real, *where = self.entries
        values = np.zeros(len(self.indices))
        values[real] = dense[tuple(where)]
        return values

    def csr(self, data=None):
        return jaxops.CSR(self.data if data is None else data, *self[1:])


def make_case(seed=0, shape=(5, 7), capacity=19, junk=np.nan):
    """Empty rows, unsorted and repeated columns, padding, and junk in the spare entries."""
    random = np.random.default_rng(seed)
    nnz = random.integers(capacity // 2, capacity + 1)
    lengths = random.multinomial(nnz, random.dirichlet(np.full(shape[0], 0.7)))
    indices = random.integers(-1, shape[1], capacity)
    indices[nnz:] = random.integers(-(2**31), 2**31, capacity - nnz)
    data = random.normal(size=capacity).astype(np.float32)
    data[(np.arange(capacity) >= nnz) | (indices < 0)] = junk
    return SparseCase(data, indices, np.cumsum([0, *lengths]), shape)


def softmax_with_gradient(case, axis, dy):
    """The softmax of the entries along an axis, and the gradient of its product with `dy`."""
    real, *where = case.entries
    groups, x, dy = where[1 - axis], case.data[real].astype(float), dy[real].astype(float)
    y, dx = np.zeros((2, len(case.indices)))
    y[real] = np.exp(x) / np.bincount(groups, np.exp(x))[groups]
    dx[real] = y[real] * (dy - np.bincount(groups, y[real] * dy)[groups])
    return y, dx


def products(s, left, right, implementation):
    """Both formats on both sides, and the sampled product on both."""
    multiply = functools.partial(jaxops.sparse_matmul, implementation=implementation)
    sample = functools.partial(jaxops.sampled_matmul, implementation=implementation)
    return (
        multiply(s, right),
        multiply(s.T, left),
        multiply(left.T, s),
        multiply(right.T, s.T),
        sample(left, right.T, s).data,
        sample(right, left.T, s.T).data,
    )


jitted_products = quick_jit(products, static_argnums=3)


def normal(seed, *shapes):
    random = np.random.default_rng([seed, 1])
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=tolerance, atol=tolerance)
