"""How the work is shared among blocks, and the loop that takes a block through its rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch_fc import product, tiles
from pallas_kernels.launch import Ref

State = TypeVar("State")


class Tiling(NamedTuple):
    """How to launch a kernel. Every tiling computes the same thing."""

    rows: int  # Of one tile: a power of two up to 256, and at least 64 bytes of this type.
    columns: int  # Of the result, for one block. A block with other columns reads the same inputs.
    stages: int  # Tiles of each input in shared memory.
    splits: int = 1  # Blocks that take turns at the tiles of one slot.
    sinks: int = 2  # Tiles of the result in shared memory.


class Block(NamedTuple):
    """One block's share."""

    slot: Array
    split: Array
    column: Array  # Its first one.


class Band(NamedTuple):
    """Some columns of a matrix in global memory, from top to bottom."""

    matrix: Ref
    first: Array | int
    columns: int


def grid(tiling: Tiling, slots: int, columns: int) -> dict[str, int]:
    return {"block": tiling.splits * slots * pl.cdiv(columns, tiling.columns)}


def this_block(tiling: Tiling, slots: int, columns: int) -> Block:
    """Blocks that read the same rows are neighbours, so that all but one find them in the cache."""
    index, bands = lax.axis_index("block"), jnp.int32(pl.cdiv(columns, tiling.columns))
    index, band = lax.div(index, bands), lax.rem(index, bands)
    split, slot = lax.div(index, jnp.int32(slots)), lax.rem(index, jnp.int32(slots))
    return Block(slot, split, band * tiling.columns)


def of_slot(array: Ref, block: Block, slot_axis: int) -> Ref:
    return array.at[:, block.slot] if slot_axis else array.at[block.slot]


def scan(
    step: Callable[..., tuple[State, Array]],
    start: Callable[[], State],
    inputs: Sequence[Band],
    output: Band,
    block: Block,
    tiling: Tiling,
) -> State:
    """Loop `state, output tile = step(state, *input tiles)` over this block's rows.

    The inputs are in shared memory, where `step` may overwrite them, and the output is a product.
    `start` gives the first state, while the first tiles are on their way.
    """
    rows, stages, splits, dtype = tiling.rows, tiling.stages, tiling.splits, output.matrix.dtype
    all_tiles = pl.cdiv(output.matrix.shape[0], rows)
    count = lax.div(all_tiles + splits - 1 - block.split, jnp.int32(splits))

    def window(band: Band, k: Array) -> tiles.Window:
        return tiles.Window(band.matrix, (k * splits + block.split) * rows, band.first)

    def scoped(sources: list[Ref], sinks: Ref, _: list[Ref], ready: Ref) -> State:
        def prefetch(k: Array, stage: Array) -> None:
            @pl.when(k < count)
            def _() -> None:
                for band, source in zip(inputs, sources, strict=True):
                    tiles.fetch(window(band, k), source.at[stage], ready.at[stage])

        def run_tile(k: Array, state: State) -> State:
            stage, sink = (
                lax.rem(k, jnp.int32(stages)),
                sinks.at[lax.rem(k, jnp.int32(tiling.sinks))],
            )
            plgpu.barrier_wait(ready.at[stage])
            state, result = step(state, *(source.at[stage] for source in sources))
            plgpu.wait_smem_to_gmem(tiling.sinks - 1, wait_read_only=True)
            tiles.store(sink, result)
            plgpu.commit_smem()  # Also tells the copy below that every warp is done with the stage.
            tiles.deliver(sink, window(output, k), rows)
            prefetch(k + stages, stage)
            return state

        lax.fori_loop(jnp.int32(0), jnp.int32(stages), lambda k, _: prefetch(k, k), None)
        state = lax.fori_loop(jnp.int32(0), count, run_tile, start())
        plgpu.wait_smem_to_gmem(0)
        return state

    height = product.height(rows)
    return pl.run_scoped(
        scoped,
        [tiles.allocate(stages, rows, band.columns, dtype=dtype) for band in inputs],
        tiles.allocate(tiling.sinks, height, output.columns, dtype=dtype),
        # A product reads past the end of a short tile, which must not be the end of shared memory.
        [plgpu.SMEM((height - rows, 128), jnp.uint8)] if rows < height else [],
        plgpu.Barrier(
            num_arrivals=sum(tiles.panel_count(band.columns, dtype) for band in inputs),
            num_barriers=stages,
        ),
    )
