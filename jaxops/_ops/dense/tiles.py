"""Loop over a matrix of scores tile by tile, so that it is never held whole.

On a mesh, a long axis is viewed as `[shards, length]`, and a block takes the same range of every
shard. XLA then slices on each device, whichever mesh axes shard that axis, and gathers nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._dispatch import sharding
from jaxops._dispatch.sharding import MeshAxes
from jaxops._dispatch.target import Target, find_mesh

State = TypeVar("State")

_CPU_TILE, _ACCELERATOR_TILE = 2**22, 2**26  # Scores in a tile. A CPU's tile fits its cache.
_FEW_TILES = 2  # Up to here, the product is computed at once.
# Automatic mesh axes may not shard a tile, so it grows with at most this many of their devices.
_MOST_GUESSED = 8


class Block(NamedTuple):
    """A range of each of the `shards` equal parts of an axis."""

    shards: int
    start: Array | int
    length: int

    def take(self, x: Array, axis: int = 0) -> Array:
        if self.shards == 1:  # With an axis of length 1, XLA copies all of x to change its layout.
            return lax.dynamic_slice_in_dim(x, self.start, self.length, axis)
        shards = self._by_shard(x, axis)
        ranges = lax.dynamic_slice_in_dim(shards, self.start, self.length, axis + 1)
        return lax.collapse(ranges, axis, axis + 2)

    def put(self, x: Array, new: Array, axis: int = 0) -> Array:
        """`x`, with this block replaced."""
        old, ranges = self._by_shard(x, axis), self._by_shard(new.astype(x.dtype), axis)
        return lax.dynamic_update_slice_in_dim(old, ranges, self.start, axis + 1).reshape(x.shape)

    def firsts(self, size: int) -> Array:
        """Where each of the block's ranges starts, along an axis of this size."""
        return jnp.arange(0, size, size // self.shards, jnp.int32) + self.start

    def _by_shard(self, x: Array, axis: int) -> Array:
        each = x.shape[axis] // self.shards
        return x.reshape(*x.shape[:axis], self.shards, each, *x.shape[axis + 1 :])


class Axis(NamedTuple):
    """An axis of `shards` parts with `size` entries each, to be cut into blocks of `length`."""

    shards: int
    size: int
    length: int

    def fold(self, body: Callable[[State, Block], State], state: State, start: int = 0) -> State:
        """`state = body(state, block)` for each block from `start` on, in order."""
        count, rest = divmod(self.size - start, self.length)

        def step(n: Array | int, state: State) -> State:
            return body(state, Block(self.shards, start + n * self.length, self.length))

        if count == 1:
            state = step(0, state)
        elif count:  # Not a scan, which would hoist and stack every block of an inner loop.
            state = lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)
        return body(state, Block(self.shards, self.size - rest, rest)) if rest else state


class Placement(NamedTuple):
    """Where a product runs, and the explicit mesh axes that shard its rows and its columns."""

    target: Target
    rows: MeshAxes
    columns: MeshAxes

    @staticmethod
    def of(left: Array, right: Array, column_axis: int, target: Target) -> "Placement":
        """A mesh axis that shards both operands stays with the right one."""
        columns = sharding.explicit_spec(right)[column_axis]
        rows = tuple(name for names in sharding.explicit_spec(left)[:-1] for name in names)
        return Placement(target, sharding.without(rows, [columns]), columns)

    def flatten(self, x: Array, batch_rank: int) -> Array:
        """`x` with one axis of rows, resharded now so that no loop has to gather it."""
        x = x.reshape(math.prod(x.shape[:batch_rank]), *x.shape[batch_rank:])
        if not self.target.mesh.are_all_axes_explicit:
            return x
        by_rows = NamedSharding(find_mesh(x), PartitionSpec(self.rows))
        return lax.with_sharding_constraint(x, by_rows)

    def cut(self, rows: int, depth: int, columns: int, most_rows: int) -> tuple[Axis, Axis] | None:
        """Tiles for `[rows, depth] @ [depth, columns]`, or None if it is best computed at once.

        A device's part of a tile has at most `most_rows` rows, unless it spans all the columns.
        """
        mesh = self.target.mesh
        tile = _CPU_TILE if self.target.platform == "cpu" else _ACCELERATOR_TILE
        symbolic = any(map(jax.export.is_symbolic_dim, (rows, depth, columns)))
        if symbolic or rows * columns <= _FEW_TILES * tile:
            return None

        def axis(size: int, names: MeshAxes, most: int) -> Axis:
            shards = math.gcd(size, sharding.count_shards(mesh, (*names, *mesh.auto_axes)))
            each = size // shards
            return Axis(shards, each, _block_length(each, max(most // shards, 1)))

        guessed = min(sharding.count_shards(mesh, mesh.auto_axes), _MOST_GUESSED)
        row_devices = guessed * sharding.count_shards(mesh, self.rows)
        scores = tile * row_devices * sharding.count_shards(mesh, self.columns)
        down = axis(rows, self.rows, max(most_rows, tile // max(columns, depth)) * row_devices)
        # A block of the right operand is copied, so it must be no larger than a tile either.
        return down, axis(columns, self.columns, scores // max(down.shards * down.length, depth))


def _block_length(size: int, most: int) -> int:
    """Prefer a divisor: a shorter last block is compiled again, and takes memory of its own."""
    fewest = -(-size // most)
    count = next((count for count in range(fewest, 2 * fewest) if size % count == 0), fewest)
    return -(-size // count)
