"""The sparse kernels, through the public operations.

The numbers are small integers, so that sums are exact in any order. The interpreter's loads and
stores fail if they are out of bounds or misaligned.
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels.sparse import tiles
from tests.support import tables

ON_GPU = jax.default_backend() == "gpu"
INT32 = np.iinfo(np.int32)


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(-2, 3, shape, np.int8).astype(jnp.dtype(dtype))


def draw(kind, count, limit, seed=0):
    random = np.random.default_rng(seed)
    ids = random.integers(limit, size=count)
    if kind == "Zipf":
        ids = ((limit + 1) ** random.random(count) - 1).astype(int) * 7919 % limit
    if kind == "one":
        ids[:] = limit // 3
    if kind == "hostile":
        wild = random.choice([INT32.min, -1, -1, limit, limit + 1, INT32.max], count)
        ids = np.where(random.random(count) < 0.1, wild, ids)
    return ids.astype(np.int32)


def structures(capacity, rows, columns):
    """Indices and offsets of one shape, which share a compilation."""

    def offsets(kind, count):
        return np.cumsum([0, *np.bincount(draw(kind, count, rows, 1), minlength=rows)], dtype="i4")

    yield draw("Zipf", capacity, columns), offsets("uniform", capacity)
    yield draw("one", capacity, columns), offsets("one", capacity)
    yield draw("hostile", capacity, columns), offsets("Zipf", capacity - 9)
    decreasing = offsets("uniform", capacity)
    decreasing[::3] = draw("uniform", len(decreasing[::3]), capacity // 2) - 9
    decreasing[[0, rows // 2, -2]] = INT32.min, INT32.min, INT32.max
    yield draw("hostile", capacity, columns), decreasing


def rows_of(offsets, capacity):
    repaired = np.maximum.accumulate(offsets.clip(0, capacity))
    return np.searchsorted(repaired, np.arange(capacity), "right") - 1


def nan_if_broken(offsets, expected):
    return expected if offsets[0] == 0 else [np.full_like(x, np.nan) for x in expected]


def products(rows, indices, values, outer, inner):
    """The gather, the sampled product and the scatter, entry by entry."""
    values, outer, inner = (np.asarray(x, np.float32) for x in (values, outer, inner))
    (real,) = np.nonzero((rows >= 0) & (rows < len(outer)) & (indices >= 0))
    rows, indices, weights = rows[real], np.minimum(indices[real], len(inner)), values[real, None]
    read = np.pad(inner, ((0, 1), (0, 0)), constant_values=np.nan)[indices]
    sampled = np.zeros_like(values)
    sampled[real] = (outer[rows] * read).sum(1)
    scattered = sums_by(indices, weights * outer[rows], len(inner) + 1)[:-1]
    return sums_by(rows, weights * read, len(outer)), sampled, scattered


def sums_by(ids, terms, size):
    places = ids[:, None].astype(int) * terms.shape[1] + np.arange(terms.shape[1])
    return np.bincount(places.ravel(), terms.ravel(), size * terms.shape[1]).reshape(size, -1)


def assert_exact(actual, expected):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        with np.errstate(over="ignore"):
            rounded = np.asarray(wanted, np.float32).astype(found.dtype).reshape(found.shape)
        np.testing.assert_array_equal(np.asarray(found, np.float32), rounded.astype(np.float32))


def with_gradients(function, cotangent, *args):
    result, pullback = jax.vjp(function, *args)
    return result, *pullback(cotangent)


PRODUCTS = [(130, 33, 7, 19, "float16"), (300, 1100, 9, 64, "bfloat16")]
if ON_GPU:
    PRODUCTS += [
        (2_000_003, 100_003, 70_001, 1, "bfloat16"),
        (300_007, 40_009, 65_535, 19, "float32"),
        (200_003, 1024, 65_536, 64, "float32"),
        (100_003, 5003, 3001, 128, "float16"),
        (30_011, 1009, 2003, 301, "bfloat16"),
        (10_007, 32, 503, 1024, "float32"),
    ]


@pytest.mark.parametrize(("capacity", "rows", "columns", "width", "dtype"), PRODUCTS)
def test_a_product_and_its_gradients(kernel, capacity, rows, columns, width, dtype):
    @jax.jit
    def run(indices, offsets, values, outer, inner):
        def multiply(values, inner):
            matrix = jaxops.CSR(values, indices, offsets, (rows, columns))
            return jaxops.sparse_matmul(matrix, inner, implementation=kernel)

        return with_gradients(multiply, outer, values, inner)

    dense = integers(dtype, rows, width), integers(dtype, columns, width)
    for indices, offsets in structures(capacity, rows, columns):
        at = rows_of(offsets, capacity)
        ignored = (indices < 0) | (at < 0) | (at == rows)
        values = np.where(ignored, np.nan, integers("float32", capacity)).astype(dense[0].dtype)
        expected = nan_if_broken(offsets, products(at, indices, values, *dense))
        assert_exact(run(indices, offsets, values, *dense), expected)


def test_the_long_runs_and_slices_of_a_large_problem_in_strict_64_bit_mode(kernel, monkeypatch):
    monkeypatch.setattr(tiles, "_RESIDENT_BLOCKS", 3)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        test_a_product_and_its_gradients(kernel, 200, 21, 13, 150, "float32")


def test_a_vector_gives_each_thread_a_run_of_its_own(kernel):
    @jax.jit
    def run(indices, offsets, outer, inner):
        pattern = jaxops.CSR(None, indices, offsets, (40, 30))
        sampled = jaxops.sampled_matmul(outer, inner.T, pattern, implementation=kernel)
        return jaxops.sparse_matmul(pattern, inner[:, 0], implementation=kernel), sampled.data

    dense = integers("float32", 40, 1), integers("float32", 30, 1)
    for indices, offsets in structures(1100, 40, 30):
        expected = products(rows_of(offsets, 1100), indices, np.ones(1100), *dense)
        assert_exact(run(indices, offsets, *dense), nan_if_broken(offsets, expected[:2]))


def test_a_transposed_pattern_and_a_sample_of_mixed_types(kernel):
    indices, offsets = list(structures(90, 12, 7))[2]
    outer, inner = integers("float32", 12, 16), integers("bfloat16", 7, 16)

    @jax.jit
    def run(indices, offsets):
        pattern = jaxops.CSC(None, indices, offsets, (7, 12))
        sampled = jaxops.sampled_matmul(inner, outer.T, pattern, implementation=kernel)
        return sampled.data, jaxops.sparse_matmul(pattern, outer, implementation=kernel)

    assert np.isnan(run(indices, offsets)[1]).all()  # It would drop the indices past the end.
    indices[indices >= 7] = -1
    expected = products(rows_of(offsets, 90), indices, np.ones(90), outer, inner)
    assert_exact(run(indices, offsets), expected[1:])


BAGS = [(23, 5, 24, "bfloat16")]
if ON_GPU:
    BAGS += [(4099, 16, 32, "float32"), (3, 50_021, 10, "float16"), (20_011, 1, 300, "bfloat16")]


@pytest.mark.oldest_jax
@pytest.mark.parametrize(("bags", "length", "width", "dtype"), BAGS)
def test_bags_and_their_gradients(kernel, bags, length, width, dtype):
    @jax.jit
    def run(ids, weights, outer, table):
        def pool(weights, table):
            return jaxops.embedding_bag(table, ids, weights=weights, implementation=kernel)

        return with_gradients(pool, outer, weights, table)

    dense, rows = (
        (integers(dtype, bags, width), integers(dtype, 37, width)),
        np.arange(bags * length),
    )
    for kind in "Zipf", "hostile":
        ids, weights = draw(kind, bags * length, 37), integers(dtype, bags * length)
        ids[:length] = -1
        found = run(ids.reshape(bags, -1), weights.reshape(bags, -1), *dense)
        assert_exact(found, products(rows // length, ids, weights, *dense))


def test_a_mean_of_bags_that_cross_tiles_is_summed_in_float32(kernel):
    table, ids = (
        integers("float16", 37, 256) * 1000 + 2000,
        draw("uniform", 300, 37).reshape(2, 150),
    )
    ids[:, 30:52] = -1
    mean = jaxops.embedding_bag(table, ids, combiner="mean", implementation=kernel)
    assert_exact(mean, np.where(ids[..., None] < 0, 0, table[ids].astype(float)).sum(1) / 128)


def test_an_infinity_stays_in_its_own_bag_and_an_empty_one_gives_zeros(kernel):
    table = jnp.array([[np.inf] * 3, [1, 2, 3], [np.nan] * 3])
    ids = [[0, 1], [1, -1], [2, 1], [-1, -1], [1, 1]]
    mean = jaxops.embedding_bag(table, ids, combiner="mean", implementation=kernel)
    np.testing.assert_array_equal(mean, [[np.inf] * 3, [1, 2, 3], [np.nan] * 3, [0] * 3, [1, 2, 3]])


# One id's rows in the last of these have more tails than the fix-up kernel loads at once.
SCATTERS = [(1, 3, 5, "float32"), (60, 2**16, 1, "float16"), (290, 50, 256, "bfloat16")]
if ON_GPU:
    SCATTERS += [(300_007, 1_000_003, 32, "float32"), (65_536, 1000, 100, "float16")]


@pytest.mark.parametrize(("count", "size", "width", "dtype"), SCATTERS)
def test_a_scatter_add_rounds_each_row_once(kernel, count, size, width, dtype):
    table, rows = 64 * integers(dtype, size, width), abs(integers(dtype, count, width))
    table = table.astype(rows.dtype)
    add = jax.jit(functools.partial(jaxops.embedding_scatter_add, implementation=kernel))
    for kind in "Zipf", "one", "hostile":
        ids = draw(kind, count, size)
        *_, added = products(np.arange(count), ids, np.ones(count), rows, table)
        found = add(table, ids, rows)
        assert_exact(found, table.astype(float) + added)


def pooling(implementation):
    return lambda table, ids: jaxops.embedding_bag(table, ids, implementation=implementation)


def loss(pool):
    return lambda table, ids: (pool(table, ids) ** 2).sum()


def in_turn(pool, table, ids):
    return jax.lax.map(functools.partial(pool, table), ids)


def on_one_device(pool):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return jax.shard_map(
        pool, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )


TRANSFORMS = {
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss(f)), (None, 0)),
    "jvp of scan": lambda f: lambda t, ids: jax.jvp(lambda t: in_turn(f, t, ids), (t,), (t + 1,)),
}
if ON_GPU:
    TRANSFORMS |= {
        "hessian": lambda f: jax.hessian(loss(f)),
        "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(loss(f))),
        "grad of shard_map": lambda f: jax.grad(loss(on_one_device(f))),
    }


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kernel, name):
    args = integers("float32", 5, 3), draw("uniform", 12, 5).reshape(2, 3, 2)
    ours = jax.jit(TRANSFORMS[name](pooling(kernel)))
    plain = TRANSFORMS[name](lambda table, ids: table[ids].sum(-2))
    assert_exact(ours(*args), jax.jit(plain)(*args))
    assert {choice[:2] for choice in jaxops.explain(ours, *args)} == {("embedding_bag", kernel)}


@pytest.mark.parametrize(("table", "weights"), [("int32", "float32"), ("float32", "float64")])
def test_other_types_are_declined(table, weights):
    with jax.enable_x64(True), pytest.raises(ValueError, match=r"float16, not (int32|float64)"):
        jaxops.embedding_bag(
            np.ones((2, 3), table), [0], weights=np.ones(1, weights), implementation="interpret"
        )


def test_a_row_too_wide_to_index_is_declined():
    table = jax.ShapeDtypeStruct((2, 2**31), jnp.float16)
    with pytest.raises(ValueError, match=r"rows of at most 2\^31 - 1 numbers"):
        jax.eval_shape(pooling("interpret"), table, np.zeros(1, np.int32))


def test_an_export_leaves_out_a_kernel_that_the_table_chose(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    card = types.SimpleNamespace(platform="gpu", device_kind="a card")
    monkeypatch.setattr("jaxops._dispatch.target._find_device", lambda _: card)
    problem = {"dtype": "float32", "op": "embedding_bag", "entries": 6, "width": 3}
    tables.write(card.device_kind, sparse=[tables.won(problem)])
    args = integers("float32", 5, 3), draw("uniform", 6, 5).reshape(3, 2)
    gradient = jax.jit(jax.grad(loss(pooling(None))))
    assert [choice.implementation for choice in jaxops.explain(gradient, *args)] == ["pallas"]
    exported = jax.export.export(gradient, platforms=["cuda", "cpu"])(*args)
    assert "mosaic" not in exported.mlir_module()
    assert_exact(exported.call(*args), jax.jit(jax.grad(loss(pooling("xla"))))(*args))


if ON_GPU:

    def test_the_same_input_gives_the_same_bits():
        ids, rows = draw("Zipf", 2**20, 1000), jax.random.normal(jax.random.key(0), (2**20, 32))
        add = functools.partial(jaxops.embedding_scatter_add, implementation="pallas")
        assert len({np.asarray(add(rows[:1000], ids, rows)).tobytes() for _ in range(9)}) == 1

    def test_a_table_of_more_than_2_to_the_31_elements():
        size, rows = 2**21 + 9, integers("bfloat16", 3, 1024)
        ids = jnp.array([size - 1, 5, size - 2])

        @jax.jit
        def run(ids, rows):
            table = jnp.zeros((size, 1024), rows.dtype)
            table = jaxops.embedding_scatter_add(table, ids, rows, implementation="pallas")
            return table[-1], jaxops.embedding_bag(table, ids[:, None], implementation="pallas")

        assert_exact(run(ids, rows), (rows[0], rows))
