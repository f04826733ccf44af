"""Hash strings and 64-bit ids to the rows of a table, on the host.

Stored tables depend on every bit of the result, so it must never change. docs/tables.md defines it.
"""

import math
import numbers
import zlib
from typing import Any

import numpy as np
from jax.core import Tracer

from jaxops._checks import check

_MASK = 2**64 - 1
_CHUNK = 2**15  # So many keys stay in the cache from one step of the mix to the next.


def hash_ids(values: Any, num_rows: int, *, seed: int = 0) -> np.ndarray:
    """A row in `[0, num_rows)` for each string or integer, the same on every machine, for ever.

    It runs on the host, so call it while preparing a batch: JAX would cut a 64-bit id to 32 bits.
    Every value gets a row, -1 and "" too, so put any padding in afterwards. A missing value,
    such as None or NaN, raises `ValueError`.

    Args:
        values: Integers of up to 64 bits, or else strings or bytes, in an array or a list of any
            shape. An integer's type makes no difference. A string counts as its UTF-8 bytes.
        num_rows: The number of rows in the table.
        seed: Picks one of many unrelated hashes. Give each feature that shares a table its own.

    Returns:
        A NumPy array of int32, shaped like `values`.

    >>> jaxops.hash_ids(["Oslo", "Lima", "Oslo"], 1000).tolist()
    [203, 944, 203]
    >>> jaxops.hash_ids([7, 2**40 + 7], 1000).tolist()
    [319, 229]
    """
    num_rows = check.integer("num_rows", num_rows, at_least=1)
    check.within_int32("num_rows", num_rows)
    seed = check.integer("seed", seed)
    if isinstance(values, Tracer):
        raise TypeError("values must be on the host, got a traced array; hash them outside jit")
    check.not_masked("values", values)
    # Left to guess, NumPy would turn a list's large integers into floats, or into strings.
    values = np.asarray(values, None if hasattr(values, "__array__") else object)
    salt = _mix(np.array([seed & _MASK], np.uint64))
    flat, rows = values.ravel(), np.empty(values.size, np.int32)
    for start in range(0, values.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        rows[part] = _mix(_keys(flat[part]) ^ salt) % np.uint64(num_rows)
    return rows.reshape(values.shape)


def _keys(values: np.ndarray) -> np.ndarray:
    """64 bits for each value."""
    if values.dtype.kind in "iu":
        return values.astype(np.uint64)
    items = values.tolist()
    types = set(map(type, items))
    if all(issubclass(t, str | bytes) for t in types):
        # Half a surrogate pair, as in a cut-off JSON string, counts as its own three bytes.
        texts = [x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in items]
        high, low = (np.fromiter(map(f, texts), np.uint64) for f in (zlib.crc32, zlib.adler32))
        return high << 32 | low
    if values.dtype == object and all(
        issubclass(t, numbers.Integral) and t is not bool for t in types
    ):
        if (outside := check.first_outside(values, -(2**63), _MASK)) is not None:
            raise ValueError(f"values must fit 64 bits, got {outside}; pass it as a string")
        return np.array([int(item) & _MASK for item in items], np.uint64)
    if any(map(_is_missing, items)):
        raise ValueError("values must have none missing; fill them in first, as fillna does")
    if values.dtype != object:
        raise TypeError(f"values must hold integers or strings, got dtype {values.dtype}")
    found = " and ".join(sorted(t.__name__ for t in types))
    raise TypeError(f"values must be an array of only integers or only strings, got {found}")


def _is_missing(item: Any) -> bool:
    """pandas and Arrow hand over a null as None, NaN or `pandas.NA`."""
    is_nan = isinstance(item, float | np.floating) and math.isnan(item)
    return item is None or is_nan or type(item).__name__ == "NAType"


def _mix(x: np.ndarray) -> np.ndarray:
    """The output of the generator SplitMix64 in the state `x`."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
