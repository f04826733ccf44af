"""How a reduction is shared among threads and blocks, so that enough loads are in flight."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.lanes import THREADS, VECTOR_BYTES
from pallas_kernels.sizes import floor_power_of_2

_LOADS = 8  # Loads in flight in each thread. Twice as many if they are narrower than 8 bytes.
_BYTES_IN_FLIGHT = 2**23  # What the whole GPU needs in flight to hide the memory's latency.
_FEW_ROUNDS = 4  # This many rounds of loads take less time than a second launch.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_SMALL_BYTES = 2**20  # Up to this size, latency matters more than using whole cache lines.


class ReduceTiling(NamedTuple):
    width: int  # Elements in a load.
    group_size: int  # Threads that share an item.
    splits: int  # The parts into which the reduced axis is split. Another launch combines them.
    unroll: int  # Loads of one item that a thread has in flight.
    items: int  # Items that a group works on at once.
    merged: int = 1  # Rows that the column kernel reads as one. Another launch combines them too.

    @property
    def groups(self) -> int:
        return THREADS // self.group_size

    def blocks(self, items: int) -> int:
        return pl.cdiv(items, self.groups * self.items)

    def items_across(self, inner: int) -> int:
        """The vectors in a row of `inner` columns, padded so that blocks share no cache line."""
        vectors = inner // self.width
        together = min(self.groups, pl.next_power_of_2(vectors))
        return pl.cdiv(vectors, together) * together


def for_rows(rows: int, length: int, itemsize: int) -> ReduceTiling:
    """If `width` does not divide `length`, a group needs `width` threads to read the row's ends."""
    widest = VECTOR_BYTES // itemsize
    width = widest if length >= widest**2 else math.gcd(length, widest)
    vectors = length // width
    in_a_line = min(vectors, _LINE_BYTES // VECTOR_BYTES)
    neighbours = in_a_line if length * itemsize > _SECTOR_BYTES else 1
    group_size = min(floor_power_of_2(max(vectors // _LOADS, neighbours)), THREADS)
    return _with_splits(rows, vectors, width, group_size, itemsize)


def for_columns(outer: int, length: int, inner: int, itemsize: int) -> ReduceTiling:
    """If a second launch is needed anyway, merge rows until they fill whole 16-byte vectors."""
    unmerged = _for_unmerged_columns(outer, length, inner, itemsize)
    if unmerged.splits == 1:
        return unmerged
    merged = VECTOR_BYTES // itemsize // unmerged.width
    if outer > 1:  # Each matrix has to start at a whole vector.
        merged = math.gcd(merged, length)
    tiling = _for_unmerged_columns(outer, length // merged, merged * inner, itemsize)
    return tiling._replace(merged=merged)


def _for_unmerged_columns(outer: int, length: int, inner: int, itemsize: int) -> ReduceTiling:
    """Adjacent threads read one cache line of a row, and the other threads read the next rows."""
    width = math.gcd(inner, VECTOR_BYTES // itemsize)
    if outer * length * inner * itemsize <= _SMALL_BYTES:
        group_size = min(THREADS, floor_power_of_2(length // _LOADS))
    else:
        in_a_line = min(_LINE_BYTES // (width * itemsize), pl.next_power_of_2(inner // width))
        group_size = min(THREADS // in_a_line, floor_power_of_2(length // (2 * _LOADS)))
    return _with_splits(outer * inner // width, length, width, group_size, itemsize)


def _with_splits(
    items: int, vectors: int, width: int, group_size: int, itemsize: int
) -> ReduceTiling:
    """Split long items if they are few, and take several short ones at once if they are many."""
    loads = _LOADS if width * itemsize >= 8 else 2 * _LOADS
    enough_blocks = _BYTES_IN_FLIGHT // (THREADS * loads * width * itemsize)
    blocks, steps = pl.cdiv(items * group_size, THREADS), pl.cdiv(vectors, group_size)
    splits = 1
    if blocks < enough_blocks and steps > _FEW_ROUNDS * loads:
        # With more splits, the last blocks would run in a second, mostly empty wave.
        splits = min(3 * enough_blocks // (2 * blocks), steps // loads)
    steps = pl.cdiv(steps, splits)
    unroll = pl.cdiv(steps, pl.cdiv(steps, loads))
    at_once = min(loads // unroll, blocks // enough_blocks, _LOADS // 2)
    return ReduceTiling(width, group_size, splits, unroll, max(at_once, 1))
