"""The launch parameters of both kernels, which depend only on the sizes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.batch_fc import matmul, tiles
from pallas_kernels.batch_fc.pipeline import FCTiling
from pallas_kernels.sizes import NUM_SMS

SMEM_PER_SM = 228 * 1024  # Bytes.

_OVERHEAD_BYTES = 4 * 1024  # For each block: CUDA's reserved 1 KB, the barriers and the bias.
_MAX_SUMS = 128 * 128  # The most accumulators of one matmul: half of a block's registers.
_MAX_BLOCKS_PER_SM = 3  # Blocks on the same SM hide each other's latency.

# Latencies, each in the bytes that an SM could move in the same time.
_START_BYTES = 32 * 1024  # Until a block has its first tile.
_TILE_BYTES = 8 * 1024  # For one tile's barriers. Between barriers, a byte counts as half.
_LAUNCH_BYTES = 96 * 1024  # For XLA to add up the blocks' partial sums.

# Pairs of tile rows and stages, best first. Taller tiles need fewer barriers.
_PIPELINES = [(256, 3), (128, 3), (64, 4), (64, 3), (64, 2), (32, 4), (32, 3), (32, 2), (16, 3)]

SmemOf = Callable[[FCTiling], int]  # The bytes of shared memory that a tiling needs.


class FCSizes(NamedTuple):
    dtype: np.dtype
    slots: int
    batch: int
    in_features: int
    out_features: int


def for_forward(sizes: FCSizes) -> FCTiling:
    smem = functools.partial(forward_bytes, sizes)
    features, depth = sizes.out_features, tiles.padded(sizes.in_features, sizes.dtype)
    columns = _choose_columns(sizes, features, smem, limit=_MAX_SUMS // matmul.HEIGHT, rows=64)
    tiling = _choose_pipeline(sizes, columns, _MAX_BLOCKS_PER_SM, smem)
    weights = columns * depth * sizes.dtype.itemsize
    return _choose_splits(sizes, features, tiling, smem, row=depth + columns, start=weights, join=0)


def for_backward(sizes: FCSizes, reads_y: bool) -> FCTiling:
    smem = functools.partial(backward_bytes, sizes, reads_y=reads_y)
    features, depth = sizes.in_features, tiles.padded(sizes.out_features, sizes.dtype)
    columns = _choose_columns(sizes, features, smem, limit=128 if depth <= 128 else 64, rows=32)
    # Splitting a slot costs a second launch here, so put as few blocks on an SM as possible.
    blocks_per_sm = pl.cdiv(sizes.slots * pl.cdiv(features, columns), NUM_SMS)
    tiling = _choose_pipeline(sizes, columns, min(blocks_per_sm, _MAX_BLOCKS_PER_SM), smem)
    weights = columns * depth * (sizes.dtype.itemsize + 2 * 4)  # With a partial sum's bytes.
    row = 2 * columns + (1 + reads_y) * depth
    return _choose_splits(sizes, features, tiling, smem, row=row, start=weights, join=_LAUNCH_BYTES)


def forward_bytes(sizes: FCSizes, tiling: FCTiling) -> int:
    """A bound on the shared memory of one block."""
    depth = tiles.padded(sizes.in_features, sizes.dtype)
    weights = depth * tiling.columns * sizes.dtype.itemsize
    staging = 0 if matmul.is_16_bit(sizes.dtype) else weights
    return weights + max(staging, _pipeline_bytes(sizes, tiling, depth)) + _OVERHEAD_BYTES


def backward_bytes(sizes: FCSizes, tiling: FCTiling, reads_y: bool) -> int:
    """A bound on the shared memory of one block."""
    depth, height = tiles.padded(sizes.out_features, sizes.dtype), matmul.height(tiling.columns)
    held = tiling.columns * depth
    if not matmul.is_16_bit(sizes.dtype):
        held += (height + depth) * tiling.rows
    pipeline = _pipeline_bytes(sizes, tiling, tiling.columns + (1 + reads_y) * depth)
    return held * sizes.dtype.itemsize + max(pipeline, 4 * height * depth) + _OVERHEAD_BYTES


def _pipeline_bytes(sizes: FCSizes, tiling: FCTiling, read: int) -> int:
    height = matmul.height(tiling.rows)
    elements = tiling.stages * tiling.rows * read + tiling.out_stages * height * tiling.columns
    return elements * sizes.dtype.itemsize + (height - tiling.rows) * 128


def _choose_columns(sizes: FCSizes, features: int, smem: SmemOf, *, limit: int, rows: int) -> int:
    """The widest band that fits and leaves no SM idle. Each band reads the inputs again."""
    all_tiles = sizes.slots * pl.cdiv(sizes.batch, matmul.HEIGHT)
    for bands in 1, 2, 3:
        columns = tiles.padded(pl.cdiv(features, bands), sizes.dtype)
        fits = columns <= limit and smem(FCTiling(rows, columns, 2, out_stages=1)) <= SMEM_PER_SM
        if columns <= 64 or (fits and all_tiles * bands >= NUM_SMS):
            return columns
    return 64


def _choose_pipeline(sizes: FCSizes, columns: int, blocks_per_sm: int, smem: SmemOf) -> FCTiling:
    """The best pipeline that fits `blocks_per_sm` blocks on an SM, or else fewer blocks."""
    work = sizes.slots * sizes.batch // (4 * NUM_SMS)  # Leave at least four tiles for each SM.
    usual = 32 if sizes.batch <= 32 else matmul.HEIGHT
    tallest = max(usual, min(sizes.batch, work, _MAX_SUMS // 2 // columns))
    for rows, stages in _PIPELINES:
        if rows > tallest or (rows < usual and blocks_per_sm > 1):
            continue
        stages = min(stages, pl.cdiv(sizes.batch, rows))
        for out_stages in 2, 1:
            tiling = FCTiling(rows, columns, stages, out_stages=out_stages)
            if blocks_per_sm * smem(tiling) <= SMEM_PER_SM:
                return tiling
    return _choose_pipeline(sizes, columns, blocks_per_sm - 1, smem)


def _choose_splits(
    sizes: FCSizes,
    features: int,
    tiling: FCTiling,
    smem: SmemOf,
    *,
    row: int,
    start: int,
    join: int,
) -> FCTiling:
    """Choose how many blocks share a slot, to minimize an estimate of the kernel's time.

    A block moves `row` elements for each row, plus `start` bytes. Splitting at all costs `join`.
    """
    blocks = sizes.slots * pl.cdiv(features, tiling.columns)
    count = pl.cdiv(sizes.batch, tiling.rows)
    room = NUM_SMS * min(SMEM_PER_SM // smem(tiling), _MAX_BLOCKS_PER_SM)
    tile_bytes = tiling.rows * row * sizes.dtype.itemsize

    def cost(splits: int) -> float:
        each = _START_BYTES + start + pl.cdiv(count, splits) * (_TILE_BYTES + tile_bytes // 2)
        traffic = blocks * (splits * start + count * tile_bytes) / NUM_SMS
        # The slower of the blocks and the memory sets the time, and the two overlap imperfectly.
        return math.hypot(pl.cdiv(blocks * splits, room) * each, traffic) + join * (splits > 1)

    return tiling._replace(splits=min(range(1, min(count, room) + 1), key=cost))
