"""Multiplying, dividing and casting a sparse matrix, against its dense form and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxops import CSC, CSR
from tests.support.programs import quick_jit
from tests.support.sparse import assert_close, make_case, normal

pytestmark = pytest.mark.optimize(False)


@pytest.mark.parametrize("shape", [(), (7,), (1, 7), (5, 1), (5, 7)], ids=str)
def test_results_and_gradients_ignore_what_is_not_stored(shape):
    @quick_jit
    def run(s, x, dy):
        def both(s, x):
            return (s * x).data, (jnp.atleast_2d(x).T * s.T).data, (s / x).data

        results, pullback = jax.vjp(both, s, x)
        d_s, d_x = pullback((dy, 2 * dy, dy))
        return results, d_s.data, d_x

    for seed in range(5):
        case = make_case(seed)
        x, dy = normal(seed, shape, 19)
        x, dy = 1 + abs(x), np.where(np.isnan(case.data), np.nan, dy)
        real, *where = case.entries
        data, d, at = case.data[real], dy[real], np.broadcast_to(x, case.shape)[*where]
        expected, d_x = np.zeros((4, 19)), np.zeros(x.size)
        expected[:, real] = data * at, data * at, data / at, d * (3 * at + 1 / at)
        owner = np.broadcast_to(np.arange(x.size).reshape(shape), case.shape)[*where]
        np.add.at(d_x, owner, d * data * (3 - 1 / at**2))

        unused = ~np.isin(np.arange(x.size), owner).reshape(shape)
        found = run(case.csr(), np.where(unused, [0, np.inf, np.nan][seed % 3], x), dy)
        jax.tree.map(assert_close, found, (tuple(expected[:3]), expected[3], d_x.reshape(shape)))


@pytest.mark.parametrize("cls", [CSR, CSC])
def test_an_adjacency_with_a_lone_node_is_normalised_as_by_scipy(cls):
    edges = [0, 1, 1, 2], [1, 0, 2, 1]
    ours = cls.from_coo(None, *edges, (4, 4), capacity=6)
    theirs = scipy.sparse.csr_array((np.ones(4), edges), (4, 4))

    def normalised(a):
        scale = 1 / np.sqrt(np.asarray(a.sum(axis=1)))
        return 2 * (scale[:, None] * a * scale).astype("float32") / 4

    with np.errstate(divide="ignore"):
        assert isinstance(normalised(ours), cls)
        assert_close(normalised(ours).todense(), normalised(theirs).toarray())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "bool"])
@pytest.mark.version_independent
def test_types_are_those_of_the_dense_result(dtype):
    def run(x):
        return x * 3, 0.3 * x, x / 2, x * np.int8([2, 3]), x * x.sum(0), x.astype("int16")

    dense = jnp.array([[0, 7.3], [1.7, 0]]).astype(dtype)
    found = quick_jit(lambda s: [x.todense() for x in run(s)])(CSR.fromdense(dense, capacity=3))
    for ours, theirs in zip(found, quick_jit(run)(dense), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, np.asarray(theirs, float), jnp.finfo(jnp.bfloat16).eps)


def test_a_pattern_takes_the_factors_type_and_a_cast_gives_it_values():
    pattern = CSR(None, [0, -1, 0], [0, 2], (1, 1))
    results = pattern * jnp.bfloat16(2), pattern / 2, pattern.astype(bool)
    assert [s.dtype for s in results] == ["bfloat16", "float32", "bool"]
    assert [s.data.tolist() for s in results] == [[2, 0, 0], [0.5, 0, 0], [True, False, False]]


@pytest.mark.parametrize("shape", [(), (2, 1)], ids=str)
@pytest.mark.version_independent
def test_a_factors_gradient_does_not_drift(shape):
    size = 1_000_000
    s = CSR(np.full(size, 0.1, jnp.bfloat16), np.zeros(size, int), [0, size, size], (2, 1))
    gradient = quick_jit(jax.grad(lambda x, s: (s * x).data.sum()))(np.ones(shape, "f4"), s)
    assert gradient.sum() == pytest.approx(size * float(s.data[0]), rel=1e-4)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_matrix(shape):
    s = CSR([np.nan], [-1], [0] * (shape[0] + 1), shape)
    assert (s * np.ones(shape)).data.tolist() == [0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s * np.ones(5), ValueError, r"factor must broadcast to \(5, 7\).* got \(5,\)"),
        (lambda s: s / np.ones((1, 5, 7)), ValueError, "divisor must broadcast"),
        (lambda s: s * s, TypeError, "factor must be a scalar or a dense array, got CSR"),
        (lambda s: s * 1j, TypeError, "factor must hold real numbers"),
        (lambda s: 1 / s, TypeError, "unsupported operand"),
        (lambda s: s.astype("complex64"), TypeError, "dtype must be a boolean"),
        (lambda s: jax.tree.map(lambda x: x[None], s) * 2, ValueError, "is a stack"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(make_case().csr())
