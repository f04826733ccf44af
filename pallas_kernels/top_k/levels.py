"""The candidates of each level: groups of a row, each with its position and its best key.

Levels read from a *pyramid*: `pyramid[n]` holds the best of every n entries of each row, and
`pyramid[1]` is the input.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.top_k import rows
from pallas_kernels.top_k.tiling import TopKTiling

_LOADS = 8  # Loads in flight in each thread. With more, four blocks would not fit on an SM.


class Level(NamedTuple):
    row: rows.Row  # A row of the input, or of precomputed maxima.
    group_size: int  # The entries of `row` in one candidate.
    fan_out: int | None  # Candidates in each winner of the previous level. None at the first level.
    inside: int  # Candidates in the row's aligned body.
    outside: int  # A bound on the entries in the row's unaligned ends. Only the last level has any.


class Adjacent(NamedTuple):
    """Candidates that are adjacent in memory, so that one load reads them all."""

    position: Array  # The index of the first candidate among the groups of its level.
    offset: Array  # Where the first candidate starts in the row's body.
    valid: Array


def levels(pyramid: Mapping[int, Ref], number: Array, k: int, tiling: TopKTiling) -> list[Level]:
    """Each level reads the coarsest array of the pyramid that it can."""

    def level(before: int | None, group_size: int) -> Level:
        stride = max(n for n in pyramid if n <= group_size)
        width = pyramid[stride].shape[1]
        fan_out = before and before // group_size
        inside = k * fan_out if fan_out else pl.cdiv(width, group_size // stride)
        outside = 2 * tiling.vector if group_size == 1 and width % tiling.vector else 0
        row = rows.row(pyramid[stride], number, tiling.vector)
        return Level(row, group_size // stride, fan_out, inside, outside)

    return list(map(level, (None, *tiling.group_sizes), tiling.group_sizes))


def candidates(
    level: Level, step: Array, winners: Ref, sentinel: int, order: rows.KeyOrder, tiling: TopKTiling
) -> list[tuple[Array, Array]]:
    """This thread's (key, position) pairs at one step. Missing candidates get the worst pair."""
    items, threads = tiling.items, tiling.threads
    in_a_load = 1 if level.outside else pl.cdiv(tiling.vector, level.group_size)
    count = min(in_a_load, level.fan_out or items, items)  # Candidates in each load.
    own, lane = lanes.divide(lanes.thread_idx(), threads)
    firsts = [(step * items + n) * threads + lane * count for n in range(0, items, count)]
    loads = [_locate(level, first, winners, own) for first in firsts]

    if level.group_size > tiling.vector:
        keys = _keys_of_long_groups(level, loads, order, tiling.vector)
    else:
        size = level.group_size
        bits = [x for p in loads for x in level.row.load(p.offset, p.valid, count * size, order)]
        keys = [order.best_key(bits[n : n + size]) for n in range(0, len(bits), size)]
    starts = [jnp.where(load.valid, load.position, sentinel - count + 1) for load in loads]
    return list(zip(keys, (start + n for start in starts for n in range(count)), strict=True))


def _locate(level: Level, candidate: Array, winners: Ref, own: Array) -> Adjacent:
    """Locate a candidate. `winners[own]` holds the positions that the previous level chose."""
    row, width = level.row, level.row.matrix.shape[1]
    position, valid = candidate, candidate < level.inside
    if level.fan_out:
        rank, child = lanes.divide(candidate, level.fan_out)
        (parent,) = lanes.load(winners, (own, rank), valid)
        valid &= parent < pl.cdiv(width, level.group_size * level.fan_out)
        position = parent * level.fan_out + child
    offset = position * level.group_size
    valid &= offset < row.length
    if not level.outside:
        return Adjacent(position, offset, valid)

    extra = candidate - level.inside
    around = extra - row.start + jnp.where(extra < row.start, jnp.int32(0), row.length)
    offset = jnp.where(extra < 0, offset, around)
    return Adjacent(row.start + offset, offset, valid | (extra >= 0) & (extra < width - row.length))


def _keys_of_long_groups(
    level: Level, loads: list[Adjacent], order: rows.KeyOrder, vector: int
) -> list[Array]:
    """Adjacent threads read each group together, which coalesces the loads."""
    row, thread, readers = level.row, lanes.thread_idx(), level.group_size // vector
    part = thread & (readers - 1)
    offsets = [jnp.where(load.valid, load.offset, row.length) for load in loads]

    def read(owner: Array, keys: list[Array]) -> list[Array]:
        loaded = [
            row.load(offset + part * vector, part * vector < row.length - offset, vector, order)
            for offset in lanes.shuffle(offsets, thread - part + owner)
        ]
        best = lanes.reduce(jnp.maximum, list(map(order.best_key, loaded)), readers)
        return [jnp.where(part == owner, new, old) for new, old in zip(best, keys, strict=True)]

    unroll = min(readers, pl.cdiv(_LOADS, len(loads)))
    keys = [lanes.full(0, jnp.int32)] * len(loads)
    return lax.fori_loop(0, readers, lambda n, keys: read(jnp.int32(n), keys), keys, unroll=unroll)
