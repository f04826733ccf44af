"""The hash is a storage format: a change to any pinned value breaks every saved table."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from jaxops import hash_ids

pytestmark = pytest.mark.version_independent

MOST_ROWS = 2**31 - 1


def as_documented(value, num_rows, seed):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's well-known first output.
    if isinstance(value, str | bytes):
        text = value.encode() if isinstance(value, str) else value
        value = zlib.crc32(text) << 32 | zlib.adler32(text)
    return mix(value % 2**64 ^ mix(seed % 2**64)) % num_rows


@pytest.mark.parametrize(
    ("values", "seed", "rows"),
    [
        ([0, 1, -1, 2**63], 0, [455555280, 1509732447, 1440942978, 440848526]),
        ([0, 2**32], 7, [1880445814, 2090094024]),
        (["", "a", "1", "Zürich 东京"], 0, [1509732447, 1443000026, 994425508, 450262543]),
        (["a", "long" * 9999], -1, [1558382697, 1352194901]),
    ],
)
def test_pinned_values(values, seed, rows):
    assert hash_ids(values, MOST_ROWS, seed=seed).tolist() == rows
    assert [as_documented(value, MOST_ROWS, seed) for value in values] == rows


def test_the_container_makes_no_difference():
    numbers, words = [[-3, 0], [127, 5]], [["é", ""], ["ab", "东京"]]
    of_numbers = [np.array(numbers, t) for t in ("i1", "i4", ">i8", object)]
    of_numbers += [jnp.array(numbers), np.array(numbers).view("u8"), np.asfortranarray(numbers)]
    of_words = [np.array(words, t) for t in ("U", "U9", "T", object)]
    of_words += [np.char.encode(words, "utf-8")]
    for values, forms in (numbers, of_numbers), (words, of_words):
        expected = np.int32([[as_documented(value, 999, 0) for value in row] for row in values])
        for form in values, *forms:
            np.testing.assert_array_equal(hash_ids(form, 999), expected, strict=True)
        assert hash_ids(values[0][0], 999).tolist() == expected[0, 0]
    assert hash_ids([], 9).shape == (0,)


@pytest.mark.parametrize("spell", [int, lambda n: n << 32, "user_{}".format])
def test_regular_values_spread_evenly_and_seeds_are_unrelated(spell):
    values = list(map(spell, range(70_000)))
    first, second = (hash_ids(values, 32, seed=seed) for seed in (0, 1))
    assert first[-1] == as_documented(values[-1], 32, 0)
    assert scipy.stats.chisquare(np.bincount(32 * first + second, minlength=1024)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("values", "num_rows", "error", "message"),
    [
        (np.array([1.0]), 9, TypeError, "values must hold integers or strings, got dtype float64"),
        ([1, "1"], 9, TypeError, "only integers or only strings, got int and str"),
        (["a", None], 9, ValueError, "values must have none missing"),
        (np.array([1, np.nan], np.float32), 9, ValueError, "values must have none missing"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), 9, ValueError, "missing"),
        (np.ma.array([1, 2], mask=[0, 1]), 9, TypeError, "values must not be a masked array"),
        ([[1], [2, 3]], 9, TypeError, "got list"),
        ([True], 9, TypeError, "got bool"),
        ([2**64], 9, ValueError, "values must fit 64 bits"),
        ([1], 0, ValueError, "num_rows must be at least 1"),
        ([1], 2**31, ValueError, "num_rows must be at most"),
    ],
)
def test_bad_input(values, num_rows, error, message):
    with pytest.raises(error, match=message):
        hash_ids(values, num_rows)


@pytest.mark.parametrize("dtype", ["Int64", "string", "category", object])
def test_a_null_in_a_pandas_column_is_called_missing(dtype):
    values = ["1", "2"] if dtype == "string" else [1, 2]
    np.testing.assert_array_equal(
        hash_ids(pd.Series(values, dtype=dtype), 99), hash_ids(values, 99)
    )
    with pytest.raises(ValueError, match="values must have none missing"):
        hash_ids(pd.Series([*values, pd.NA], dtype=dtype), 99)


def test_half_a_surrogate_pair_has_a_row_of_its_own():
    found = hash_ids(["great \ud83d", "great \ud83e", "great "], 10**6).tolist()
    assert found[0] == as_documented(b"great \xed\xa0\xbd", 10**6, 0)
    assert len(set(found)) == 3


def test_a_traced_array_is_refused():
    with pytest.raises(TypeError, match="hash them outside jit"):
        jax.eval_shape(lambda ids: hash_ids(ids, 9), np.int32([1]))
