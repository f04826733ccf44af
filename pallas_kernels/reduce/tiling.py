"""How a reduction is shared among threads and blocks, so that enough loads are in flight."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.lanes import THREADS, VECTOR_BYTES
from pallas_kernels.sizes import power_of_2_within

_LOADS = 8  # In flight in each thread. Twice as many if they are narrow.
_BYTES_IN_FLIGHT = 2**23  # Over the whole card, to hide the memory's latency.
_FEW_ROUNDS = 4  # Of loads. These take less time than a second launch.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_SMALL_BYTES = 2**20  # Here latency counts, and wasted parts of cache lines do not.


class Tiling(NamedTuple):
    width: int  # Elements in a load.
    team: int  # Threads that share an item.
    parts: int  # Into which the reduced axis is split. Another launch combines them.
    unroll: int  # Loads of one item that a thread has in flight.
    items: int  # That a team works on at once.
    joined: int = 1  # Rows that the column kernel reads as one. Another launch combines them too.

    @property
    def teams(self) -> int:
        """In a block."""
        return THREADS // self.team

    def blocks(self, items: int) -> int:
        return pl.cdiv(items, self.teams * self.items)

    def items_across(self, inner: int) -> int:
        """The vectors in a row of `inner` columns, padded so that blocks share no cache line."""
        vectors = inner // self.width
        together = min(self.teams, pl.next_power_of_2(vectors))
        return pl.cdiv(vectors, together) * together


def for_rows(rows: int, length: int, itemsize: int) -> Tiling:
    """Where `width` does not divide `length`, a team has a thread for each element of a vector."""
    widest = VECTOR_BYTES // itemsize
    width = widest if length >= widest**2 else math.gcd(length, widest)
    vectors = length // width
    neighbours = (
        min(vectors, _LINE_BYTES // VECTOR_BYTES) if length * itemsize > _SECTOR_BYTES else 1
    )
    team = min(power_of_2_within(max(vectors // _LOADS, neighbours)), THREADS)
    return _complete(rows, vectors, width, team, itemsize)


def for_columns(outer: int, length: int, inner: int, itemsize: int) -> Tiling:
    """If there is a second launch anyway, join as many rows as it takes to fill whole vectors."""
    apart = _down_columns(outer, length, inner, itemsize)
    if apart.parts == 1:
        return apart
    joined = VECTOR_BYTES // itemsize // apart.width
    if outer > 1:  # Each matrix has to start at a whole vector.
        joined = math.gcd(joined, length)
    return _down_columns(outer, length // joined, joined * inner, itemsize)._replace(joined=joined)


def _down_columns(outer: int, length: int, inner: int, itemsize: int) -> Tiling:
    """Adjacent threads read a cache line of one row, and the rest of the block lies below them."""
    width = math.gcd(inner, VECTOR_BYTES // itemsize)
    if outer * length * inner * itemsize <= _SMALL_BYTES:
        team = min(THREADS, power_of_2_within(length // _LOADS))
    else:
        in_a_line = min(_LINE_BYTES // (width * itemsize), pl.next_power_of_2(inner // width))
        team = min(THREADS // in_a_line, power_of_2_within(length // (2 * _LOADS)))
    return _complete(outer * inner // width, length, width, team, itemsize)


def _complete(items: int, vectors: int, width: int, team: int, itemsize: int) -> Tiling:
    """Split long items if they are few, and take several short ones at once if they are many."""
    loads = _LOADS if width * itemsize >= 8 else 2 * _LOADS
    enough_blocks = _BYTES_IN_FLIGHT // (THREADS * loads * width * itemsize)
    blocks, steps = pl.cdiv(items * team, THREADS), pl.cdiv(vectors, team)
    parts = 1
    if blocks < enough_blocks and steps > _FEW_ROUNDS * loads:
        # With more, the last blocks would have to wait for room, and then run alone.
        parts = min(3 * enough_blocks // (2 * blocks), steps // loads)
    steps = pl.cdiv(steps, parts)
    unroll = pl.cdiv(steps, pl.cdiv(steps, loads))
    at_once = min(loads // unroll, blocks // enough_blocks, _LOADS // 2)
    return Tiling(width, team, parts, unroll, max(at_once, 1))
