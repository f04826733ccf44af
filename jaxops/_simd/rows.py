"""The moves of a row-sparse step for CPUs, which `jaxops/_ops/rows/xla.py` defines."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

_MOVES = ("merge", "take", "put", "add")  # In the order of src/rows.cc.


def plan(*, dtype: np.dtype) -> library.Config | str:
    """Return a configuration for a table of this type, or the reason why there is none."""
    return library.widest(floats=[dtype])


def rows(
    ids: Array, *arrays: Array, move: str, limit: int = 0, size: int = 0, config: library.Config
) -> Any:
    """One move, on arrays with no empty axis. `limit` and `size` are for "merge"."""
    first = arrays[0]
    row_shape = first.shape[1:]
    width = math.prod(row_shape)

    def run(like: Any, in_place: dict[int, int] | None = None) -> Any:
        options = {
            "move": np.int32(_MOVES.index(move)),
            "limit": np.int64(limit),
            "item_size": np.int64(first.dtype.itemsize),
        }
        matrices = [x.reshape(x.shape[0], width) for x in arrays]
        return call("rows", config.width, like, (ids, matrices), options, in_place)

    like = jax.ShapeDtypeStruct
    if move == "merge":
        distinct, sums = run((like((size,), np.int32), like((size, width), np.float32)))
        return distinct, sums.reshape(size, *row_shape)
    if move == "take":
        return run(like((ids.size, width), first.dtype)).reshape(ids.size, *row_shape)
    return run(like((first.shape[0], width), first.dtype), {1: 0}).reshape(first.shape)
