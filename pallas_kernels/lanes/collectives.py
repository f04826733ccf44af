"""Passing values between the threads of a block."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels.lanes.memory import VECTOR_BYTES, load, store, syncthreads
from pallas_kernels.lanes.values import THREADS, WARP, full, instruction, thread_idx
from pallas_kernels.launch import PyTree, Ref, interpreted


def shuffle(values: PyTree, lane: ArrayLike) -> PyTree:
    """`__shfl_sync`: the 32-bit values of lane `lane % WARP` of this thread's warp."""
    lane = full(lane, jnp.int32)
    if interpreted():
        source = (thread_idx() & -WARP) | (lane & (WARP - 1))
        return jax.tree.map(lambda x: x.at[source].get(mode="promise_in_bounds"), values)
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return jax.tree.map(lambda x: instruction(text, x.dtype, x, lane), values)


def exchange(values: Sequence[Array], threads: Sequence[Array]) -> list[list[Array]]:
    """Read the `values` of any `threads` in the block. All values have the same 32-bit type."""
    count = math.gcd(len(values), VECTOR_BYTES // 4)
    vectors = range(len(values) // count)

    def through_smem(shared: Ref) -> list[list[Array]]:
        for n in vectors:
            store(shared, (n, thread_idx(), 0), values[n * count : (n + 1) * count])
        syncthreads()
        theirs = [
            [x for n in vectors for x in load(shared, (n, thread, 0), count=count)]
            for thread in threads
        ]
        syncthreads()  # The next scope reuses this memory.
        return theirs

    return pl.run_scoped(through_smem, plgpu.SMEM((len(vectors), THREADS, count), values[0].dtype))


def ballot(flag: Array) -> Array:
    """`__ballot_sync`: a uint32 whose bit n is the flag of lane n in this thread's warp."""
    if interpreted():
        bits = flag.astype(jnp.uint32) << (thread_idx() & (WARP - 1)).astype(jnp.uint32)
        return jnp.repeat(bits.reshape(-1, WARP).sum(1, dtype=jnp.uint32), WARP)
    return instruction("vote.sync.ballot.b32 $0, $1, -1;", jnp.uint32, flag)


def reduce(
    combine: Callable[[Array, Array], Array],
    values: Sequence[Array],
    width: int = THREADS,
    stride: int = 1,
) -> list[Array]:
    """All-reduce each 32-bit value over every `stride`th thread of `width` adjacent threads.

    `width` and `stride` must be powers of two, and `combine` must be commutative.
    """
    while stride < min(width, WARP):
        values = list(map(combine, values, _butterfly(values, stride)))
        stride *= 2
    vectors = [values]
    if stride < width:
        vectors += exchange(values, [thread_idx() ^ n for n in range(stride, width, stride)])
    while len(vectors) > 1:  # Pairwise, so that every warp gets the same rounding.
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [list(map(combine, *pair)) for pair in pairs]
    return list(vectors[0])


def _butterfly(values: Sequence[Array], distance: int) -> list[Array]:
    """`__shfl_xor_sync`: the values of lane `lane ^ distance`, where `distance` is a power of 2."""
    if interpreted():
        return [lax.rev(x.reshape(-1, 2, distance), [1]).reshape(THREADS) for x in values]
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return [instruction(text, x.dtype, x) for x in values]
