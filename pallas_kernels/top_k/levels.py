"""The candidates of each level: groups of a row, each with its position and its best key.

A *tier* is an array that a level can read: `tiers[n]` has the best of every n entries of each row,
and `tiers[1]` is the input.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.top_k import rows
from pallas_kernels.top_k.config import Config

_LOADS = 8  # That a thread has in flight. More would cost a multiprocessor its fourth block.


class Level(NamedTuple):
    row: rows.Row  # Of the input, or of stored maxima.
    span: int  # How many of its entries make a candidate.
    fan: int | None  # Candidates in a winner of the level before. The first level takes them all.
    inside: int  # Candidates in the body of the row.
    outside: int  # At most how many lie around it. They skip to the last level.


class Piece(NamedTuple):
    """Candidates that are neighbours, so that one load can bring them all."""

    position: Array  # The first one's number among the groups of its level.
    offset: Array  # Where it starts in the row's body.
    real: Array


def levels(tiers: Mapping[int, Ref], number: Array, k: int, config: Config) -> list[Level]:
    """Each level reads the coarsest of `tiers` that it can."""

    def level(before: int | None, span: int) -> Level:
        tier = max(stored for stored in tiers if stored <= span)
        width = tiers[tier].shape[1]
        fan = before and before // span
        inside = k * fan if fan else pl.cdiv(width, span // tier)
        outside = 2 * config.vector if span == 1 and width % config.vector else 0
        row = rows.row(tiers[tier], number, config.vector)
        return Level(row, span // tier, fan, inside, outside)

    return list(map(level, (None, *config.spans), config.spans))


def candidates(
    level: Level, step: Array, winners: Ref, nowhere: int, order: rows.Order, config: Config
) -> list[tuple[Array, Array]]:
    """A key and a position for each slot. With no candidate left, these are worse than any."""
    slots, threads = config.slots, config.threads
    in_a_load = 1 if level.outside else pl.cdiv(config.vector, level.span)
    count = min(in_a_load, level.fan or slots, slots)  # Of one piece.
    own, lane = lanes.divide(lanes.index(), threads)
    firsts = [(step * slots + n) * threads + lane * count for n in range(0, slots, count)]
    pieces = [_locate(level, first, winners, own) for first in firsts]

    if level.span > config.vector:
        keys = _keys_of_long_groups(level, pieces, order, config.vector)
    else:
        size = count * level.span
        bits = [x for p in pieces for x in level.row.load(p.offset, p.real, size, order)]
        keys = [order.best_key(bits[n : n + level.span]) for n in range(0, len(bits), level.span)]
    starts = [jnp.where(piece.real, piece.position, nowhere - count + 1) for piece in pieces]
    return list(zip(keys, (start + n for start in starts for n in range(count)), strict=True))


def _locate(level: Level, candidate: Array, winners: Ref, own: Array) -> Piece:
    """Where a level's nth candidate lies. `winners[own]` has the positions chosen before."""
    row, width = level.row, level.row.matrix.shape[1]
    position, real = candidate, candidate < level.inside
    if level.fan:
        rank, child = lanes.divide(candidate, level.fan)
        (parent,) = lanes.load(winners, (own, rank), real)
        real &= parent < pl.cdiv(width, level.span * level.fan)
        position = parent * level.fan + child
    offset = position * level.span
    real &= offset < row.length
    if not level.outside:
        return Piece(position, offset, real)

    extra = candidate - level.inside
    around = extra - row.start + jnp.where(extra < row.start, jnp.int32(0), row.length)
    offset = jnp.where(extra < 0, offset, around)
    return Piece(row.start + offset, offset, real | (extra >= 0) & (extra < width - row.length))


def _keys_of_long_groups(
    level: Level, pieces: list[Piece], order: rows.Order, vector: int
) -> list[Array]:
    """Neighbouring threads read each other's groups together, to touch fewer cache lines."""
    row, thread, share = level.row, lanes.index(), level.span // vector
    part = thread & (share - 1)
    offsets = [jnp.where(piece.real, piece.offset, row.length) for piece in pieces]

    def read(owner: Array, keys: list[Array]) -> list[Array]:
        loaded = [
            row.load(offset + part * vector, part * vector < row.length - offset, vector, order)
            for offset in lanes.shuffle(offsets, thread - part + owner)
        ]
        best = lanes.reduce(jnp.maximum, list(map(order.best_key, loaded)), share)
        return [jnp.where(part == owner, new, old) for new, old in zip(best, keys, strict=True)]

    unroll = min(share, pl.cdiv(_LOADS, len(pieces)))
    keys = [lanes.full(0, jnp.int32)] * len(pieces)
    return lax.fori_loop(0, share, lambda n, keys: read(jnp.int32(n), keys), keys, unroll=unroll)
