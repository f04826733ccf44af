"""The row-sparse step's kernel on every vector width: digits, threads, types and wild ids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._ops.tables import xla
from jaxops._simd import library
from jaxops._simd.rows import rows
from tests.support.cases import assert_same
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("simd")

WILD = [-1, -(2**31), 2**31 - 1]


def check(expected, *args, **options):
    def run(*args):
        configs = map(library.SimdConfig, library.widths())
        return [rows(*args, config=config, **options) for config in configs]

    for actual in jax.device_get(quick_jit(run)(*args)):
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True), actual, expected
        )


def small_integers(shape, dtype):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize(
    ("limit", "count", "width", "dtype"),
    [
        (1, 1, 1, np.float32),
        (4096, 20_000, 19, np.float32),
        (4097, 20_000, 8, jnp.bfloat16),
        (2**24 + 1, 999, 3, np.float16),
        (2**31 - 1, 30_000, 33, np.float32),
    ],
)
@pytest.mark.version_independent
def test_merge(limit, count, width, dtype):
    random = np.random.default_rng(0)
    ids = np.where(random.random(count) < 0.3, limit - 1, random.integers(limit, size=count))
    ids = np.int32([*ids, *WILD, limit])
    real, size = (ids >= 0) & (ids < limit), min(ids.size, limit)
    terms = small_integers((ids.size, width), dtype)
    terms[~real] = np.nan
    distinct, places = np.unique(ids[real], return_inverse=True)
    sums = np.zeros((size, width), np.float32)
    np.add.at(sums, places, np.float32(terms[real]))
    distinct = np.int32([*distinct, *(-1 - np.arange(distinct.size, size))])
    check((distinct, sums), ids, terms, operation="merge", limit=limit, size=size)


@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [(1, 1, np.float16), (9000, 35, np.float32), (99, 21, jnp.bfloat16)],
)
@pytest.mark.version_independent
def test_take_put_and_add(count, width, dtype):
    table, new = small_integers((count, width), dtype), small_integers((count + 4, width), dtype)
    order = np.random.default_rng(0).permutation(count)
    ids = np.int32([*order, *WILD, count])
    check(
        np.concatenate([table[order], np.zeros((4, width), dtype)]), ids, table, operation="gather"
    )
    check(new[np.argsort(order)], ids, table, new, operation="scatter")
    check(table + new[np.argsort(order)], ids, table, np.float32(new), operation="scatter_add")


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_under_vmap_an_id_stays_in_its_own_table(axes):
    ids = np.int32([[4, -1, 5, 0], [-5, 2, 2**31 - 1, 6], [1, 5, 3, -(2**31)]])
    tables, new = small_integers((2, 3, 5, 2, 3), "f4"), small_integers((4, 2, 3), "f4")
    ids, tables = ids[0] if axes[0] is None else ids, tables[:, 0] if axes[1] is None else tables

    def run(take, add):
        both = jax.vmap(lambda ids, table: (take(ids, table), add(ids, table, new)), axes)
        return quick_jit(jax.vmap(both, (None, 0)))(ids, tables)

    kernel = functools.partial(rows, config=library.SimdConfig(library.widths()[0]))
    actual = run(*(functools.partial(kernel, operation=name) for name in ("gather", "scatter_add")))
    assert_same(actual, run(xla.gather, xla.scatter_add), 0)


def test_merge_refuses_a_result_that_is_too_small():
    with pytest.raises(jax.errors.JaxRuntimeError, match="distinct ids may not fit"):
        check(
            None, np.int32([0, 1]), np.ones((2, 1), np.float32), operation="merge", limit=2, size=1
        )
