"""A *team* is a few neighbouring threads that together hold one dense row, or a slice of one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import lanes
from pallas_kernels.lanes import Vector
from pallas_kernels.launch import Ref


class Teams(NamedTuple):
    """How a block's threads share out a row. Any left over after the last team are idle."""

    size: int  # Threads in a team.
    pieces: int  # Each thread holds this many pieces of a slice,
    span: int  # of this many consecutive columns.

    @property
    def number(self) -> int:
        return lanes.THREADS // self.size

    @property
    def columns(self) -> int:
        """The width of a slice."""
        return self.size * self.pieces * self.span

    def place(self) -> tuple[Array, Array]:
        """Each thread's team, and its place in it."""
        return lanes.divide(lanes.index(), self.size)

    def zeros(self) -> Vector:
        return [lanes.full(0, jnp.float32)] * (self.pieces * self.span)

    def share(self, first: Array | int, width: int) -> "Share":
        """Each thread's part of the slice that begins at column `first` of `width`."""
        team, place = self.place()
        starts = [first + (place + n * self.size) * self.span for n in range(self.pieces)]
        return Share(starts, [(team < self.number) & (at < width) for at in starts], self.span)


class Share(NamedTuple):
    """The columns that a thread holds."""

    starts: list[Array]
    exists: list[Array]
    span: int

    def load(self, ref: Ref, row: ArrayLike, mask: ArrayLike, **options: Any) -> Vector:
        """Its part of a row as float32, or zeros if masked off."""
        return [
            x.astype(jnp.float32)
            for start, exists in zip(self.starts, self.exists, strict=True)
            for x in load_many(ref, (row, start), self.span, exists & mask, **options)
        ]

    def store(
        self, ref: Ref, row: ArrayLike, values: Vector, mask: ArrayLike, **options: Any
    ) -> None:
        for n, (start, exists) in enumerate(zip(self.starts, self.exists, strict=True)):
            piece = values[n * self.span : (n + 1) * self.span]
            store_many(ref, (row, start), piece, exists & mask, **options)


def aligned_span(width: int, dtype: DTypeLike) -> int:
    """The most elements that one instruction can move, in any row of this width."""
    return math.gcd(width, lanes.VECTOR_BYTES // jnp.dtype(dtype).itemsize)


def load_many(
    ref: Ref, at: Sequence[ArrayLike], count: int, mask: ArrayLike = True, **options: Any
) -> Vector:
    """`lanes.load`, with as many instructions as it takes."""
    step, (*row, start) = aligned_span(count, ref.dtype), at
    places = ((*row, jnp.add(start, n) if n else start) for n in range(0, count, step))
    return [x for place in places for x in lanes.load(ref, place, mask, step, **options)]


def store_many(
    ref: Ref, at: Sequence[ArrayLike], values: Vector, mask: ArrayLike, **options: Any
) -> None:
    """`lanes.store`, likewise."""
    step, (*row, start) = aligned_span(len(values), ref.dtype), at
    for n in range(0, len(values), step):
        lanes.store(
            ref, (*row, jnp.add(start, n) if n else start), values[n : n + step], mask, **options
        )


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def board(teams: Teams) -> pl.MemoryRef:
    """Shared memory in which each team can show a slice to the others."""
    return plgpu.SMEM((teams.number, teams.columns), jnp.float32)


def running_sums(
    teams: Teams, board: Ref, sums: Vector, joins: Callable[[Array], ArrayLike]
) -> tuple[Vector, Vector]:
    """Each team's `sums` plus those of the earlier teams that it `joins`, which have no gap.

    Returns that total, and the total of the team just before.
    """
    team, share = teams.place()[0], teams.share(0, teams.columns)

    def show(sums: Vector) -> Vector:
        share.store(board, team, sums, True)
        lanes.sync()
        return sums

    def double(step: Array, sums: Vector) -> Vector:
        earlier = team - (jnp.int32(1) << step)
        theirs = share.load(board, earlier, (earlier >= 0) & joins(jnp.maximum(earlier, 0)))
        lanes.sync()
        return show(add(theirs, sums))

    steps = (teams.number - 1).bit_length()
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(steps), double, show(sums))
    return sums, share.load(board, team - 1, team > 0)
