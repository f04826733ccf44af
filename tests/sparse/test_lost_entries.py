"""An entry that does not fit is an error if it can be seen, and else NaN in every result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxops
from jaxops import CSC, CSR
from tests.support.programs import compilations, quick_jit
from tests.support.sparse import assert_close, products

pytestmark = pytest.mark.optimize(False)

ONES = np.ones((3, 2), np.float32)
# Each builds a 3 x 3 matrix from a number of entries. It holds two, and loses the third.
BUILDERS = {
    "integers": lambda n: CSR.fromdense(jnp.diag(jnp.arange(3) < n).astype(int), capacity=2),
    "floats": lambda n: CSC.fromdense(jnp.diag(jnp.arange(3) < n).astype(float), capacity=2),
    "a row": lambda n: CSR.from_coo(None, jnp.array([0, n]), [0, 1], (3, 3), capacity=3),
    "a column": lambda n: CSR.from_coo([1.0, 1.0], [0, 1], jnp.array([0, n]), (3, 3)),
    "the last offset": lambda n: CSR(None, [0, 1], jnp.array([0, 1, 2, n]), (3, 3)),
    "a falling offset": lambda n: CSR(None, [0, 1], jnp.array([0, n - 1, 1, 2]), (3, 3)),
    "the first offset": lambda n: CSR(None, [0, 1], jnp.array([n - 2, 1, 2, 2]), (3, 3)),
}


def uses(s, implementation):
    def total(dense):
        return jaxops.sparse_matmul(s, dense, implementation=implementation).sum()

    added = jaxops.sparse_add_stored(s, 1.0)
    probs = 0.5 * jnp.ones(s.shape)
    return (
        *products(s, ONES, ONES, implementation),
        jax.grad(total)(ONES),
        added.data,
        [jaxops.softmax(s, axis, implementation=implementation).data for axis in (0, 1)],
        [x.data for x in (s * 0.5, s / ONES[:, :1], s.astype("bfloat16"))],
        added.todense(),
        [added.sum(axis) for axis in (None, 0, 1)],
        jaxops.sparse_top_k(added, 1)[0],
        s.tocsc().tocsr() @ ONES,
        CSR.from_coo(*s.to_coo(), s.shape) @ ONES,
        dataclasses.replace(s, data=jnp.ones(s.capacity)) @ ONES,
        jaxops.multi_label_cross_entropy(probs, s),
        jax.grad(lambda probs: jaxops.multi_label_cross_entropy(probs, s).sum())(probs),
    )


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.version_independent(except_for="integers")
def test_every_float_from_a_matrix_that_lost_an_entry_is_nan(build, implementation):
    run = quick_jit(lambda n: jax.tree.leaves(uses(build(n), implementation)))
    assert not any(np.isnan(x).any() for x in run(2))
    assert [i for i, x in enumerate(run(3)) if not np.isnan(x).all()] == []


def test_under_vmap_only_that_matrix_is_spoiled(implementation):
    def run(n):
        return jax.tree.leaves(uses(BUILDERS["a row"](n), implementation))

    found, expected = quick_jit(jax.vmap(run))(np.array([3, 2, 3])), quick_jit(run)(2)
    for x, y in zip(found, expected, strict=True):
        assert np.isnan(x[::2]).all()
        assert_close(x[1], y)


def test_an_index_past_the_end_spoils_whatever_would_drop_it():
    @quick_jit
    def run(indices):
        s = CSR(None, indices, [0, 1, 2, 2], (3, 3))
        return s.T @ ONES, s.todense(), s.sum(1), s.tocsc() @ ONES, jaxops.sparse_top_k(s, 1)[0]

    assert all(np.isnan(x).all() for x in run(np.array([0, 3, 0])))
    assert not any(np.isnan(x).any() for x in run(np.array([0, 2, 3])))  # That entry is spare.


def test_the_indices_of_such_a_matrix_read_nan_as_ids():
    assert np.isnan(jaxops.embedding_bag(ONES, quick_jit(BUILDERS["integers"])(3).indices)).all()


INTEGER_USES = [
    CSR.todense,
    CSR.sum,
    lambda s: s.to_coo()[0],
    lambda s: (2 * s).data,
    lambda s: s.astype(int).data,
    lambda s: s @ np.ones(3, np.int32),
    lambda s: jaxops.sparse_top_k(s, 1)[0],
    lambda s: jaxops.sparse_add_stored(s, 1).data,
    lambda s: jaxops.sampled_matmul(*[np.ones((3, 3), np.int32)] * 2, s).data,
]


@pytest.mark.parametrize("use", INTEGER_USES)
@pytest.mark.version_independent
def test_an_integer_result_is_an_error_or_the_lowest_integer(use):
    s = quick_jit(BUILDERS["integers"])(3)
    assert (quick_jit(use)(s) == -(2**31)).all()
    with pytest.raises(ValueError, match="lost entries"):
        use(s)


def test_such_a_matrix_says_so_and_does_not_reach_scipy():
    s = quick_jit(BUILDERS["floats"])(3)
    assert repr(s) == "CSC(3 x 3, float32, lost entries, capacity=2)"
    with pytest.raises(ValueError, match="lost entries"):
        s.to_scipy()


def scatter_add(ids):
    return jaxops.embedding_scatter_add(ONES, ids, ONES)


def update_rows(ids):
    return jaxops.update_rows(optax.sgd(1.0), ONES, optax.sgd(1.0).init(ONES), ids, ONES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: CSR.from_coo(np.ones(3), i, i, (3, 4)), "rows must be less than 3, got 3"),
        (lambda i: CSC.from_coo(None, i, i, (4, 3)), "cols must be less than 3, got 3"),
        (lambda i: CSR(None, i, [0, 3], (1, 3)), "indices must be less than 3, got 3"),
        (lambda i: CSR(None, [0, 0, 0], i, (2, 3)), "indptr must start at 0, got 1"),
        (lambda i: jaxops.sequence_softmax(ONES[0], i), "offsets must be between 0 and 2, got 3"),
        (scatter_add, "ids must be less than 3, got 3"),
        (update_rows, "ids must be less than 3, got 3"),
        (lambda i: jaxops.embedding_lookup(ONES > 0, i), "ids must be less than 3, got 3"),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
@pytest.mark.version_independent
def test_a_concrete_jax_array_is_checked(call, message, dtype):
    ids = jnp.array([1, 2, 3], dtype)
    with pytest.raises(ValueError, match=message):
        call(ids)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: call(ids))


def test_a_bad_id_in_a_bag_of_integers_marks_its_own_row():
    found = jaxops.embedding_bag(np.array([5, 7]), jnp.array([[0, 2], [1, -1]]))
    assert found.tolist() == [-(2**31), 7]


def test_spare_entries_are_padding_ids():
    dense = np.float32([[0, 0, 1], [0, 1, 0]])
    triplets = np.ones(3), np.array([1, -1, 0]), np.array([1, 0, 2])
    for s in (
        CSR.from_coo(*triplets, dense.shape, capacity=4),
        CSR.from_coo(*map(jnp.asarray, triplets), dense.shape, capacity=4),
        CSR.fromdense(dense, capacity=4),
        CSR.fromdense(jnp.asarray(dense), capacity=4),
        quick_jit(lambda x: CSR.fromdense(x, capacity=4))(dense),
        CSR.from_scipy(scipy.sparse.coo_array(dense), capacity=4),
        CSC.fromdense(dense, capacity=4).tocsr(),
    ):
        found = s.data.tolist(), s.indices.tolist(), s.indptr.tolist()
        assert found == ([1, 1, 0, 0], [2, 1, -1, -1], [0, 1, 2])

    tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
    table, _ = jaxops.update_rows(tx, ONES, tx.init(ONES), s.indices, np.zeros((4, 2)))
    assert table[:, 0].tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("cls", [CSR, CSC])
def test_host_data_is_built_with_no_compilation_and_is_copied(cls):
    random = np.random.default_rng(0)
    with compilations() as events:
        for entries in 0, 11, 23:
            rows, cols = random.integers(0, 9, (2, entries))
            theirs = scipy.sparse.coo_array((random.normal(size=entries), (rows, cols)), (9, 9))
            own = theirs.asformat(cls.__name__.lower()).astype(np.float32)
            expected = theirs.toarray()
            matrices = (
                cls.from_coo(theirs.data, rows, cols, (9, 9), capacity=40),
                cls.from_coo(theirs.data.tolist(), rows.tolist(), cols.tolist(), (9, 9)),
                cls.from_scipy(theirs, capacity=40),
                cls.fromdense(expected),
                cls(own.data, own.indices, own.indptr, (9, 9)),
            )
            own.data[:], own.indices[:] = 0, 0
            for s in matrices:
                assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(s))
                arrays = jax.device_get((s.data, s.indices, s.indptr))
                assert_close(type(own)(arrays, (9, 9)).toarray(), expected)
    assert events == []
