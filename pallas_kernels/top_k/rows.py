"""Reading a row of floats as int32 keys. A larger key is a better entry."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import lanes
from pallas_kernels.launch import Ref


class KeyOrder(NamedTuple):
    """IEEE 754's total order on floats of `size` bits, or its reverse."""

    size: int
    largest: bool

    @property
    def worst_key(self) -> int:
        return -(2 ** (self.size - 1))

    @property
    def worst_bits(self) -> int:
        return -1 if self.largest else ~self.worst_key

    def key(self, bits: Array) -> Array:
        key = self._flip_negatives(bits.astype(jnp.int32))
        return key if self.largest else ~key

    def bits(self, key: Array) -> Array:
        return self._flip_negatives(key if self.largest else ~key)

    def best_key(self, bits: Sequence[Array]) -> Array:
        """The best float is the largest or smallest as an integer, so convert only those two."""
        if len(bits) > 2:
            wide = [x.astype(jnp.int32) for x in bits]
            wide = wide if self.largest else [x.astype(jnp.uint32) for x in wide]
            bits = [functools.reduce(extreme, wide) for extreme in (lax.max, lax.min)]
        return functools.reduce(lax.max, map(self.key, bits))

    def _flip_negatives(self, x: Array) -> Array:
        return x ^ (x >> 31 & ~self.worst_key)


class Row(NamedTuple):
    """One row of a matrix of bits. Its *body* is the part that lies in whole, aligned vectors."""

    matrix: Ref
    number: Array
    start: Array | int
    length: Array | int

    def load(self, offset: Array, mask: Array, count: int, order: KeyOrder) -> list[Array]:
        """Load at `offset` from the start of the body. Masked threads get the worst value."""
        place = self.number, self.start + offset
        return lanes.load(self.matrix, place, mask, count, order.worst_bits)


def row(matrix: Ref, number: Array, vector: int) -> Row:
    """Find a row's body. Unless `vector` divides the width, a row may start mid-vector."""
    width = matrix.shape[1]
    if width % vector == 0:
        return Row(matrix, number, 0, width)
    start = number * (-width % vector) & (vector - 1)
    return Row(matrix, number, start, (width - start) & -vector)
