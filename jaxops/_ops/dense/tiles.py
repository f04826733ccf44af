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

from jaxops._dispatch import sharding
from jaxops._dispatch.target import Target

State = TypeVar("State")

# The scores in a tile, and the most that are computed at once. A CPU's cache holds either.
_CPU_SCORES, _ACCELERATOR_SCORES = (2**22, 2**23), (2**26, 2**26)


class Block(NamedTuple):
    """A range of each of the `shards` equal parts of an axis."""

    shards: int
    start: Array | int
    length: int

    def take(self, x: Array, axis: int = 0) -> Array:
        if self.shards == 1:  # With an axis of length 1, XLA copies all of x to change its layout.
            return lax.dynamic_slice_in_dim(x, self.start, self.length, axis)
        ranges = lax.dynamic_slice_in_dim(self._split(x, axis), self.start, self.length, axis + 1)
        return lax.collapse(ranges, axis, axis + 2)

    def put(self, x: Array, new: Array, axis: int = 0) -> Array:
        """`x`, with this block replaced."""
        whole, ranges = self._split(x, axis), self._split(new.astype(x.dtype), axis)
        return lax.dynamic_update_slice_in_dim(whole, ranges, self.start, axis + 1).reshape(x.shape)

    def firsts(self, size: int) -> Array:
        """Where each of the block's ranges starts, along an axis of this size."""
        return jnp.arange(0, size, size // self.shards, jnp.int32) + self.start

    def _split(self, x: Array, axis: int) -> Array:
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


def cut(
    target: Target, rows: int, depth: int, columns: int, *, most_rows: int
) -> tuple[Axis, Axis] | None:
    """Tiles for `[rows, depth] @ [depth, columns]`, or None if it is best computed at once.

    On each device, a tile has at most `most_rows` rows unless it spans all the columns.
    """
    tile, at_once = _CPU_SCORES if target.platform == "cpu" else _ACCELERATOR_SCORES
    if any(map(jax.export.is_symbolic_dim, (rows, depth, columns))) or rows * columns <= at_once:
        return None
    devices = target.mesh.size if sharding.can_shard(target.mesh) else 1

    def axis(size: int, most: int) -> Axis:
        shards = math.gcd(size, devices)
        return Axis(shards, size // shards, _block_length(size // shards, max(most // shards, 1)))

    down = axis(rows, max(most_rows, tile // max(columns, depth)) * devices)
    # A block of the right operand is copied, so it must be no larger than a tile either.
    return down, axis(columns, tile * devices // max(down.shards * down.length, depth))


def _block_length(size: int, most: int) -> int:
    """Prefer a divisor: a shorter last block is compiled again, and takes memory of its own."""
    fewest = -(-size // most)
    count = next((count for count in range(fewest, 2 * fewest) if size % count == 0), fewest)
    return -(-size // count)
