"""A block takes one *tile* of consecutive entries, regardless of where rows begin and end.

The block first stages the tile in shared memory, one entry in each *slot*, and checks every index.
An entry that must not be read gets the index -1, and a weight of zero or NaN.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.sizes import NUM_SMS
from pallas_kernels.sparse.groups import ThreadGroups

MAX_SLOTS = 1024  # A thread stages all of its slots at once, in registers.
_MAX_RUN = 128
_RESIDENT_BLOCKS = NUM_SMS * 6  # The blocks that run at once, at about 80 registers a thread.


class Entries(NamedTuple):
    """A sparse matrix's entries, sorted by row. Without `offsets` or `rows`, they are bags."""

    indices: Ref  # int32 [capacity], or [bags, length]. A negative one is padding.
    values: Ref | None = None  # The same shape as `indices`, or None for ones.
    offsets: Ref | None = None  # Non-decreasing, and between 0 and the capacity.
    rows: Ref | None = None  # Each entry's row. An entry whose row is past the end is ignored.


class SparseTiling(NamedTuple):
    """How entries are divided: a tile for each block, and a run of its slots for each group."""

    groups: ThreadGroups
    unroll: int  # The dense rows that a group has in flight.
    run: int  # Slots for each group: a multiple of `unroll`.
    tile: int
    splits_rows: bool = False  # If true, the slot after the tile holds the next entry's row.

    @property
    def slots(self) -> int:
        return self.groups.per_block * self.run

    def first_slot(self) -> Array:
        """Where each thread's run begins. Idle threads use the last group's run."""
        return jnp.minimum(self.groups.group_and_rank()[0], self.groups.per_block - 1) * self.run


def choose_run(entries: int, groups: ThreadGroups) -> int:
    """The longest run that still fills the GPU. Each block pays for a search and a barrier."""
    filling = 8 * pl.cdiv(entries, 8 * _RESIDENT_BLOCKS * groups.per_block)
    return min(filling, _MAX_RUN, MAX_SLOTS // groups.per_block // 8 * 8)


class StagedTile(NamedTuple):
    rows: Ref  # Non-decreasing. Spare entries and unused slots hold the number of rows.
    indices: Ref
    weights: Ref  # Zero for padding, and NaN for an index past the end.


def staging(tiling: SparseTiling) -> StagedTile:
    shape = (pl.cdiv(tiling.slots, lanes.THREADS) * lanes.THREADS,)
    return StagedTile(*(plgpu.SMEM(shape, dtype) for dtype in (jnp.int32, jnp.int32, jnp.float32)))


def stage(
    entries: Entries,
    staged: StagedTile,
    tile: Array,
    tiling: SparseTiling,
    *,
    shape: tuple[int, int],
) -> None:
    """Stage the tile with the index `tile`, for a sparse matrix of this `shape`."""
    first = tile * tiling.tile
    left = entries.indices.size - first
    slots = [lanes.thread_idx() + n for n in range(0, tiling.slots, lanes.THREADS)]
    in_tile = [slot < jnp.minimum(left, tiling.tile) for slot in slots]
    known = jnp.minimum(left, tiling.tile + tiling.splits_rows)
    positions = [first + jnp.minimum(slot, known - 1) for slot in slots]

    def each(ref: Ref) -> list[Array]:
        return [lanes.load(ref, (0, at)[-ref.ndim :])[0] for at in positions]

    indices = each(entries.indices)
    weights = [jnp.float32(1)] * len(slots) if entries.values is None else each(entries.values)
    if entries.offsets is not None:
        rows = _search(entries.offsets, positions, first, first + known - 1)
        (start,) = lanes.load(entries.offsets, (0,))
        in_tile = [inside & (at >= start) for inside, at in zip(in_tile, positions, strict=True)]
    elif entries.rows is not None:
        rows = each(entries.rows)
    else:
        rows = [lanes.divide(at, entries.indices.shape[1])[0] for at in positions]

    zero, nan = jnp.float32(0), jnp.float32(jnp.nan)
    for slot, row, index, weight, inside in zip(
        slots, rows, indices, weights, in_tile, strict=True
    ):
        valid, fits = inside & (row < shape[0]) & (index >= 0), index < shape[1]
        row = jnp.where(slot < known, row, jnp.int32(shape[0]))
        index = jnp.where(valid & fits, index, jnp.int32(-1))
        weight = jnp.where(valid, jnp.where(fits, weight.astype(jnp.float32), nan), zero)
        for ref, value in zip(staged, (row, index, weight), strict=True):
            lanes.store(ref, (slot,), [value])
    lanes.syncthreads()


def _search(offsets: Ref, positions: list[Array], lowest: Array, highest: Array) -> list[Array]:
    """Binary-search the row of each position. All lie between `lowest` and `highest`."""
    low, high = _search_by_warp(offsets, [lowest, highest])

    def halve(_: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        remaining, rows = state
        step = remaining - (remaining >> 1)
        ends = [lanes.load(offsets, (row + step,))[0] for row in rows]
        passed = zip(rows, ends, positions, strict=True)
        return remaining - step, [jnp.where(end <= at, row + step, row) for row, end, at in passed]

    steps = 32 - lanes.scalar(lax.clz(high - low))
    return lax.fori_loop(jnp.int32(0), steps, halve, (high - low, [low] * len(positions)))[1]


def _search_by_warp(offsets: Ref, positions: list[Array]) -> list[Array]:
    """Search the rows of positions that are uniform across the block, trying 32 rows at a step."""
    total, lane = offsets.size - 1, lanes.thread_idx() & lanes.WARP - 1
    steps = pl.cdiv(total.bit_length(), 5)

    def refine(step: Array, rows: list[Array]) -> list[Array]:
        shift = 5 * (steps - 1 - step)
        tried = [lane < (total - row) >> shift for row in rows]
        ends = [
            lanes.load(offsets, (row + (lane + 1 << shift),), mask)[0]
            for row, mask in zip(rows, tried, strict=True)
        ]
        return [
            row + (lanes.popcount(lanes.ballot(mask & (end <= at))) << shift)
            for row, mask, end, at in zip(rows, tried, ends, positions, strict=True)
        ]

    start = [lanes.full(0, jnp.int32)] * len(positions)
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), refine, start)
