"""The softmax of a sparse matrix against a float64 loop over its rows and columns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import CSR
from tests.support.programs import quick_jit
from tests.support.sparse import assert_close, make_case, normal, softmax_with_gradient

pytestmark = pytest.mark.optimize(False)


def weights(data, s, axis=-1, implementation=None):
    s = type(s)(data, s.indices, s.indptr, s.shape)
    return jaxops.softmax(s, axis, implementation=implementation).data


def each_way(s, dy, implementation):
    """Along the columns and the rows of a CSR, and the same for a CSC. Each has its gradient."""
    results = []
    for matrix, axis in (s, 0), (s, -1), (s.T, 1), (s.T, -2):
        run = functools.partial(weights, s=matrix, axis=axis, implementation=implementation)
        y, pullback = jax.vjp(run, s.data)
        results.append((y, *pullback(dy)))
    return results


jitted_each_way = quick_jit(each_way, static_argnums=2)


def expected_each_way(case, dy):
    return [softmax_with_gradient(case, axis, dy) for axis in (0, 1, 0, 1)]


def test_only_real_entries_take_part(implementation):
    for seed in range(20):
        case = make_case(seed)
        dy = np.where(np.isnan(case.data), np.nan, *normal(seed, 19))
        found = jitted_each_way(case.csr(), dy, implementation)
        jax.tree.map(assert_close, found, expected_each_way(case, dy))


def test_padding_inside_the_rows_of_a_sampled_product():
    graph = CSR(None, [0, -1, -1, 0, 1, -1, -1], [0, 3, 6, 7], (3, 2))
    found = jaxops.softmax(jaxops.sampled_matmul(np.zeros((3, 4)), np.ones((4, 2)), graph))
    assert isinstance(found, CSR)
    assert found.data.tolist() == [1, 0, 0, 0.5, 0.5, 0, 0]
    assert jaxops.softmax(graph.T, 0).data.tolist() == found.data.tolist()


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.version_independent
def test_infinities_and_nan_act_as_in_a_masked_dense_row(by_rows, implementation):
    inf, nan = np.inf, np.nan
    x = np.float32([[-inf, 1, 0], [-inf, -inf, 0], [inf, 1, 0], [nan, 1, 0], [3e38, -3e38, 0]])
    indices = np.tile([0, 1, -1], 5)
    s = CSR(x.ravel(), indices, np.arange(6) * 3, x.shape)
    found = jaxops.softmax(s if by_rows else s.tocsc(), implementation=implementation)
    assert_close(found.todense(), jaxops.softmax(x, where=[True, True, False]), 0)
    assert (np.asarray(found.data)[np.asarray(found.indices) < 0] == 0).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "bool", "float64"])
@pytest.mark.version_independent
def test_types(dtype):
    case = make_case(1, junk=0)
    case = case._replace(data=(3 * case.data).astype(dtype))
    with jax.enable_x64(dtype == "float64"):
        found = jaxops.softmax(case.csr())
        assert found.dtype == jaxops.softmax(case.data).dtype
    expected = softmax_with_gradient(case, 1, case.data)[0].astype(found.dtype)
    assert_close(found.data, expected.astype(float), 1e-14 if dtype == "float64" else 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_forward_mode_and_second_derivatives(axis, implementation):
    case = make_case(2)
    real, *where = case.entries
    together = np.zeros((19, 19), bool)
    together[np.ix_(real, real)] = where[1 - axis][:, None] == where[1 - axis]

    def dense(data):
        return jnp.diag(jaxops.softmax(jnp.tile(data, (19, 1)), where=together))

    def derivatives(function):
        return jax.jacfwd(function)(case.data), jax.hessian(lambda x: function(x) ** 2)(case.data)

    sparse = functools.partial(weights, s=case.csr(), axis=axis, implementation=implementation)
    jax.tree.map(assert_close, *quick_jit(lambda: (derivatives(sparse), derivatives(dense)))())


def test_vmap_over_matrices_and_over_heads(implementation):
    cases = [make_case(seed) for seed in range(3)]
    stack = jax.tree.map(lambda *xs: np.stack(xs), *(case.csr() for case in cases))
    data, dy = normal(0, (3, 19, 2), (19,))

    def head(s, data):
        return each_way(CSR(data, s.indices, s.indptr, s.shape), dy, implementation)

    found = quick_jit(jax.vmap(jax.vmap(head, (None, 1))))(stack, data)
    for i, j in np.ndindex(3, 2):
        expected = expected_each_way(cases[i]._replace(data=data[i, :, j]), dy)
        assert_close(np.asarray(found)[:, :, i, j], expected)


@pytest.mark.parametrize(("shape", "capacity"), [((0, 3), 2), ((3, 0), 2), ((2, 3), 0)])
@pytest.mark.version_independent
def test_an_empty_matrix(shape, capacity):
    s = CSR(np.full(capacity, np.nan), np.full(capacity, -1), [0] * (shape[0] + 1), shape)
    assert_close(np.asarray(jitted_each_way(s, s.data, None)), np.zeros((4, 2, capacity)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.version_independent
def test_a_long_row_does_not_drift(axis, implementation):
    size = 1_000_000
    data = np.tile(np.float32([0, -0.3]), size // 2)
    s = CSR(data, np.zeros(size, int), [0, size], (1, 1))
    found = jaxops.softmax(s, axis, implementation=implementation).data
    assert np.asarray(found, float).sum() == pytest.approx(1, abs=1e-4)


def test_a_bad_index_spoils_the_result_and_the_gradient_and_is_reported(implementation):
    def run(indices):
        s = CSR(jnp.ones(3), indices, [0, 1, 2], (2, 2))
        return each_way(s, s.data, implementation)

    error, found = quick_jit(checkify.checkify(run))(np.array([0, 2, 0]))
    assert np.isnan(found).all()
    assert "indices must be less than 2" in error.get()


def test_explain_and_export(simd):
    case = make_case(3)
    run = jax.jit(lambda data, s: jax.vjp(lambda data: weights(data, s), data)[1](data)[0])
    assert [c[:2] for c in jaxops.explain(run, case.data, case.csr())] == [("softmax", "simd")]
    assert "scatter" not in run.lower(case.data, case.csr()).as_text()
    open_sizes = "capacity", CSR._of(case.shape, ("capacity", "capacity", "rows + 1"))
    for specs in jax.export.symbolic_args_specs((case.data, case.csr()), open_sizes), None:
        exported = jax.export.export(run)(*specs or (case.data, case.csr()))
        found = quick_jit(exported.call)(case.data, case.csr())
        assert_close(found, softmax_with_gradient(case, 1, case.data)[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: jaxops.softmax(s, 2), "axis must be one of 0, 1, -1, -2, got"),
        (lambda s: jaxops.softmax(s, where=True), "where must be None for a sparse x"),
        (lambda s: jaxops.softmax(jax.tree.map(lambda x: x[None], s)), "x is a stack"),
        (lambda s: jaxops.softmax(s, implementation="pallas"), "implementation must be one of"),
        (lambda s: jaxops.softmax(s.data, implementation="simd"), "only a sparse x has a kernel"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_case().csr())
