"""Table look-ups, bags and scatter-adds on each implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.experimental import checkify

import jaxops
from tests.support.checking import check_transforms
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit
from tests.support.sparse import SEEDS, assert_close, normal

pytestmark = pytest.mark.optimize(False)


def table_ops(table, ids, weights, rows, implementation):
    bag = functools.partial(jaxops.embedding_bag, table, ids, implementation=implementation)
    return (
        jaxops.embedding_lookup(table, ids),
        bag(),
        bag(weights=weights, combiner="mean"),
        jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation),
    )


def expected_table_ops(table, ids, weights, rows):
    real, axis = ids >= 0, ids.ndim - 1

    def per_row(x):
        return x.reshape(x.shape + (1,) * (table.ndim - 1))

    found = np.where(per_row(real), table[np.maximum(ids, 0)], 0).astype(float)
    weighted = found * per_row(np.where(real, weights, 0))
    updated = table.astype(float)
    np.add.at(updated, ids[real], rows[real])
    mean = weighted.sum(axis) / per_row(np.maximum(real.sum(-1), 1))
    return found, found.sum(axis), mean, updated


jitted_table_ops = quick_jit(table_ops, static_argnums=4)


@pytest.mark.parametrize(("row", "shape"), [((11,), (6, 3)), ((), (4,)), ((2, 3), (2, 3, 1))])
@pytest.mark.version_independent(except_for="shape0")
def test_values(row, shape, implementation):
    @settings(max_examples=20)
    @given(SEEDS)
    def check(seed):
        table, weights, rows = normal(seed, (7, *row), shape, (*shape, *row))
        ids = np.random.default_rng(seed).integers(-4, 7, shape)
        weights[ids < 0] = rows[ids < 0] = np.nan
        found = jitted_table_ops(table, ids, weights, rows, implementation)
        jax.tree.map(assert_close, found, expected_table_ops(table, ids, weights, rows))

    check()


@pytest.mark.version_independent(except_for="simd")
def test_derivatives(implementation):
    ids = np.array([[3, -1, 3], [-1, -2, -1], [0, 4, 3]])

    def function(table, weights, rows):
        results = table_ops(table, ids, weights, rows, implementation)
        return jnp.concatenate([x.ravel() for x in results])

    def oracle(table, weights, rows):
        return np.concatenate([x.ravel() for x in expected_table_ops(table, ids, weights, rows)])

    check_transforms(function, oracle, *normal(0, (5, 2), (3, 3), (3, 3, 2)))


@pytest.mark.version_independent
def test_onnx_gather():
    for case in onnx_cases("Gather"):
        (data, indices), axis = case.inputs, case.attributes["axis"]
        # ONNX counts a negative index from the end, where for us it is padding.
        rows = jaxops.embedding_lookup(np.moveaxis(data, axis, 0), indices % data.shape[axis])
        id_axes = np.arange(indices.ndim)
        np.testing.assert_array_equal(np.moveaxis(rows, id_axes, id_axes + axis), case.outputs[0])


def test_a_traced_id_past_the_end_reads_nan_and_updates_nothing(implementation):
    table, ones = np.array([[1.0], [2.0]], np.float32), np.ones((2, 2), np.float32)

    @quick_jit
    def run(ids):
        def function(table, rows):
            return table_ops(table, ids, ones, rows, implementation)

        results, pullback = jax.vjp(function, table, ones[..., None])
        grads = pullback(jax.tree.map(jnp.ones_like, results))
        return [x.ravel() for x in (*results, *grads)]

    expected = [[1, np.nan, 2, 0], [np.nan, 2], [np.nan, 2], [2, 3], [3.5, 4], [1, 0, 1, 0]]
    for past_the_end in 2, 2**31 - 1:
        found = run(np.array([[0, past_the_end], [1, -(2**31)]]))
        jax.tree.map(assert_close, found, list(map(np.array, expected)))


@pytest.mark.parametrize(
    "call",
    [
        jaxops.embedding_lookup,
        jaxops.embedding_bag,
        lambda table, ids: jaxops.embedding_scatter_add(table, ids, table),
    ],
)
def test_ids_past_the_end_are_reported(call):
    table = np.ones(2, np.float32)
    checked = quick_jit(checkify.checkify(call))
    assert checked(table, np.array([1, -1]))[0].get() is None
    assert "ids must be less than 2" in checked(table, np.array([1, 2]))[0].get()
    by_index = quick_jit(checkify.checkify(call, checkify.index_checks))
    assert by_index(table, np.array([1, -1]))[0].get() is None
    assert "index 2 is out of bounds" in by_index(table, np.array([1, 2]))[0].get()
    for host in [1, 2], np.array([1, 2**32 + 1]), [1, 2**70]:
        with pytest.raises(ValueError, match=f"ids must be less than 2, got {host[1]}"):
            call(table, host)


def test_look_up_keeps_the_bits_and_fills_as_told():
    floats = np.array([-0.0, 1e-45], np.float32)
    assert np.asarray(jaxops.embedding_lookup(floats, [1, 0])).tobytes() == floats[::-1].tobytes()
    integers, ids = np.array([2**24 + 1, 5], np.int32), jnp.array([0, -1, 2])
    assert jaxops.embedding_lookup(integers, ids).tolist() == [2**24 + 1, 0, -(2**31)]
    skipping = checkify.checkify(functools.partial(jaxops.embedding_lookup, fill_value=0))
    error, found = quick_jit(skipping)(integers, ids)
    assert (error.get(), found.tolist()) == (None, [2**24 + 1, 0, 0])


def test_a_valid_look_up_passes_every_check():
    checked = quick_jit(checkify.checkify(jaxops.embedding_lookup, checkify.all_checks))
    assert checked(np.ones(2, np.int32), np.array([1, 0]))[0].get() is None


def test_wide_ids_do_not_wrap():
    table = np.array([1.0, 2.0])
    assert np.isnan(jaxops.embedding_lookup(table, jnp.array(2**32 - 1, jnp.uint32)))
    with jax.enable_x64():
        found = jaxops.embedding_lookup(table, jnp.array([2**32 + 1, -(2**32) + 1, 1]))
        np.testing.assert_array_equal(found, [np.nan, 0, 2])


@pytest.mark.parametrize("table_rows", [3, 5000])
@pytest.mark.version_independent
def test_narrow_sums_are_rounded_once(table_rows, implementation):
    """The larger table stays narrow, and its sums cross from chunk to chunk."""
    ids = np.tile([2, 0, -1], (1, 1000))
    table, rows = np.ones((table_rows, 67), jnp.bfloat16), np.ones((1, 3000, 67), jnp.bfloat16)

    @quick_jit
    def run(table, rows):
        _, bag, _, updated = table_ops(table, ids, None, rows, implementation)
        look_up = jax.vjp(lambda table: jaxops.embedding_lookup(table, ids), table)[1]
        pool = functools.partial(jaxops.embedding_bag, ids=ids, implementation=implementation)
        return bag, updated, *look_up(rows), *jax.vjp(pool, table)[1](rows[:, 0])

    bag, updated, *grads = results = run(table, rows)
    assert {x.dtype.name for x in results} == {"bfloat16"}
    counts = np.zeros(table.shape)
    counts[[0, 2]] = 1000
    np.testing.assert_array_equal(bag, np.full((1, 67), 2000))
    np.testing.assert_array_equal(updated, (counts + 1).astype(jnp.bfloat16))
    np.testing.assert_array_equal(grads, [counts] * 2)


def test_integer_tables_are_exact_and_their_mean_is_a_float():
    table, ids = np.array([2**24 + 1, 2], np.int32), np.array([0, 1, 1])
    _, total, mean, updated = jitted_table_ops(table, ids, None, np.array([1, 2, 3]), None)
    assert (total.item(), updated.tolist()) == (2**24 + 5, [2**24 + 2, 7])
    assert mean.dtype == np.float32
    assert jaxops.embedding_bag(np.full(2, 200, np.uint8), ids).item() == 600


@pytest.mark.parametrize(
    ("table", "ids"), [((0, 2), (2, 3)), ((3, 0), (2, 3)), ((3, 2), (2, 0)), ((3, 2), (0, 2))]
)
@pytest.mark.version_independent
def test_empty_axes(table, ids, implementation):
    ones = (
        np.ones(table, np.float32),
        np.ones(ids, np.float32),
        np.ones((*ids, table[1]), np.float32),
    )

    def run(table, weights, rows):
        return table_ops(table, np.full(ids, -1), weights, rows, implementation)

    @quick_jit
    def with_gradients(*args):
        results, pullback = jax.vjp(run, *args)
        return results, pullback(results)

    rows, bags = np.zeros((*ids, table[1])), np.zeros((ids[0], table[1]))
    expected = (rows, bags, bags, ones[0]), (ones[0], np.zeros(ids), rows)
    jax.tree.map(assert_close, with_gradients(*ones), expected)


def huge(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: jaxops.embedding_lookup(1.0, [0]), ValueError, "table must have shape"),
        (lambda t: jaxops.embedding_lookup(t, [0.0]), TypeError, "ids must hold integers"),
        (lambda t: jaxops.embedding_lookup(t, [True]), TypeError, "ids must hold integers"),
        (lambda t: jaxops.embedding_lookup(t, [-(2**32)]), ValueError, "ids must fit int32"),
        (lambda t: jaxops.embedding_lookup(t, [2**31], fill_value=0), ValueError, "must fit int32"),
        (lambda t: jaxops.embedding_lookup(t, [0], fill_value=[0]), ValueError, "fill_value must"),
        (lambda t: jaxops.embedding_lookup([1], 0, fill_value=np.nan), ValueError, "must fit int"),
        (lambda t: jaxops.embedding_bag(t, 0), ValueError, r"ids must have shape \[\*batch, L\]"),
        (lambda t: jaxops.embedding_bag(t, [[0, 1], [0]]), TypeError, "ids must be an array"),
        (lambda t: jaxops.embedding_bag(t, [0], weights=[1, 2]), ValueError, "weights must have"),
        (lambda t: jaxops.embedding_bag(t, [0], combiner="max"), ValueError, "combiner must be"),
        (lambda t: jaxops.embedding_scatter_add(t, [0], [1]), ValueError, "rows must have shape"),
        (
            lambda t: jax.eval_shape(jaxops.embedding_lookup, huge(2**31, 1), np.array(0)),
            ValueError,
            "rows in table must be at most 2147483647",
        ),
        (
            lambda t: jax.eval_shape(jaxops.embedding_bag, t, huge(2**16, 2**15, dtype=np.int32)),
            ValueError,
            "number of ids must be at most 2147483647",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 2), np.float32))


@pytest.mark.parametrize("row", [(), (8,), (2, 4)])
@pytest.mark.usefixtures("simd")
def test_a_16_bit_table_of_any_rank_is_updated_in_place(row):
    table = jnp.arange(4096 * np.prod(row, dtype=int)).reshape(4096, *row) % 16
    ids, rows = jnp.array([[7, -1], [4096, 7]]), jnp.ones((2, 2, *row), jnp.bfloat16)
    step = jax.jit(jaxops.embedding_scatter_add, donate_argnums=0)
    compiled = step.lower(table.astype(rows.dtype), ids, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(table)
    np.testing.assert_array_equal(compiled(table.astype(rows.dtype), ids, rows), table.at[7].add(2))

    def transformed(implementation, ids):
        def add(table, rows):
            return jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation)

        args = table.astype(rows.dtype), rows
        result, pullback = jax.vjp(add, *args)
        mapped = jax.vmap(add, (None, 0))(args[0], jnp.stack([rows, 2 * rows]))
        return mapped, pullback(result), jax.linear_transpose(add, *args)(result)

    ours, plain = (jax.jit(transformed, static_argnums=0)(name, ids) for name in (None, "xla"))
    jax.tree.map(np.testing.assert_array_equal, ours, plain)
    mapped = jax.jit(jax.vmap(jaxops.embedding_scatter_add, (None, 0, 0)))
    assert "stablehlo.while" not in mapped.lower(table.astype(rows.dtype), ids, rows).as_text()
