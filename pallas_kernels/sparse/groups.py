"""Thread groups: a few adjacent threads that hold one dense row, or one slice of its columns."""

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


class ThreadGroups(NamedTuple):
    """How a block is divided into groups. Any threads after the last whole group are idle."""

    size: int  # Threads in a group.
    loads: int  # The vectors of a slice that each thread holds.
    vector_size: int  # The consecutive columns in one vector.

    @property
    def per_block(self) -> int:
        return lanes.THREADS // self.size

    @property
    def columns(self) -> int:
        """The width of a slice."""
        return self.size * self.loads * self.vector_size

    def group_and_rank(self) -> tuple[Array, Array]:
        """Each thread's group, and the thread's rank in that group."""
        return lanes.divide(lanes.thread_idx(), self.size)

    def zeros(self) -> Vector:
        return [lanes.full(0, jnp.float32)] * (self.loads * self.vector_size)

    def own_columns(self, first: Array | int, width: int) -> "ThreadColumns":
        """Each thread's columns of the slice that starts at column `first`, in rows of `width`."""
        group, rank = self.group_and_rank()
        starts = [first + (rank + n * self.size) * self.vector_size for n in range(self.loads)]
        valid = [(group < self.per_block) & (at < width) for at in starts]
        return ThreadColumns(starts, valid, self.vector_size)


class ThreadColumns(NamedTuple):
    """The columns that a thread holds."""

    starts: list[Array]
    valid: list[Array]
    vector_size: int

    def load(self, ref: Ref, row: ArrayLike, mask: ArrayLike, **options: Any) -> Vector:
        """These columns of a row as float32, or zeros where `mask` is false."""
        return [
            x.astype(jnp.float32)
            for start, valid in zip(self.starts, self.valid, strict=True)
            for x in load_many(ref, (row, start), self.vector_size, valid & mask, **options)
        ]

    def store(
        self, ref: Ref, row: ArrayLike, values: Vector, mask: ArrayLike, **options: Any
    ) -> None:
        for n, (start, valid) in enumerate(zip(self.starts, self.valid, strict=True)):
            vector = values[n * self.vector_size : (n + 1) * self.vector_size]
            store_many(ref, (row, start), vector, valid & mask, **options)


def aligned_size(width: int, dtype: DTypeLike) -> int:
    """The most elements that one instruction can move, in any row of this width."""
    return math.gcd(width, lanes.VECTOR_BYTES // jnp.dtype(dtype).itemsize)


def load_many(
    ref: Ref, at: Sequence[ArrayLike], count: int, mask: ArrayLike = True, **options: Any
) -> Vector:
    """`lanes.load`, with as many instructions as it takes."""
    step, (*row, start) = aligned_size(count, ref.dtype), at
    places = ((*row, jnp.add(start, n) if n else start) for n in range(0, count, step))
    return [x for place in places for x in lanes.load(ref, place, mask, step, **options)]


def store_many(
    ref: Ref, at: Sequence[ArrayLike], values: Vector, mask: ArrayLike, **options: Any
) -> None:
    """`lanes.store`, with as many instructions as it takes."""
    step, (*row, start) = aligned_size(len(values), ref.dtype), at
    for n in range(0, len(values), step):
        lanes.store(
            ref, (*row, jnp.add(start, n) if n else start), values[n : n + step], mask, **options
        )


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def scan_buffer(groups: ThreadGroups) -> pl.MemoryRef:
    """Shared memory for `segmented_scan`: one slice for each group."""
    return plgpu.SMEM((groups.per_block, groups.columns), jnp.float32)


def segmented_scan(
    groups: ThreadGroups, buffer: Ref, sums: Vector, same_segment: Callable[[Array], ArrayLike]
) -> tuple[Vector, Vector]:
    """A segmented inclusive scan of `sums` over groups. Return each group's and its predecessor's.

    `same_segment(group)` says whether an earlier group is in this group's segment.
    """
    group, own = groups.group_and_rank()[0], groups.own_columns(0, groups.columns)

    def publish(sums: Vector) -> Vector:
        own.store(buffer, group, sums, True)
        lanes.syncthreads()
        return sums

    def double(step: Array, sums: Vector) -> Vector:
        earlier = group - (jnp.int32(1) << step)
        theirs = own.load(buffer, earlier, (earlier >= 0) & same_segment(jnp.maximum(earlier, 0)))
        lanes.syncthreads()
        return publish(add(theirs, sums))

    steps = (groups.per_block - 1).bit_length()
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(steps), double, publish(sums))
    return sums, own.load(buffer, group - 1, group > 0)
