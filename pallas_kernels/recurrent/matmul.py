"""A warpgroup's part of the recurrent matmul, and where its weights are kept between steps.

The weights are the left operand and the batch is the right one, because the tensor cores need 16
rows but only 8 columns. `mma` reads both operands from registers, so unlike `wgmma` it needs no
fence between the arrival of a tile and its use.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import ptx, tf32
from pallas_kernels.launch import PyTree, Ref, interpreted
from pallas_kernels.recurrent import tiles
from pallas_kernels.recurrent.config import (
    PREFETCH_REGISTERS,
    ROWS,
    UNITS,
    LoopConfig,
    register_panels,
    registers_left,
    shared_panels,
)
from pallas_kernels.recurrent.steps import Stack

Pair = tuple[Array, Array]  # The accumulators of one `mma`, which span two tiles.
T = TypeVar("T")

# A panel is `[lines, 32]` words. A thread's 4 adjacent words are its fragment of an instruction.
_PANEL = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 4))), warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1
)
_CHAINS = 4  # How many independent accumulators it takes to keep the tensor cores busy.


class WeightPanels(NamedTuple):
    """A warpgroup's panels of weights, in order, grouped by where they are kept."""

    in_regs: list[Array]
    shared: list[Ref]
    streamed: list[Ref]  # In global memory. Every step reads them, so they stay in L2.


def round_tile(tile: Array, dtype: DTypeLike) -> Array:
    """Round a tile to TF32 if it will be stored as float32 and then multiplied, here or by XLA."""
    return tf32.round_in_kernel(tile, tiles.LAYOUT) if dtype == jnp.float32 else tile


def round_stacks(
    stacks: Sequence[Stack],
    values: Sequence[Array],
    mask: Callable[[Array], Array] = lambda tile: tile,
) -> list[Array]:
    """`mask` and `round_tile`, on the tiles of those stacks that only matmuls read."""
    pairs = zip((stack for stack in stacks for _ in range(stack.parts)), values, strict=True)
    return [
        round_tile(mask(tile), stack.dtype) if stack.is_multiplied else tile
        for stack, tile in pairs
    ]


def to_panels(weights: Array) -> Array:
    """Turn `[warpgroup, output tile, unit, input tile, unit]` into `[warpgroup, panel, lines, 32]`.

    A panel holds the weights from one input tile to two output tiles. Its 32-bit words are in the
    order of `mma`'s fragments, so a thread loads 16 bytes at once from shared or global memory.
    """
    padding = [(0, 0), (0, weights.shape[1] % 2), (0, 0), (0, 0), (0, 0)]  # To whole pairs.
    weights = jnp.pad(tf32.round_in_xla(weights), padding)
    owners, outputs, _, inputs, _ = weights.shape
    if weights.dtype.itemsize == 2:
        weights = weights.reshape(*weights.shape[:-1], -1, 2)
    words = lax.bitcast_convert_type(weights, jnp.uint32)
    # In instruction k, lane 4g + t of warp w has word 8k + 4c + t of unit 8w + g of the pair's
    # tile h in its register 2c + h.
    split = words.reshape(owners, outputs // 2, 2, 4, 8, inputs, -1, 2, 4)
    panels = jnp.einsum("ophwgikct->oipkwgtch", split)
    return panels.reshape(owners, inputs * outputs // 2, -1, 32)


def with_weights(
    panels: Ref,
    dtype: DTypeLike,
    body: Callable[[WeightPanels], T],
    config: LoopConfig,
    held: int,
    streams: PyTree,
) -> T:
    """Load as many of this warpgroup's panels on chip as fit, and run `body` with them.

    `body` itself keeps `held` tiles in registers, and copies the windows `streams` at each step.
    """
    room = shared_panels(config.chunk, tiles.itemsizes(streams), panels.shape[0] * UNITS, dtype)
    registers = registers_left(config, held)
    panels = panels.at[tiles.index()]
    count = panels.shape[0]
    if register_panels(registers, dtype) + room < count:
        registers -= PREFETCH_REGISTERS
    in_regs = [_load(panels.at[n]) for n in range(min(count, register_panels(registers, dtype)))]
    copied = min(room, count - len(in_regs))
    streamed = [panels.at[n] for n in range(len(in_regs) + copied, count)]
    if not copied:
        return body(WeightPanels(in_regs, [], streamed))

    def scoped(shared: Ref, ready: Ref) -> T:
        shared, ready = tiles.own((shared, ready), tiles.warpgroup())
        plgpu.copy_gmem_to_smem(panels.at[pl.ds(len(in_regs), copied)], shared, ready)
        plgpu.barrier_wait(ready)
        return body(WeightPanels(in_regs, [shared.at[n] for n in range(copied)], streamed))

    shared = tiles.buffer((copied, *panels.shape[1:]), panels.dtype)
    return tiles.allocate(scoped, shared, plgpu.Barrier(num_barriers=tiles.warpgroups()))


def prefetch(weights: WeightPanels, dtype: DTypeLike) -> list[Array]:
    """Start loading the first streamed panels. Call this before a wait, to hide the latency."""
    return list(map(_load, weights.streamed[: register_panels(PREFETCH_REGISTERS, dtype)]))


def multiply(weights: WeightPanels, prefetched: list[Array], inputs: Sequence[Ref]) -> list[Array]:
    """The float32 output tiles, for `[UNITS, ROWS]` inputs in shared memory from `round_tile`."""
    accumulate = _emulated_mma if interpreted() else _mma
    layout = _operand_layout(inputs[0].dtype)
    operand = functools.cache(lambda k: plgpu.load(inputs[k], layout=layout, optimized=False))
    pairs = sum(map(len, weights)) // len(inputs)
    chains = pl.cdiv(_CHAINS, pairs)
    sums = [[(tiles.full(0.0), tiles.full(0.0))] * chains for _ in range(pairs)]
    for n, panel in _interleaved(weights, prefetched):
        k, p = divmod(n, pairs)
        sums[p][k % chains] = accumulate(sums[p][k % chains], panel, operand(k))
    return [pairwise_sum(terms) for partial in sums for terms in zip(*partial, strict=True)]


def pairwise_sum(terms: Sequence[Array]) -> Array:
    """Sum as a tree, which has the shortest chain of dependent additions."""
    half = len(terms) // 2
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:]) if half else terms[0]


def _interleaved(weights: WeightPanels, prefetched: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield each panel with its index. Streamed panels are spread evenly, to keep L2 busy."""
    in_regs, shared, streamed = weights
    on_chip, loading = len(in_regs) + len(shared), collections.deque(prefetched)
    progress = [n / on_chip for n in range(on_chip)]  # Each panel's turn, from 0 to 1.
    progress += [n / len(streamed) for n in range(len(streamed))]
    waiting = iter(streamed[len(prefetched) :])
    for n in sorted(range(len(progress)), key=progress.__getitem__):
        if n < on_chip:
            yield n, in_regs[n] if n < len(in_regs) else _load(shared[n - len(in_regs)])
        else:
            yield n, loading.popleft()
            if (panel := next(waiting, None)) is not None:  # Into the registers just freed.
                loading.append(_load(panel))


def _load(panel: Ref) -> Array:
    return plgpu.load(panel, layout=_PANEL, optimized=False)


def _operand_layout(dtype: jnp.dtype) -> Any:
    if dtype != jnp.float32:
        return plgpu.Layout.MMA_RHS(dtype)
    return plgpu.Layout.TILED(  # Lane 4g + t of every warp holds rows t, t + 4, ... of column g.
        plgpu.Tiling(((4, ROWS), (1,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2, -3),
        vector_dim=-1,
    )


def _emulated_mma(sums: Pair, panel: Array, operand: Array) -> Pair:
    words = jnp.einsum("kwgtch->hwgkct", panel.reshape(-1, 4, 8, 4, 2, 2))
    weights = lax.bitcast_convert_type(words, operand.dtype).reshape(2 * UNITS, UNITS)
    product = jnp.dot(weights, operand, preferred_element_type=jnp.float32)
    return sums[0] + product[:UNITS].T, sums[1] + product[UNITS:].T


def _mma(sums: Pair, panel: Array, operand: Array) -> Pair:
    """Inline PTX, because `plgpu.mma` has no TF32 and its result cannot be split into two tiles."""
    dtype = operand.dtype
    shape, kind = {"bfloat16": ("k16", "bf16"), "float16": ("k16", "f16")}.get(
        dtype.name, ("k8", "tf32")
    )
    instruction = (
        f"mma.sync.aligned.m16n8{shape}.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @ptx.inline(
        (tiles.LAYOUT, tiles.LAYOUT, _PANEL, _operand_layout(dtype)),
        (plgpu.ShapeDtypeStruct((ROWS, UNITS), sums[0].dtype, tiles.LAYOUT),) * 2,
    )
    def emit(first: Any, second: Any, panel: Any, operand: Any) -> tuple[Any, Any]:
        c, a, b = ptx.scalars(first) + ptx.scalars(second), ptx.scalars(panel), ptx.words(operand)
        for k in range(len(b) // 2):
            c = ptx.compute(instruction, *a[4 * k : 4 * k + 4], *b[2 * k : 2 * k + 2], *c, like=c)
        return ptx.with_scalars(first, c[:2]), ptx.with_scalars(second, c[2:])

    return emit(*sums, panel, operand)
