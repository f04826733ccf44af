"""`CSR` and `CSC`: conversions, sums and operations on the stored entries."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from jax.experimental import checkify

import jaxops
from jaxops import CSC, CSR
from tests.support.checking import check_numerical_gradient, check_transforms
from tests.support.programs import compilations, quick_jit
from tests.support.sparse import SEEDS, assert_close, make_case, normal

pytestmark = pytest.mark.optimize(False)


@quick_jit
def conversions(s):
    dense = s.todense()
    others = [
        s.tocsc(),
        s.T.tocsr().T,
        CSR.from_coo(*s.to_coo(), s.shape, capacity=30),
        CSC.fromdense(dense, capacity=19),
    ]
    sums = [[t.sum(axis) for axis in (None, 0, -1)] for t in (s, others[0])]
    return dense, [t.todense() for t in others], sums


@settings(max_examples=30)
@given(SEEDS)
@pytest.mark.version_independent
def test_conversions_and_sums(seed):
    case = make_case(seed)
    dense, others, sums = conversions(case.csr())
    for found in dense, *others, case.csr().to_scipy().toarray():
        assert_close(found, case.dense())
    for in_one_format in sums:
        for found, axis in zip(in_one_format, (None, 0, 1), strict=True):
            assert_close(found, case.dense().sum(axis))


@pytest.mark.parametrize("cls", [CSR, CSC])
@pytest.mark.version_independent
def test_the_arrays_are_scipys(cls):
    dense = np.array([[0, 2, 0, 4], [0, 0, 0, 0], [5, 6, 0, np.nan]], np.float32)
    theirs = getattr(scipy.sparse, f"{cls.__name__.lower()}_array")(dense)
    coo = scipy.sparse.coo_matrix(dense)
    for s in (
        cls.fromdense(dense, capacity=7),
        cls.from_scipy(coo, capacity=7),
        cls.from_coo(coo.data[::-1], coo.row[::-1], coo.col[::-1], dense.shape, capacity=7),
    ):
        assert (type(s), s.shape, s.nnz, s.capacity, s.dtype) == (cls, (3, 4), 5, 7, np.float32)
        assert s.indices.dtype == s.indptr.dtype == np.int32
        for name in "data", "indices", "indptr":
            expected = getattr(theirs, name)
            np.testing.assert_array_equal(np.asarray(getattr(s, name))[: len(expected)], expected)
            np.testing.assert_array_equal(getattr(s.to_scipy(), name), expected)


def test_a_pattern_is_ones_and_stays_a_pattern():
    s = CSR(None, [2, 0, 2], [0, 0, 3], (2, 3))
    assert s.todense().tolist() == s.to_scipy().toarray().tolist() == [[0, 0, 0], [1, 0, 2]]
    assert s.sum(0).tolist() == [1, 0, 2]
    assert s.tocsc().data is None
    assert repr(s.T) == "CSC(3 x 2, pattern, nnz=3, capacity=3)"


def test_it_is_a_frozen_pytree_with_named_leaves():
    case = make_case()
    s = case.csr()
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(s)]
    assert paths == [".data", ".indices", ".indptr"]
    assert repr(jax.tree.map(np.ndim, s)) == "CSR(data=1, indices=1, indptr=1, shape=(5, 7))"
    assert_close(pickle.loads(pickle.dumps(s)).todense(), case.dense())
    assert_close(dataclasses.replace(s, data=2 * case.data).todense(), 2 * case.dense())
    with pytest.raises(dataclasses.FrozenInstanceError):
        s.data = None
    grad = quick_jit(jax.grad(lambda s: s.sum(), allow_int=True))(s)
    assert_close(grad.data, case.sampled(np.ones(case.shape)))


def test_a_matrix_with_numpy_leaves_multiplies():
    """That is how `jax.device_get` and checkpoints give one back."""
    case, (x,) = make_case(), normal(0, (7,))
    assert_close(jax.device_get(case.csr()) @ x, case.dense() @ x)


def test_an_eager_gradient_of_fromdense_needs_no_capacity():
    grad = jax.grad(lambda d: (CSC.fromdense(d) @ np.array([2.0, 3.0])).sum())(np.eye(2))
    assert grad.tolist() == [[2, 0], [0, 3]]


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, jnp.float8_e4m3fn])
@pytest.mark.version_independent
def test_unusual_types(dtype):
    @quick_jit
    def results(s):
        added = jaxops.sparse_add_stored(s, np.zeros((), dtype))
        return s.todense(), added.sum(1), jaxops.sparse_top_k(s, 1)[0]

    dense, sums, best = results(CSR.fromdense(np.array([[1, 0, 1]]).astype(dtype)))
    assert (dense.tolist(), sums.tolist(), best.tolist()) == ([[1, 0, 1]], [2], [[1]])
    assert dense.dtype == best.dtype == dtype


def test_matrices_of_one_capacity_share_a_compilation():
    def total(dense):
        return (CSR.fromdense(dense, capacity=4) @ np.ones(2, np.float32)).tolist()

    assert total(np.eye(2, dtype=np.float32)) == [1, 1]
    with compilations() as events:
        assert total(np.ones((2, 2), np.float32)) == [2, 2]
    assert events == []


def test_too_small_a_capacity_is_never_silent():
    with pytest.raises(ValueError, match="capacity must be at least 2"):
        CSR.fromdense(np.eye(2), capacity=1)
    with pytest.raises(ValueError, match="capacity must be given"):
        jax.jit(CSR.fromdense)(np.eye(2))
    convert = checkify.checkify(lambda x: CSR.fromdense(x, capacity=1))
    error, s = quick_jit(convert)(np.eye(2))
    assert "capacity of 1" in error.get()
    assert np.isnan(s.data).all()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 3)])
@pytest.mark.version_independent
def test_empty_matrices(shape):
    @quick_jit
    def results(s):
        return (
            s.tocsc().todense(),
            jaxops.sparse_add_stored(s, 1.0).todense(),
            CSR.fromdense(s.todense(), capacity=2).todense(),
            s.sum(0),
            s.sum(1),
            jaxops.sparse_top_k(s, 2),
        )

    *matrices, columns, rows, (best, where) = results(CSR.fromdense(np.zeros(shape)))
    for found in matrices:
        assert_close(found, np.zeros(shape))
    assert (columns.tolist(), rows.tolist()) == ([0] * shape[1], [0] * shape[0])
    assert best.tolist() == [[-np.inf] * 2] * shape[0]
    assert where.tolist() == [[-1] * 2] * shape[0]


@pytest.mark.version_independent
def test_a_thousand_narrow_ones_add_up():
    s = CSR(np.ones(1000, jnp.bfloat16), [0] * 1000, [0, 1000], (1, 1))
    sums = quick_jit(lambda s: (s.todense(), s.sum(), s.sum(0), jaxops.sparse_top_k(s, 1)[0]))(s)
    assert [(x.item(), x.dtype) for x in sums] == [(1000, jnp.bfloat16)] * 4


@quick_jit
def on_stored(s, operands):
    both = s, s.tocsc()
    added = [[jaxops.sparse_add_stored(t, x).todense() for x in operands] for t in both]
    return added, [jaxops.sparse_top_k(t, 3) for t in both]


def sparse_top_k_oracle(dense, stored, k):
    candidates = np.pad(np.where(stored, dense, -np.inf), ((0, 0), (0, k)), constant_values=-np.inf)
    columns = np.argsort(-candidates, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(candidates, columns, 1)
    return best, np.where(best == -np.inf, -1, columns)


@settings(max_examples=30)
@given(SEEDS)
@pytest.mark.version_independent
def test_operations_on_stored_entries(seed):
    case = make_case(seed)
    case = case._replace(data=np.round(case.data) + np.float32(0))  # Ties, but no -0.
    operands = normal(seed, (), (7,), (5, 1), (5, 7))
    added, selections = on_stored(case.csr(), operands)
    for in_one_format in added:
        for found, x in zip(in_one_format, operands, strict=True):
            assert_close(found, case.dense() + x * case.stored())
    for found in selections:
        expected = sparse_top_k_oracle(case.dense(), case.stored(), 3)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "row",
    [
        np.array([-0.0, 0.0, -np.inf, np.nan, -np.nan, 1, np.inf, 1], np.float32),
        np.array([3, -(2**31), 2**31 - 1, 0, 3, -1, 2**24 + 1, 2**24], np.int32),
    ],
)
def test_sparse_top_k_has_the_order_of_top_k(row):
    s = CSR(row[::-1], np.arange(8)[::-1], [0, 8], (1, 8))
    found, expected = jaxops.sparse_top_k(s, 8), jax.lax.top_k(row[None], 8)
    assert [np.asarray(x).tobytes() for x in found] == [np.asarray(x).tobytes() for x in expected]


@pytest.mark.version_independent
def test_derivatives():
    case = make_case(3, junk=1)

    def function(data, bias):
        s = jaxops.sparse_add_stored(case.csr(data), bias)
        best = jnp.nan_to_num(jaxops.sparse_top_k(s, 2)[0], neginf=0)
        return jnp.concatenate([s.tocsc().todense(), best, s.sum(1)[:, None]], 1)

    def oracle(data, bias):
        dense = case.dense(data) + bias * case.stored()
        best = np.nan_to_num(sparse_top_k_oracle(dense, case.stored(), 2)[0], neginf=0)
        return np.concatenate([dense, best, dense.sum(1)[:, None]], 1)

    check_transforms(function, oracle, case.data, *normal(0, (7,)))
    check_numerical_gradient(
        lambda x: CSC.fromdense(x * case.stored(), capacity=19).todense(),
        lambda x: x * case.stored(),
        *normal(0, (5, 7)),
    )


S = ([1.0, 2.0], [0, 2], [0, 1, 2], (2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: CSR([1.0], *S[1:]), ValueError, r"data must have shape \(2,\)"),
        (lambda: CSR(S[0], [0, 3], *S[2:]), ValueError, "indices must be less than 3, got 3"),
        (lambda: CSR(S[0], np.array([0, 2**32 + 1]), *S[2:]), ValueError, "indices must fit"),
        (lambda: CSR(S[0], [0.0, 1.0], *S[2:]), TypeError, "indices must hold integers"),
        (lambda: CSR(*S[:2], [0, 2, 1], S[3]), ValueError, "indptr must be in ascending order"),
        (lambda: CSR(*S[:2], [0, 1, 3], S[3]), ValueError, "indptr must be between 0 and 2"),
        (lambda: CSR(*S[:2], [1, 1, 2], S[3]), ValueError, "indptr must start at 0"),
        (lambda: CSC(*S), ValueError, r"indptr must have shape \(4,\)"),
        (lambda: CSR(*S[:3], (2, 3, 1)), ValueError, "shape must be a pair"),
        (lambda: CSR(*S[:3], (2, 2**31)), ValueError, "columns must be at most 2147483647"),
        (lambda: CSR.from_coo(None, [2], [0], (2, 3)), ValueError, "rows must be less than 2"),
        (lambda: CSR.from_coo(None, [0], [0, 1], (2, 3)), ValueError, "cols must have shape"),
        (lambda: CSR.from_coo(None, [], [], (2, 3), capacity=2**31), ValueError, "limit of int32"),
        (lambda: CSR.from_scipy(np.eye(2)), TypeError, "matrix must be a SciPy sparse"),
        (lambda: CSR.fromdense(np.ones(2)), ValueError, r"dense must have shape \[rows, col"),
        (lambda: jax.tree.map(lambda x: x[None], CSR(*S)).todense(), ValueError, "is a stack"),
        (lambda: CSR(*S).sum(2), ValueError, "axis must be one of"),
        (lambda: jaxops.sparse_add_stored(CSR(*S), [1, 2]), ValueError, "dense must broadcast"),
        (lambda: jaxops.sparse_top_k(np.eye(2), 1), TypeError, "s must be a jaxops.CSR or CSC"),
        (lambda: jaxops.sparse_top_k(CSR(*S), -1), ValueError, "k must be at least 0"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
