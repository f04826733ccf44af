"""The row kernel and the column kernel.

An *item* is one part of one row, or of a vector of adjacent columns. A *team* of threads takes
turns along it, each keeping float32 totals, and then combines those. The shape fixes the order.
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
from pallas_kernels.reduce.tiling import Tiling

Reader = Callable[[Array], Vector]  # Loads a thread's vector of one item at a given step.


class Monoid(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: float

    def add(self, total: Vector, loaded: Vector) -> Vector:
        return list(map(self.combine, total, _widen(loaded)))


def rows(x: Array, monoid: Monoid, dtype: DTypeLike, tiling: Tiling, interpret: bool) -> Array:
    """Reduce `[rows, length]` to `[rows * parts]`."""
    (height, length), (width, team, parts, *_) = x.shape, tiling
    count = height * parts

    def kernel(x: Ref, out: Ref) -> None:
        slot, member = lanes.divide(lanes.index(), team)
        load = functools.partial(lanes.load, x, fill=monoid.identity)

        def begin(item: Array) -> tuple[Reader, Vector]:
            """Vectors must be aligned, so what lies outside them is read at once, singly."""
            row, part = lanes.divide(item, parts)
            start = -(row * length) & (width - 1)
            stop = start + ((length - start) & -width)

            def read(step: Array) -> Vector:
                column = start + ((step * parts + part) * team + member) * width
                return load((row, column), (item < count) & (column < stop), width)

            if length % width == 0:
                return read, []
            first = (item < count) & (part == 0)
            head = load((row, member), first & (member < start))
            return read, head + load((row, stop + member), first & (stop + member < length))

        items = _own_items(slot, tiling)
        readers, ends = zip(*map(begin, items), strict=True)
        middles = _accumulate(readers, length // width, monoid, tiling)
        totals = [
            functools.reduce(monoid.combine, middle + _widen(end))
            for middle, end in zip(middles, ends, strict=True)
        ]
        for item, total in zip(items, lanes.reduce(monoid.combine, totals, team), strict=True):
            lanes.store(out, [item], [total], (item < count) & (member == 0))

    out, grid = jax.ShapeDtypeStruct((count,), dtype), {"block": tiling.blocks(count)}
    return lanes.launch(kernel, [x], out, grid=grid, name="reduce_rows", interpret=interpret)


def columns(x: Array, monoid: Monoid, dtype: DTypeLike, tiling: Tiling, interpret: bool) -> Array:
    """Reduce `[outer, length, inner]` to `[outer, parts, joined * inner]`."""
    outer, (width, team, parts, *_, joined) = len(x), tiling
    (length, left_over), inner = divmod(x.shape[1], joined), joined * x.shape[2]
    across = tiling.items_across(inner)
    per_store = min(width, lanes.VECTOR_BYTES // jnp.dtype(dtype).itemsize)

    def kernel(x: Ref, out: Ref) -> None:
        member, slot = lanes.divide(lanes.index(), tiling.teams)
        load = functools.partial(lanes.load, x, fill=monoid.identity)

        def locate(item: Array) -> tuple[Array, Array, Array, Array]:
            rest, vector = lanes.divide(item, across)
            matrix, part = lanes.divide(rest, parts)
            return matrix, part, vector * width, (matrix < outer) & (vector * width < inner)

        def read(matrix: Array, part: Array, column: Array, exists: Array, step: Array) -> Vector:
            row = (step * parts + part) * team + member
            return load((matrix, row * joined, column), exists & (row < length), width)

        def read_left_over(matrix: Array, part: Array, column: Array, exists: Array) -> Vector:
            """The last rows are too few to join, and may end within a vector."""
            first, size = exists & (part == 0) & (member == 0), left_over * x.shape[2]
            columns = [column + n for n in range(width)]
            return [load((matrix, length * joined, c), first & (c < size))[0] for c in columns]

        places = [locate(item) for item in _own_items(slot, tiling)]
        vectors = _accumulate([functools.partial(read, *p) for p in places], length, monoid, tiling)
        for place, vector in zip(places, vectors, strict=True):
            whole = monoid.add(vector, read_left_over(*place)) if left_over else vector
            totals = lanes.reduce(monoid.combine, whole, stride=tiling.teams)
            matrix, part, column, exists = place
            for n in range(0, width, per_store):
                some = totals[n : n + per_store]
                lanes.store(out, (matrix, part, column + n), some, exists & (member == 0))

    out = jax.ShapeDtypeStruct((outer, parts, inner), dtype)
    grid = {"block": tiling.blocks(outer * parts * across)}
    return lanes.launch(kernel, [x], out, grid=grid, name="reduce_columns", interpret=interpret)


def _own_items(slot: Array, tiling: Tiling) -> list[Array]:
    """The items of the team in this slot of the block."""
    first = lax.axis_index("block") * (tiling.teams * tiling.items) + slot
    return [first + n * tiling.teams for n in range(tiling.items)]


def _accumulate(
    readers: Sequence[Reader], vectors: int, monoid: Monoid, tiling: Tiling
) -> list[Vector]:
    """For each item, the total of this thread's share of its `vectors`."""

    def add_round(done: Array, totals: list[Vector]) -> list[Vector]:
        # All of a round's loads are in flight before the first is used.
        steps = [done * tiling.unroll + n for n in range(tiling.unroll)]
        loaded = [[read(step) for step in steps] for read in readers]
        return [functools.reduce(monoid.add, *pair) for pair in zip(loaded, totals, strict=True)]

    rounds = pl.cdiv(vectors, tiling.parts * tiling.team * tiling.unroll)
    start = [[lanes.full(monoid.identity, jnp.float32)] * tiling.width] * len(readers)
    return lax.fori_loop(jnp.int32(0), jnp.int32(rounds), add_round, start)


def _widen(vector: Vector) -> Vector:
    return [lax.convert_element_type(x, jnp.float32) for x in vector]
