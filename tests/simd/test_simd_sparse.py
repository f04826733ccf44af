"""The sparse kernels on every vector width: row widths, types, threads and hostile structures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jaxops._simd import library, sparse
from tests.support.programs import quick_jit
from tests.support.sparse import SEEDS, SparseCase, make_case, normal

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.version_independent]


def run(want, like, width, *operands):
    like = jax.ShapeDtypeStruct(like.shape, np.float32 if want == "values" else like.dtype)
    return sparse.sparse(*operands, want=want, like=like, config=library.SimdConfig(width))


def products(indices, offsets, values, outer, inner):
    """For each vector width: gather, sample, scatter into float32 zeros, and scatter in place."""
    wide = jax.ShapeDtypeStruct(inner.shape, np.float32)
    return [
        (
            run("outer", outer, width, indices, offsets, values, inner),
            run("values", values, width, indices, offsets, outer, inner),
            run("inner", wide, width, indices, offsets, values, outer),
            run("inner", inner, width, indices, offsets, values, outer, inner),
        )
        for width in library.widths()
    ]


@quick_jit
def on_each(case, pairs):
    return [products(*case, *pair) for pair in pairs]


def check(case, pairs):
    """The numbers are small integers, so sums are exact in any order."""
    dense = case.dense()
    results = on_each((case.indices, case.indptr, case.data), pairs)
    for by_width, (outer, inner) in zip(results, pairs, strict=True):
        dtype, outer, inner = inner.dtype, outer.astype(float), inner.astype(float)
        scattered = dense.T @ outer
        in_place = (inner + scattered).astype(dtype)
        for found in by_width:
            expected = (
                (dense @ inner).astype(dtype),
                case.sampled(outer @ inner.T),
                scattered,
                in_place,
            )
            jax.tree.map(np.testing.assert_array_equal, found, expected)


def integer_valued(case, widths, dtype):
    shapes = [[(rows, width) for rows in case.shape] for width in widths]
    pairs = [[np.round(2 * x).astype(dtype) for x in normal(0, *pair)] for pair in shapes]
    return case._replace(data=np.round(2 * case.data)), pairs


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_row_widths_around_every_tile_size(dtype):
    widths = [1, 2, 7, 8, 13, 16, 19, 28, 33, 47, 56, 64, 65, 100, 131]
    check(*integer_valued(make_case(0, (19, 23), 150), widths, dtype))


@pytest.mark.parametrize(
    "lengths", [[0, 30_000, 0], [9000, 1, 0, 9000, 5] * 2, [3] * 9000, [0] * 9000 + [1]]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_threads_share_out_rows_of_any_length(lengths, dtype):
    indices = np.random.default_rng(0).integers(-1, 41, sum(lengths))
    case = SparseCase(
        *normal(0, indices.shape), indices, np.cumsum([0, *lengths]), (len(lengths), 41)
    )
    check(*integer_valued(case, [1, 21], dtype))


def test_the_same_input_gives_the_same_bits():
    case = make_case(0, (3, 41), 50_000)
    args = (case.indices, case.indptr, case.data), [normal(0, (3, 21), (41, 21))]
    runs = {
        b"".join(map(bytes, map(np.asarray, jax.tree.leaves(on_each(*args))))) for _ in range(9)
    }
    assert len(runs) == 1


def test_nan_in_the_next_row_stays_there():
    inner = np.array([[1, 2, 3], *[[np.nan] * 3] * 9], np.float32)
    case = np.array([0]), np.array([0, 1]), np.ones(1, np.float32)
    for gathered, sampled, *_ in on_each(case, [(inner[:1], inner)])[0]:
        assert (gathered.tolist(), sampled.tolist()) == ([[1, 2, 3]], [14])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_conversions_are_exact(dtype):
    """Every value, every halfway point and its neighbours. XLA flushes float32's denormals."""
    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)[None]
    with np.errstate(all="ignore"):
        exact = narrow.astype(np.float32)
        half = np.uint32(1 << (22 - jnp.finfo(dtype).nmant))
        wide = np.concatenate([exact.view(np.uint32) + half + i - 1 for i in range(3)], 1)
        small = np.arange(4096, dtype=np.float32)[None] * np.float32(2**-26)
        wide = np.concatenate([exact, wide.view(np.float32), small], 1)
        exact, wide = (np.where(abs(x) < 2**-126, 0, x) for x in (exact, wide))
        rounded = wide.astype(dtype)
    one = np.array([0]), np.array([0, 1]), np.ones(1, np.float32)
    for width in library.widths():
        widened = quick_jit(functools.partial(run, "outer", exact, width))(*one, narrow)
        np.testing.assert_array_equal(widened, exact)
        narrowed = quick_jit(functools.partial(run, "inner", rounded, width))(*one, wide)
        np.testing.assert_array_equal(np.asarray(narrowed, float), rounded.astype(float))


@settings(max_examples=40)
@given(SEEDS)
def test_no_offset_or_index_goes_out_of_bounds(seed):
    random, capacity, shape = np.random.default_rng(seed), 6000, (9, 11)

    def wild(size, limit):
        extremes = random.choice([-(2**31), -1, limit, limit + 1, 2**31 - 1], size)
        return np.where(
            random.random(size) < random.random() ** 3, extremes, random.integers(limit, size=size)
        )

    indices, offsets = wild(capacity, shape[1]), wild(shape[0] + 1, capacity)
    values = np.ones(capacity, np.float32)
    pairs = [
        [np.ones((rows, width), dtype) for rows in shape]
        for width, dtype in [(1, jnp.float32), (67, jnp.float32), (37, jnp.float16)]
    ]
    offsets[:2] = 1, 0
    spoiled = jax.tree.leaves(on_each((indices, offsets, values), pairs))
    assert all(np.isnan(x).all() for x in spoiled)

    offsets = np.pad(np.sort(offsets[1:].clip(0, capacity)), (1, 0))
    rows = np.searchsorted(offsets, np.arange(capacity), "right") - 1
    real = (rows >= 0) & (rows < shape[0]) & (indices >= 0)
    reads = np.where(real, np.where(indices < shape[1], 1, np.nan), 0)
    gathered = np.bincount(rows[real], reads[real], shape[0])
    scattered = np.bincount(indices[reads == 1], minlength=shape[1])
    for by_width, (_, inner) in zip(on_each((indices, offsets, values), pairs), pairs, strict=True):
        in_place = (scattered + 1).astype(inner.dtype)
        for found in by_width:
            np.testing.assert_array_equal(found[1], reads * inner.shape[1])
            for i, column in (0, gathered.astype(inner.dtype)), (2, scattered), (3, in_place):
                np.testing.assert_array_equal(found[i], np.tile(column[:, None], inner.shape[1]))
