"""A block takes one *tile* of consecutive entries, however they fall into rows.

It first *stages* the tile in shared memory, one entry to a slot. That is where every index is
checked: an entry that is not to be read gets the index -1, and a weight that says what it adds.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.sizes import MULTIPROCESSORS
from pallas_kernels.sparse.teams import Teams

MOST_SLOTS = 1024  # A thread stages all of its slots at once, in registers.
_LONGEST_RUN = 128
_RESIDENT_BLOCKS = MULTIPROCESSORS * 6  # What runs at once, at about 80 registers a thread.


class Entries(NamedTuple):
    """Entries in the order of their rows. With no `offsets` or `rows`, they are bags."""

    indices: Ref  # int32 [capacity], or [bags, length]. A negative one is padding.
    values: Ref | None = None  # Shaped alike, or None for ones.
    offsets: Ref | None = None  # Ascending, from 0 or more to the capacity or less.
    rows: Ref | None = None  # Each entry's row. One past the end has no effect.


class Tiling(NamedTuple):
    """How the entries are dealt out: a tile to each block, and a run of its slots to each team."""

    teams: Teams
    batch: int  # The rows that a team asks for before it waits for the first.
    run: int  # A multiple of that.
    tile: int
    splits_rows: bool = False  # If so, the slot after the tile has the next entry's row.

    @property
    def slots(self) -> int:
        return self.teams.number * self.run

    def first_slot(self) -> Array:
        """Where each thread's run begins. Idle threads follow the last team."""
        return jnp.minimum(self.teams.place()[0], self.teams.number - 1) * self.run


def choose_run(entries: int, teams: Teams) -> int:
    """The longest that still fills the card, since every block starts with a search and a wait."""
    filling = 8 * pl.cdiv(entries, 8 * _RESIDENT_BLOCKS * teams.number)
    return min(filling, _LONGEST_RUN, MOST_SLOTS // teams.number // 8 * 8)


class Staged(NamedTuple):
    rows: Ref  # Ascending. Spare entries and unused slots have the number of rows.
    indices: Ref
    weights: Ref  # Zero for padding, and NaN for an index past the end.


def staging(tiling: Tiling) -> Staged:
    shape = (pl.cdiv(tiling.slots, lanes.THREADS) * lanes.THREADS,)
    return Staged(*(plgpu.SMEM(shape, dtype) for dtype in (jnp.int32, jnp.int32, jnp.float32)))


def stage(
    entries: Entries, staged: Staged, number: Array, tiling: Tiling, *, shape: tuple[int, int]
) -> None:
    """Fill the slots from the tile of this `number`, for a sparse matrix of this `shape`."""
    first = number * tiling.tile
    left = entries.indices.size - first
    slots = [lanes.index() + n for n in range(0, tiling.slots, lanes.THREADS)]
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
        real, fits = inside & (row < shape[0]) & (index >= 0), index < shape[1]
        row = jnp.where(slot < known, row, jnp.int32(shape[0]))
        index = jnp.where(real & fits, index, jnp.int32(-1))
        weight = jnp.where(real, jnp.where(fits, weight.astype(jnp.float32), nan), zero)
        for ref, value in zip(staged, (row, index, weight), strict=True):
            lanes.store(ref, (slot,), [value])
    lanes.sync()


def _search(offsets: Ref, positions: list[Array], lowest: Array, highest: Array) -> list[Array]:
    """For each position between two bounds, how many rows end at it or before."""
    low, high = _search_by_warp(offsets, [lowest, highest])

    def halve(_: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        doubt, rows = state
        step = doubt - (doubt >> 1)
        ends = [lanes.load(offsets, (row + step,))[0] for row in rows]
        passed = zip(rows, ends, positions, strict=True)
        return doubt - step, [jnp.where(end <= at, row + step, row) for row, end, at in passed]

    steps = 32 - lanes.scalar(lax.clz(high - low))
    return lax.fori_loop(jnp.int32(0), steps, halve, (high - low, [low] * len(positions)))[1]


def _search_by_warp(offsets: Ref, positions: list[Array]) -> list[Array]:
    """The same for positions that all threads share. A step tries 32 rows, and so finds 5 bits."""
    total, lane = offsets.size - 1, lanes.index() & lanes.WARP - 1
    steps = pl.cdiv(total.bit_length(), 5)

    def refine(step: Array, rows: list[Array]) -> list[Array]:
        shift = 5 * (steps - 1 - step)
        tried = [lane < (total - row) >> shift for row in rows]
        ends = [
            lanes.load(offsets, (row + (lane + 1 << shift),), mask)[0]
            for row, mask in zip(rows, tried, strict=True)
        ]
        return [
            row + (lanes.count_ones(lanes.ballot(mask & (end <= at))) << shift)
            for row, mask, end, at in zip(rows, tried, ends, positions, strict=True)
        ]

    start = [lanes.full(0, jnp.int32)] * len(positions)
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), refine, start)
