"""The launch choices of both kernels, from the sizes alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.batch_fc import product, tiles
from pallas_kernels.batch_fc.stream import Tiling
from pallas_kernels.sizes import MULTIPROCESSORS

SHARED_BYTES = 228 * 1024  # Of a multiprocessor.

_OVERHEAD_BYTES = 4 * 1024  # Of a block: the driver's share, barriers and the bias.
_MOST_SUMS = 128 * 128  # What a block can hold of one product: half its registers.
_MOST_SHARERS = 3  # Blocks on one multiprocessor, which hide each other's waits.

# Delays, as the bytes that a multiprocessor could have moved meanwhile.
_START_BYTES = 32 * 1024  # Until a block has its first tile.
_TILE_BYTES = 8 * 1024  # For one tile's barriers. Apart from those, a block could go twice as fast.
_LAUNCH_BYTES = 96 * 1024  # For XLA to add up the blocks' partial sums.

# Rows and stages, best first. Tall tiles spread the cost of the barriers.
_PIPELINES = [(256, 3), (128, 3), (64, 4), (64, 3), (64, 2), (32, 4), (32, 3), (32, 2), (16, 3)]

Need = Callable[[Tiling], int]  # The shared memory that a tiling takes.


class Sizes(NamedTuple):
    dtype: np.dtype
    slots: int
    batch: int
    in_features: int
    out_features: int


def for_forward(sizes: Sizes) -> Tiling:
    def need(tiling: Tiling) -> int:
        return forward_bytes(sizes, tiling)

    features, depth = sizes.out_features, tiles.padded(sizes.in_features, sizes.dtype)
    columns = _columns(sizes, features, need, most=_MOST_SUMS // product.HEIGHT, rows=64)
    tiling = _pipeline(sizes, columns, _MOST_SHARERS, need)
    weights = columns * depth * sizes.dtype.itemsize
    return _split(sizes, features, tiling, need, row=depth + columns, start=weights, join=0)


def for_backward(sizes: Sizes, reads_y: bool) -> Tiling:
    def need(tiling: Tiling) -> int:
        return backward_bytes(sizes, tiling, reads_y)

    features, depth = sizes.in_features, tiles.padded(sizes.out_features, sizes.dtype)
    columns = _columns(sizes, features, need, most=128 if depth <= 128 else 64, rows=32)
    # Splitting a slot has a price here, so blocks share a multiprocessor only if they must.
    sharers = pl.cdiv(sizes.slots * pl.cdiv(features, columns), MULTIPROCESSORS)
    tiling = _pipeline(sizes, columns, min(sharers, _MOST_SHARERS), need)
    weights = columns * depth * (sizes.dtype.itemsize + 2 * 4)  # And a partial sum, out and in.
    row = 2 * columns + (1 + reads_y) * depth
    return _split(sizes, features, tiling, need, row=row, start=weights, join=_LAUNCH_BYTES)


def forward_bytes(sizes: Sizes, tiling: Tiling) -> int:
    """A bound on the shared memory of one block."""
    depth = tiles.padded(sizes.in_features, sizes.dtype)
    weights = depth * tiling.columns * sizes.dtype.itemsize
    staging = 0 if product.reads_directly(sizes.dtype) else weights
    return weights + max(staging, _stream_bytes(sizes, tiling, depth)) + _OVERHEAD_BYTES


def backward_bytes(sizes: Sizes, tiling: Tiling, reads_y: bool) -> int:
    """A bound on the shared memory of one block."""
    depth, height = tiles.padded(sizes.out_features, sizes.dtype), product.height(tiling.columns)
    held = tiling.columns * depth
    if not product.reads_directly(sizes.dtype):
        held += (height + depth) * tiling.rows
    stream = _stream_bytes(sizes, tiling, tiling.columns + (1 + reads_y) * depth)
    return held * sizes.dtype.itemsize + max(stream, 4 * height * depth) + _OVERHEAD_BYTES


def _stream_bytes(sizes: Sizes, tiling: Tiling, read: int) -> int:
    height = product.height(tiling.rows)
    elements = tiling.stages * tiling.rows * read + tiling.sinks * height * tiling.columns
    return elements * sizes.dtype.itemsize + (height - tiling.rows) * 128


def _columns(sizes: Sizes, features: int, need: Need, *, most: int, rows: int) -> int:
    """As many as fit, since each band reads the inputs again, unless the card would stand idle."""
    all_tiles = sizes.slots * pl.cdiv(sizes.batch, product.HEIGHT)
    for bands in 1, 2, 3:
        columns = tiles.padded(pl.cdiv(features, bands), sizes.dtype)
        fits = columns <= most and need(Tiling(rows, columns, 2, sinks=1)) <= SHARED_BYTES
        if columns <= 64 or (fits and all_tiles * bands >= MULTIPROCESSORS):
            return columns
    return 64


def _pipeline(sizes: Sizes, columns: int, sharers: int, need: Need) -> Tiling:
    """The best pipeline that leaves room for so many blocks, or else for fewer."""
    work = sizes.slots * sizes.batch // (4 * MULTIPROCESSORS)  # Leave each one four tiles.
    usual = 32 if sizes.batch <= 32 else product.HEIGHT
    tallest = max(usual, min(sizes.batch, work, _MOST_SUMS // 2 // columns))
    for rows, stages in _PIPELINES:
        if rows > tallest or (rows < usual and sharers > 1):
            continue
        for sinks in 2, 1:
            tiling = Tiling(rows, columns, min(stages, pl.cdiv(sizes.batch, rows)), sinks=sinks)
            if sharers * need(tiling) <= SHARED_BYTES:
                return tiling
    return _pipeline(sizes, columns, sharers - 1, need)


def _split(
    sizes: Sizes, features: int, tiling: Tiling, need: Need, *, row: int, start: int, join: int
) -> Tiling:
    """Share each slot among so many blocks that the last one finishes soonest.

    A block moves `row` elements for each row and `start` bytes besides. Any split costs `join`.
    """
    blocks = sizes.slots * pl.cdiv(features, tiling.columns)
    count = pl.cdiv(sizes.batch, tiling.rows)
    room = MULTIPROCESSORS * min(SHARED_BYTES // need(tiling), _MOST_SHARERS)
    tile_bytes = tiling.rows * row * sizes.dtype.itemsize

    def cost(splits: int) -> float:
        each = _START_BYTES + start + pl.cdiv(count, splits) * (_TILE_BYTES + tile_bytes // 2)
        traffic = blocks * (splits * start + count * tile_bytes) / MULTIPROCESSORS
        # Either the blocks' own pace or the memory's sets the time, and they overlap imperfectly.
        return math.hypot(pl.cdiv(blocks * splits, room) * each, traffic) + join * (splits > 1)

    return tiling._replace(splits=min(range(1, min(count, room) + 1), key=cost))
