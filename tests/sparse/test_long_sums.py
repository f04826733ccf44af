"""Sums of millions of equal terms, which a running float32 sum gets wrong by percents."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._ops.sparse import summation
from tests.support.programs import quick_jit

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

TERM = np.float32(0.1)
N = 10**6


def assert_right(found, expected):
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=1e-4)


def long_row(n=N):
    """Row 1 has `n` entries in column 2, between two short rows."""
    indices = np.pad(np.full(n, 2, np.int32), (3, 2))
    return jaxops.CSR(np.full(n + 5, TERM), indices, np.int32([0, 3, n + 3, n + 5]), (3, 3))


def dense_of_long_row(n=N):
    return np.array([[3, 0, 0], [0, 0, n], [2, 0, 0]]) * 0.1


@pytest.mark.optimize(True)
@pytest.mark.parametrize(("n", "width"), [(10**7, 1), (N, 9)])
def test_a_long_row_and_a_long_column(n, width, implementation):
    x, dense = np.ones((3, width), np.float32), dense_of_long_row(n)
    multiply = functools.partial(jaxops.sparse_matmul, long_row(n), implementation=implementation)
    product, pullback = jax.vjp(multiply, x)
    assert_right(product, dense @ x)
    assert_right(pullback(x)[0], dense.T @ x)


def test_a_hot_id_in_each_operation_on_a_table(implementation):
    ids, tx = np.int32([1, 1, 0, 1, -1] * (N // 5)), optax.sgd(-1.0)
    options = {"implementation": implementation}

    @quick_jit
    def run(table, ids, rows):
        return (
            jaxops.embedding_scatter_add(table, ids, rows, **options),
            jaxops.update_rows(tx, table, tx.init(table), ids, rows, **options)[0],
            table + jax.vjp(lambda table: jaxops.embedding_lookup(table, ids), table)[1](rows)[0],
        ), jaxops.embedding_bag(table * TERM, ids, combiner="mean", **options)

    with jax.numpy_dtype_promotion("strict"):
        tables, mean = run(np.full((3, 2), 1000, np.float32), ids, np.full((N, 2), TERM))
    for table in tables:
        assert_right(table, 1000 + np.array([[0.02], [0.06], [0]]) * N)
    assert_right(mean, 100)


def test_a_hot_row_of_a_16_bit_table_is_rounded_once(implementation):
    table, rows = np.zeros(N + 1, np.float16), np.full(N, 0.03, np.float16)
    found = jaxops.embedding_scatter_add(
        table, np.ones(N, int), rows, implementation=implementation
    )
    assert found[:3].tolist() == [0, np.float16(N * float(rows[0])), 0]


def test_many_hot_ids_at_fixed_strides_among_rare_ones(implementation):
    n = 2**22
    ids = np.where(np.arange(n) % 256 < 64, np.arange(n) % 64, np.arange(n) // 8)
    add = functools.partial(jaxops.embedding_scatter_add, implementation=implementation)
    found = add(np.zeros(n // 8, np.float32), ids, np.full(n, TERM))
    assert_right(found, np.bincount(ids) * 0.1)


def test_every_term_reaches_its_own_row(implementation):
    """Small integers add up exactly in any order."""
    random = np.random.default_rng(0)
    ids = np.minimum(random.zipf(1.3, 60_000), 302).astype(np.int32) - 2  # From -1 to 300.
    table, rows = (random.integers(-9, 9, (n, 3)).astype(np.float32) for n in (300, ids.size))
    rows[(ids < 0) | (ids == 300)] = np.nan
    add = quick_jit(functools.partial(jaxops.embedding_scatter_add, implementation=implementation))
    found = add(table, ids, rows)
    real = (ids >= 0) & (ids < 300)
    expected = table.copy()  # JAX may still be reading the table's own memory.
    np.add.at(expected, ids[real], rows[real])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.optimize(True)
def test_a_sampled_product_with_a_long_inner_axis(implementation):
    n, pattern = N + 3, jaxops.CSR.fromdense(np.ones((1, 2)))
    a, b = np.full((1, n), TERM), np.ones((n, 2), np.float32)
    assert_right(jaxops.sampled_matmul(a, b, pattern, implementation=implementation).data, n * 0.1)


def test_the_methods_and_the_operations_on_stored_entries():
    @quick_jit
    def run(s):
        def total(bias):
            return TERM * jaxops.sparse_add_stored(column, bias).data.sum()

        column = jaxops.CSR(None, jnp.ones(N, int), jnp.arange(N + 1), (N, 2))
        largest = jaxops.sparse_top_k(s, 1)[0]
        return s.todense(), s.sum(0), s.sum(1), s.sum(), largest, jax.grad(total)(jnp.zeros(2))

    dense = dense_of_long_row()
    sums = dense.sum(0), dense.sum(1), dense.sum()
    expected = dense, *sums, dense.max(1, keepdims=True), [0, N * 0.1]
    for pair in zip(run(long_row()), expected, strict=True):
        assert_right(*pair)


def test_a_sum_under_each_transform():
    s, expected = long_row(N // 10), dense_of_long_row(N // 10).sum(0)

    @quick_jit
    def run(s):
        def sums(data, indices=s.indices):
            return jaxops.CSR(data, indices, s.indptr, s.shape).sum(0)

        mapped = jax.vmap(sums, (None, 0))(s.data, jnp.stack([s.indices, 2 - s.indices]))
        gradient = jax.grad(lambda data: sums(data) @ jnp.arange(3.0))(s.data)
        return mapped, jax.jvp(sums, (s.data,), (s.data,))[1], gradient

    mapped, tangent, gradient = run(s)
    assert_right(mapped, [expected, expected[::-1]])
    assert_right(tangent, expected)
    np.testing.assert_array_equal(gradient, s.indices)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_hot_id_in_one_shard_of_a_batch(axis_type):
    n, mesh = 2**17, jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    ids = np.concatenate([np.zeros(n, np.int32), np.arange(n, dtype=np.int32) % 1024])

    def local(ids, values):
        return jaxops.CSR(values, ids, jnp.array([0, n]), (1, 1024)).sum(0)

    @quick_jit
    def run(table, ids, rows):
        own = jax.shard_map(local, in_specs=jax.P("data"), out_specs=jax.P("data"))(ids, rows)
        return jaxops.embedding_scatter_add(table, ids, rows), own

    with jax.set_mesh(mesh):
        batch = jax.device_put((ids, np.full(2 * n, TERM)), jax.P("data"))
        table, own = jax.device_get(run(jnp.zeros(1024), *batch))
    assert_right(table, np.bincount(ids) * 0.1)
    assert_right(own.reshape(2, -1).sum(0), np.bincount(ids) * 0.1)


def test_an_export_with_symbolic_sizes():
    def run(s):
        return s.todense(), s @ jnp.ones(3), jaxops.sequence_softmax(s.data, s.indptr)[3]

    s, dense = long_row(N // 10), dense_of_long_row(N // 10)
    sizes = jaxops.CSR._of(s.shape, ("capacity", "capacity", "rows + 1"))
    exported = jax.export.export(jax.jit(run))(*jax.export.symbolic_args_specs((s,), (sizes,)))
    for pair in zip(exported.call(s), (dense, dense.sum(1), 10 / N), strict=True):
        assert_right(*pair)


def test_a_long_sum_with_jit_disabled():
    with jax.disable_jit():
        found = summation.scatter_add(jnp.zeros(2), jnp.ones(20_000, int), jnp.full(20_000, TERM))
    assert_right(found, [0, 2000])


def test_what_other_devices_run(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    ids = np.where(np.arange(N) % 2, 7, np.arange(N, dtype=np.int32) // 4)
    add = quick_jit(lambda *args: summation.scatter_add(*args))
    found = add(np.ones(N // 8, np.float32), ids, np.full(N, TERM))
    assert_right(found, 1 + np.bincount(ids)[: N // 8] * 0.1)


@pytest.mark.optimize(True)
def test_a_large_batch_is_added_in_place_with_little_more_than_its_ids():
    table, rows = (jax.ShapeDtypeStruct((n, 32), np.float32) for n in (N, N // 10))
    add = functools.partial(jaxops.embedding_scatter_add, implementation="xla")
    ids = np.zeros(N // 10, np.int32)
    compiled = jax.jit(add, donate_argnums=0).lower(table, ids, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * ids.nbytes


@pytest.mark.optimize(True)
@pytest.mark.parametrize("n", [N, 10**7])
def test_the_softmax_of_a_long_sequence_and_its_gradient(n, implementation):
    """After two short sequences, a score of weight 1 leads `n` of weight 0.1."""
    x, offsets = np.full(n + 6, np.log(TERM)), [0, 2, 5, n + 6]
    x[5] = 0
    softmax = functools.partial(jaxops.sequence_softmax, implementation=implementation)
    y, pullback = jax.vjp(lambda x: softmax(x, offsets), x)
    first = 1 / (1 + 0.1 * n)
    assert_right(np.asarray(y)[[0, 4, 5, -1]], [1 / 2, 1 / 3, first, 0.1 * first])
    assert_right(np.asarray(pullback(np.float32(x < 0))[0])[5], -first * (1 - first))
