"""Passing values between the threads of a block."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels.lanes.memory import VECTOR_BYTES, load, store, sync
from pallas_kernels.lanes.values import THREADS, WARP, full, index, instruction
from pallas_kernels.launch import PyTree, Ref, interpreted


def shuffle(values: PyTree, lane: ArrayLike) -> PyTree:
    """The 32-bit values of the thread at `lane % WARP` in this thread's warp."""
    lane = full(lane, jnp.int32)
    if interpreted():
        source = (index() & -WARP) | (lane & (WARP - 1))
        return jax.tree.map(lambda x: x.at[source].get(mode="promise_in_bounds"), values)
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return jax.tree.map(lambda x: instruction(text, x.dtype, x, lane), values)


def exchange(values: Sequence[Array], threads: Sequence[Array]) -> list[list[Array]]:
    """The values, of one 32-bit type, of each of these `threads` anywhere in the block."""
    count = math.gcd(len(values), VECTOR_BYTES // 4)
    pieces = range(len(values) // count)

    def through(shared: Ref) -> list[list[Array]]:
        for n in pieces:
            store(shared, (n, index(), 0), values[n * count : (n + 1) * count])
        sync()
        theirs = [
            [x for n in pieces for x in load(shared, (n, thread, 0), count=count)]
            for thread in threads
        ]
        sync()  # The next scope reuses this memory.
        return theirs

    return pl.run_scoped(through, plgpu.SMEM((len(pieces), THREADS, count), values[0].dtype))


def ballot(flag: Array) -> Array:
    """A uint32 whose bit n is the flag of lane n in this thread's warp."""
    if interpreted():
        bits = flag.astype(jnp.uint32) << (index() & (WARP - 1)).astype(jnp.uint32)
        return jnp.repeat(bits.reshape(-1, WARP).sum(1, dtype=jnp.uint32), WARP)
    return instruction("vote.sync.ballot.b32 $0, $1, -1;", jnp.uint32, flag)


def reduce(
    combine: Callable[[Array, Array], Array],
    values: Sequence[Array],
    width: int = THREADS,
    stride: int = 1,
) -> list[Array]:
    """Combine each 32-bit value over every `stride`th thread in a group of `width` neighbours.

    Both are powers of two, and `combine` is commutative. Every thread gets its group's result.
    """
    while stride < min(width, WARP):
        values = list(map(combine, values, _butterfly(values, stride)))
        stride *= 2
    vectors = [values]
    if stride < width:
        vectors += exchange(values, [index() ^ n for n in range(stride, width, stride)])
    while len(vectors) > 1:  # In pairs, so that every warp rounds alike.
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [list(map(combine, *pair)) for pair in pairs]
    return list(vectors[0])


def _butterfly(values: Sequence[Array], distance: int) -> list[Array]:
    """The values of the lane whose number differs in the one bit `distance`."""
    if interpreted():
        return [lax.rev(x.reshape(-1, 2, distance), [1]).reshape(THREADS) for x in values]
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return [instruction(text, x.dtype, x) for x in values]
