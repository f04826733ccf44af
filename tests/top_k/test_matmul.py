"""`matmul_top_k` in tiles, against a ranking of all the scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.support.checking import check_transforms
from tests.support.matrix_cases import normal
from tests.support.meshes import MESH_TYPES, exchanged, make_mesh, run_sharded, shapes_in
from tests.support.programs import quick_jit, small_tiles
from tests.support.ranking import assert_top_k

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


@pytest.fixture
def tiled():
    with small_tiles():
        yield


def tied(*shape, dtype=np.float32):
    """Small positive whole numbers, so that the scores are exact and most are tied."""
    return np.random.default_rng(shape).integers(1, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("batch", "k", "largest", "dtype"),
    [
        ((7,), 3, True, np.float32),
        ((2, 4), 9, False, np.float32),  # More than a block holds.
        ((), 37, True, jnp.bfloat16),
        ((5,), 1, False, np.int32),
        ((5,), 0, True, np.float16),
    ],
)
def test_ties_go_to_the_lower_index(tiled, batch, k, largest, dtype):
    queries, items = tied(*batch, 3, dtype=dtype), tied(37, 3, dtype=dtype)
    found = jaxops.matmul_top_k(queries, items, k, largest=largest)
    assert_top_k(found, (queries @ items.T).astype(dtype), k, largest=largest)


def test_infinite_and_nan_scores_are_ranked_like_any(tiled):
    items = np.float32([-np.inf] * 20 + [np.inf, 1, np.nan, -np.inf, 2])[:, None]
    values, indices = jaxops.matmul_top_k(np.ones((4, 1), np.float32), items, 6)
    np.testing.assert_array_equal(values, [[np.nan, np.inf, 2, 1, -np.inf, -np.inf]] * 4)
    np.testing.assert_array_equal(indices, [[22, 20, 24, 21, 0, 1]] * 4)


def test_transforms(tiled):
    def oracle(queries, items):
        return -np.sort(-queries @ items.T)[..., :2]

    check_transforms(
        lambda *args: jaxops.matmul_top_k(*args, 2)[0], oracle, normal(4, 2), normal(11, 2)
    )


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.parametrize(("rows", "shards", "k"), [(None, ("b", "a"), 3), ("a", "b", 30)])
def test_items_sharded_by_rows_are_not_gathered(tiled, kind, rows, shards, k):
    def step(queries, items, search=jaxops.matmul_top_k):
        def total(*floats):
            values, indices = search(*floats, k)
            return (values**2).sum(), (values, indices)

        return jax.grad(total, (0, 1), has_aux=True)(queries, items)

    args, mesh = (tied(8, 5), tied(104, 5)), make_mesh(kind, a=2, b=2)
    found, text = run_sharded(step, mesh, args, (P(rows), P(shards)))
    unfused = functools.partial(step, search=lambda q, e, k: jax.lax.top_k(q @ e.T, k))
    jax.tree.map(np.testing.assert_array_equal, found, quick_jit(unfused)(*args))
    assert (104, 5) not in shapes_in(text)
    assert "collective-permute" not in exchanged(text)


@pytest.mark.parametrize(("mapped", "dtype"), [(False, np.int8), (True, np.float32)])
def test_the_temporaries_stay_flat(mapped, dtype):
    def temporaries(rows, count):
        search = functools.partial(jaxops.matmul_top_k, k=100)
        search = jax.jit(jax.vmap(search, (0, None)) if mapped else search)
        args = (
            jax.ShapeDtypeStruct((rows, 32), np.float32),
            jax.ShapeDtypeStruct((count, 32), dtype),
        )
        compiled = search.lower(*args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    usual = temporaries(256, 10**6)
    assert usual < 4 * 256 * 10**6 / 10
    assert max(temporaries(2560, 10**6), temporaries(256, 10**7)) < 1.25 * usual
