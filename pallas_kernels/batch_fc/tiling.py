"""The launch choices of both kernels, from the sizes alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.batch_fc import product, tiles
from pallas_kernels.batch_fc.stream import Tiling

_MULTIPROCESSORS = 132
_SHARED_BYTES = 228 * 1024  # Of a multiprocessor.
_OVERHEAD_BYTES = 4 * 1024  # Of a block: the driver's share, barriers and the bias.


class Sizes(NamedTuple):
    dtype: np.dtype
    slots: int
    batch: int
    in_features: int
    out_features: int


def forward_bytes(sizes: Sizes, tiling: Tiling) -> int:
    depth = tiles.padded(sizes.in_features, sizes.dtype)
    weights = depth * tiling.columns * sizes.dtype.itemsize
    staging = 0 if product.reads_transposed(sizes.dtype) else weights
    return weights + max(staging, _stream_bytes(sizes, tiling, depth)) + _OVERHEAD_BYTES


def backward_bytes(sizes: Sizes, tiling: Tiling, reads_y: bool) -> int:
    depth, height = tiles.padded(sizes.out_features, sizes.dtype), product.height(tiling.columns)
    held = tiling.columns * depth
    if not product.reads_transposed(sizes.dtype):
        held += (height + depth) * tiling.rows
    stream = _stream_bytes(sizes, tiling, tiling.columns + (1 + reads_y) * depth)
    return held * sizes.dtype.itemsize + max(stream, 4 * height * depth) + _OVERHEAD_BYTES


def _stream_bytes(sizes: Sizes, tiling: Tiling, read: int) -> int:
    height = product.height(tiling.rows)
    elements = tiling.stages * tiling.rows * read + tiling.sinks * height * tiling.columns
    return elements * sizes.dtype.itemsize + (height - tiling.rows) * 128


def for_forward(sizes: Sizes) -> Tiling:
    return _first(sizes, sizes.out_features, 256, lambda t: forward_bytes(sizes, t))


def for_backward(sizes: Sizes, reads_y: bool) -> Tiling:
    most = 128 if tiles.padded(sizes.out_features, sizes.dtype) <= 128 else 64
    return _first(sizes, sizes.in_features, most, lambda t: backward_bytes(sizes, t, reads_y))


def _first(sizes: Sizes, features: int, most: int, need: Callable[[Tiling], int]) -> Tiling:
    least_rows = (64, 32) if sizes.dtype.itemsize == 2 else (64, 32, 16)
    for bands in (1, 2, 4, 8):
        columns = tiles.padded(pl.cdiv(features, bands), sizes.dtype)
        if columns > most:
            continue
        for rows in least_rows[: 3 if bands > 2 else 2]:
            for stages, sinks in (4, 2), (3, 2), (3, 1), (2, 1):
                tiling = Tiling(rows, columns, stages, 1, sinks)
                if need(tiling) <= _SHARED_BYTES:
                    room = _MULTIPROCESSORS * min(3, _SHARED_BYTES // need(tiling))
                    splits = room // (sizes.slots * pl.cdiv(features, columns))
                    return tiling._replace(splits=max(1, min(splits, sizes.batch // (4 * rows))))
    raise AssertionError(sizes)
