"""Sparse products on each implementation: values, types, derivatives and bad structures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.experimental import checkify

import jaxops
from jaxops import CSR
from tests.support.checking import check_transforms
from tests.support.programs import quick_jit
from tests.support.sparse import SEEDS, assert_close, jitted_products, make_case, normal, products

pytestmark = pytest.mark.optimize(False)


def expected_products(case, left, right):
    dense, left, right = case.dense(), left.astype(float), right.astype(float)
    sampled = case.sampled(left @ right.T)
    return dense @ right, dense.T @ left, left.T @ dense, right.T @ dense.T, sampled, sampled


def check_products(case, left, right, implementation, tolerance=1e-5):
    results = jitted_products(case.csr(), left, right, implementation)
    for found, expected in zip(results, expected_products(case, left, right), strict=True):
        assert found.dtype == left.dtype
        assert_close(found, expected, tolerance)


def test_values(implementation):
    @settings(max_examples=30)
    @given(SEEDS)
    def check(seed):
        check_products(make_case(seed), *normal(seed, (5, 11), (7, 11)), implementation)

    check()


@pytest.mark.version_independent
def test_many_chunks_and_threads(implementation):
    case = make_case(1, (61, 199), 9001)
    check_products(case, *normal(0, (61, 37), (199, 37)), implementation, 1e-4)


def test_the_dense_side_has_the_axes_of_matmul():
    case = make_case()
    rights, lefts = normal(0, (7,), (2, 7, 3)), normal(1, (5,), (2, 3, 5))
    found = quick_jit(lambda s: [s @ b for b in rights] + [a @ s for a in lefts])(case.csr())
    expected = [case.dense() @ b for b in rights] + [a @ case.dense() for a in lefts]
    jax.tree.map(assert_close, found, expected)


@pytest.mark.version_independent(except_for="simd")
def test_derivatives(implementation):
    case = make_case(3, junk=1)

    def function(data, left, right):
        results = products(case.csr(data), left, right, implementation)
        return jnp.concatenate([results[i].ravel() for i in (0, 1, 4)])

    def oracle(data, left, right):
        results = expected_products(case._replace(data=data), left, right)
        return np.concatenate([results[i].ravel() for i in (0, 1, 4)])

    check_transforms(function, oracle, case.data, *normal(0, (5, 2), (7, 2)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0), (0, 0, 0)])
@pytest.mark.version_independent(except_for="simd")
def test_vmap_over_structures_and_dense_sides(axes, implementation):
    cases = [make_case(seed) for seed in range(3)]
    stack = jax.tree.map(lambda *xs: np.stack(xs), *(case.csr() for case in cases))
    lefts, rights = normal(0, (3, 5, 2), (3, 7, 2))
    pairs = (stack, cases[0].csr()), (lefts, lefts[0]), (rights, rights[0])
    args = [pair[axis is None] for pair, axis in zip(pairs, axes, strict=True)]
    found = quick_jit(jax.vmap(lambda *args: products(*args, implementation), axes))(*args)
    for i in range(3):
        case, left, right = (
            xs[0 if axis is None else i]
            for xs, axis in zip((cases, lefts, rights), axes, strict=True)
        )
        for results, expected in zip(found, expected_products(case, left, right), strict=True):
            assert_close(np.asarray(results)[i], expected)


def test_what_is_not_stored_meets_no_infinity_and_has_no_gradient(implementation):
    s = CSR([2.0, np.nan, np.nan], [0, -1, 1], [0, 2, 2], (2, 2))
    dense = np.array([[3.0], [np.inf]], np.float32)

    @quick_jit
    def run(s, dense):
        out, pullback = jax.vjp(
            lambda *x: jaxops.sparse_matmul(*x, implementation=implementation), s, dense
        )
        d_s, d_dense = pullback(dense)
        return out, d_s.data, d_dense

    assert [x.tolist() for x in run(s, dense)] == [[[6], [0]], [9, 0, 0], [[6], [0]]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent
def test_a_thousand_narrow_ones_add_up(dtype, implementation):
    # With more columns than entries, the scatter keeps its result narrow.
    s = CSR(np.ones(1000, dtype), [0] * 1000, [0, 1000], (1, 1001))
    results = jitted_products(
        s, np.ones((1, 1000), dtype), np.ones((1001, 1000), dtype), implementation
    )
    assert [(np.asarray(x).flat[0], x.dtype) for x in results] == [(1000, dtype)] * 6


@pytest.mark.parametrize(
    ("data", "dense", "expected"),
    [
        (None, "bfloat16", "bfloat16"),
        (None, "int32", "int32"),
        ("bool", "bool", "int32"),
        ("int32", "float16", "float16"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "int32", "bfloat16"),
    ],
)
@pytest.mark.version_independent
def test_types_promote(data, dense, expected):
    s = CSR(data and np.ones(2, data), [0, 1], [0, 2], (1, 2))
    result = s @ np.ones(2, dense)
    assert (result.tolist(), result.dtype) == ([2], expected)


def test_64_bit_values_are_exact_and_64_bit_indices_do_not_wrap():
    with jax.enable_x64():
        build = jax.jit(lambda indices: CSR([2**40 + 1, 5], indices, [0, 1, 2], (2, 1)))
        assert (build(np.array([0, -(2**32)])).T @ np.array([3, 1])).tolist() == [3 * 2**40 + 3]
        s = build(np.array([0, 2**32]))
        expected = [(2**40 + 1) * (1 + 2.0**-12), np.nan]
        np.testing.assert_array_equal(s @ np.array([1 + 2.0**-12]), expected)
        with pytest.raises(
            ValueError, match=r"implementation='simd' cannot run this sparse_matmul"
        ):
            jaxops.sparse_matmul(s, np.ones(1), implementation="simd")


@pytest.mark.parametrize(("shape", "width"), [((0, 3), 2), ((3, 0), 2), ((2, 3), 0), ((2, 3), 2)])
@pytest.mark.version_independent
def test_empty_operands(shape, width, implementation):
    s = CSR.fromdense(np.zeros(shape), capacity=0 if (*shape, width) == (2, 3, 2) else 2)
    left, right = normal(0, (shape[0], width), (shape[1], width))
    results = jitted_products(s, left, right, implementation)
    shapes = [left.shape, right.shape, right.T.shape, left.T.shape, *[(s.capacity,)] * 2]
    for found, expected in zip(results, shapes, strict=True):
        assert_close(found, np.zeros(expected))


def test_a_traced_structure_out_of_range(implementation):
    """An index past the end spoils the row that reads it. A scatter would lose the entry."""
    ones = np.ones((3, 1), np.float32)

    @quick_jit
    @checkify.checkify
    def run(indices, indptr):
        s = CSR(np.array([1, 2, 4, 8], np.float32), indices, indptr, (3, 3))
        gathered, scattered, _, _, sampled, _ = products(s, ones, ones, implementation)
        return gathered[:, 0], scattered[:, 0], sampled

    error, results = run(np.array([0, 3, 1, 2]), np.array([0, 2, 3, 4]))
    assert "indices must be less than 3" in error.get()
    jax.tree.map(
        assert_close,
        results,
        tuple(map(np.array, ([np.nan, 4, 8], [np.nan] * 3, [1, np.nan, 1, 1]))),
    )
    error, results = run(np.array([0, 0, 1, 2]), np.array([-5, 3, 1, 99]))
    assert "indptr must ascend" in error.get()
    assert all(np.isnan(x).all() for x in results)
    assert run(np.array([0, 0, 1, 99]), np.array([0, 1, 2, 3]))[0].get() is None


def test_a_bad_index_is_reported_from_under_grad_and_vmap():
    def total(x, indices):
        return (CSR(None, indices, [0, 1], (1, 2)) @ x).sum()

    checked = quick_jit(checkify.checkify(jax.vmap(jax.grad(jax.checkpoint(total)), (None, 1))))
    assert checked(np.ones(2), np.array([[0, 1], [9, 9]]))[0].get() is None
    assert "indices must be less than 2" in checked(np.ones(2), np.array([[0, 2], [0, 0]]))[0].get()

    def in_a_scan(x, batches):
        return jax.lax.scan(lambda y, indices: (y * total(x, indices), None), 1.0, batches)[0]

    error, _ = quick_jit(checkify.checkify(jax.grad(in_a_scan)))(np.ones(2), np.array([[0], [2]]))
    assert "indices must be less than 2" in error.get()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s @ s.T, TypeError, "one of a and b must be a jaxops.CSR"),
        (lambda s: jaxops.sparse_matmul([1], [1]), TypeError, "one of a and b must be"),
        (lambda s: s @ np.ones((5, 2)), ValueError, r"got \(5, 7\) and \(5, 2\)"),
        (lambda s: np.ones((2, 7)) @ s, ValueError, r"got \(2, 7\) and \(5, 7\)"),
        (lambda s: s @ 2.0, ValueError, "b must have shape"),
        (lambda s: jax.tree.map(lambda x: x[None], s) @ np.ones(7), ValueError, "a is a stack"),
        (lambda s: jaxops.sparse_matmul(s, [1], implementation="c"), ValueError, "implementation"),
        (lambda s: jaxops.sampled_matmul([[1]], [[1]], s), ValueError, r"a must have shape \(5, 1"),
        (lambda s: jaxops.sampled_matmul([[1]] * 5, [[1]], s), ValueError, "b must have shape"),
        (lambda s: jaxops.sampled_matmul([[1]], [[1]], [[1]]), TypeError, "pattern must be a"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(make_case().csr())
