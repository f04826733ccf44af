"""The row kernel and the column kernel.

A work *item* is one split of a row, or of a vector of adjacent columns. A group of threads strides
along the item with float32 totals, then combines them. The order depends only on the shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import lanes
from pallas_kernels.lanes import Vector
from pallas_kernels.launch import Ref
from pallas_kernels.reduce.tiling import ReduceTiling
from pallas_kernels.sums import sum_in_parts

Reader = Callable[[Array], Vector]  # Loads a thread's vector of one item at a given step.


class Monoid(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: float

    def add(self, total: Vector, loaded: Vector) -> Vector:
        return list(map(self.combine, total, _to_float32(loaded)))


def rows(
    x: Array, monoid: Monoid, dtype: DTypeLike, tiling: ReduceTiling, interpret: bool
) -> Array:
    """Reduce `[rows, length]` to `[rows * splits]`."""
    (height, length), (width, group_size, splits, *_) = x.shape, tiling
    count = height * splits

    def kernel(x: Ref, out: Ref) -> None:
        group, rank = lanes.divide(lanes.thread_idx(), group_size)
        load = functools.partial(lanes.load, x, fill=monoid.identity)

        def begin(item: Array) -> tuple[Reader, Vector]:
            """Return a reader of the row's aligned vectors, and the elements at its two ends."""
            row, split = lanes.divide(item, splits)
            start = -(row * length) & (width - 1)
            stop = start + ((length - start) & -width)

            def read(step: Array) -> Vector:
                column = start + ((step * splits + split) * group_size + rank) * width
                return load((row, column), (item < count) & (column < stop), width)

            if length % width == 0:
                return read, []
            first = (item < count) & (split == 0)
            head = load((row, rank), first & (rank < start))
            return read, head + load((row, stop + rank), first & (stop + rank < length))

        items = _own_items(group, tiling)
        readers, ends = zip(*map(begin, items), strict=True)
        middles = _accumulate(readers, length // width, monoid, tiling)
        totals = [
            functools.reduce(monoid.combine, middle + _to_float32(end))
            for middle, end in zip(middles, ends, strict=True)
        ]
        totals = lanes.reduce(monoid.combine, totals, group_size)
        for item, total in zip(items, totals, strict=True):
            lanes.store(out, [item], [total], (item < count) & (rank == 0))

    out, grid = jax.ShapeDtypeStruct((count,), dtype), {"block": tiling.blocks(count)}
    return lanes.launch(kernel, [x], out, grid=grid, name="reduce_rows", interpret=interpret)


def columns(
    x: Array, monoid: Monoid, dtype: DTypeLike, tiling: ReduceTiling, interpret: bool
) -> Array:
    """Reduce `[outer, length, inner]` to `[outer, splits, merged * inner]`."""
    outer, (width, group_size, splits, *_, merged) = len(x), tiling
    (length, remainder), inner = divmod(x.shape[1], merged), merged * x.shape[2]
    across = tiling.items_across(inner)
    per_store = min(width, lanes.VECTOR_BYTES // jnp.dtype(dtype).itemsize)

    def kernel(x: Ref, out: Ref) -> None:
        rank, group = lanes.divide(lanes.thread_idx(), tiling.groups)
        load = functools.partial(lanes.load, x, fill=monoid.identity)

        def locate(item: Array) -> tuple[Array, Array, Array, Array]:
            rest, vector = lanes.divide(item, across)
            matrix, split = lanes.divide(rest, splits)
            return matrix, split, vector * width, (matrix < outer) & (vector * width < inner)

        def read(matrix: Array, split: Array, column: Array, valid: Array, step: Array) -> Vector:
            row = (step * splits + split) * group_size + rank
            return load((matrix, row * merged, column), valid & (row < length), width)

        def read_remainder(matrix: Array, split: Array, column: Array, valid: Array) -> Vector:
            """The last rows are too few to merge and may end mid-vector, so use scalar loads."""
            first, size = valid & (split == 0) & (rank == 0), remainder * x.shape[2]
            columns = [column + n for n in range(width)]
            return [load((matrix, length * merged, c), first & (c < size))[0] for c in columns]

        places = [locate(item) for item in _own_items(group, tiling)]
        vectors = _accumulate([functools.partial(read, *p) for p in places], length, monoid, tiling)
        for place, vector in zip(places, vectors, strict=True):
            total = monoid.add(vector, read_remainder(*place)) if remainder else vector
            totals = lanes.reduce(monoid.combine, total, stride=tiling.groups)
            matrix, split, column, valid = place
            for n in range(0, width, per_store):
                some = totals[n : n + per_store]
                lanes.store(out, (matrix, split, column + n), some, valid & (rank == 0))

    out = jax.ShapeDtypeStruct((outer, splits, inner), dtype)
    grid = {"block": tiling.blocks(outer * splits * across)}
    return lanes.launch(kernel, [x], out, grid=grid, name="reduce_columns", interpret=interpret)


def _own_items(group: Array, tiling: ReduceTiling) -> list[Array]:
    """The work items of this group of threads."""
    first = lax.axis_index("block") * (tiling.groups * tiling.items) + group
    return [first + n * tiling.groups for n in range(tiling.items)]


def _accumulate(
    readers: Sequence[Reader], vectors: int, monoid: Monoid, tiling: ReduceTiling
) -> list[Vector]:
    """For each item, the total of this thread's share of its `vectors`."""

    def add_round(done: Array, totals: list[Vector]) -> list[Vector]:
        # All of a round's loads are in flight before the first is used.
        steps = [done * tiling.unroll + n for n in range(tiling.unroll)]
        loaded = [[read(step) for step in steps] for read in readers]
        return [functools.reduce(monoid.add, *pair) for pair in zip(loaded, totals, strict=True)]

    rounds = pl.cdiv(vectors, tiling.splits * tiling.group_size * tiling.unroll)
    start = [[lanes.full(monoid.identity, jnp.float32)] * tiling.width] * len(readers)
    return sum_in_parts(rounds, tiling.unroll, add_round, start, monoid.combine)


def _to_float32(vector: Vector) -> Vector:
    return [lax.convert_element_type(x, jnp.float32) for x in vector]
