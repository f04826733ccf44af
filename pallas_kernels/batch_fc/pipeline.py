"""How the work is divided among blocks, and the pipelined loop over a block's rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch_fc import matmul, tiles
from pallas_kernels.launch import Ref
from pallas_kernels.options import ActivationProtocol

State = TypeVar("State")


class FCTiling(NamedTuple):
    """A kernel's launch parameters."""

    rows: int  # In a tile: a power of two up to 256, and at least 64 bytes' worth of elements.
    columns: int  # The result's columns in one block. Blocks with other columns read the same rows.
    stages: int  # Buffers for each input in shared memory.
    splits: int = 1  # Blocks that share one slot, taking its tiles in turn.
    out_stages: int = 2  # Buffers for the result in shared memory.


class FCKernelOptions(NamedTuple):
    """The static arguments of both kernels."""

    activation: ActivationProtocol
    slot_axis: int
    interpret: bool


class BlockCoords(NamedTuple):
    """Which part of the work a block does."""

    slot: Array
    split: Array
    column: Array  # The block's first column.


class Band(NamedTuple):
    """A range of columns of a matrix in global memory."""

    matrix: Ref
    first: Array | int
    columns: int


def grid(tiling: FCTiling, slots: int, columns: int) -> dict[str, int]:
    return {"block": tiling.splits * slots * pl.cdiv(columns, tiling.columns)}


def this_block(tiling: FCTiling, slots: int, columns: int) -> BlockCoords:
    """Blocks that read the same rows are adjacent in the grid, so that they share reads in L2."""
    index, bands = lax.axis_index("block"), jnp.int32(pl.cdiv(columns, tiling.columns))
    index, band = lax.div(index, bands), lax.rem(index, bands)
    split, slot = lax.div(index, jnp.int32(slots)), lax.rem(index, jnp.int32(slots))
    return BlockCoords(slot, split, band * tiling.columns)


def slot_matrix(array: Ref, block: BlockCoords, slot_axis: int) -> Ref:
    return array.at[:, block.slot] if slot_axis else array.at[block.slot]


def scan(
    step: Callable[..., tuple[State, Array]],
    start: Callable[[], State],
    inputs: Sequence[Band],
    output: Band,
    block: BlockCoords,
    tiling: FCTiling,
) -> State:
    """Loop `state, output tile = step(state, *input tiles)` over this block's rows.

    The input tiles are in shared memory, and `step` may overwrite them. The output tile is a
    matmul's accumulator. `start()` returns the first state, and runs while the first tiles load.
    """
    rows, stages, splits, dtype = tiling.rows, tiling.stages, tiling.splits, output.matrix.dtype
    all_tiles = pl.cdiv(output.matrix.shape[0], rows)
    count = lax.div(all_tiles + splits - 1 - block.split, jnp.int32(splits))

    def window(band: Band, k: Array) -> tiles.Window:
        return tiles.Window(band.matrix, (k * splits + block.split) * rows, band.first)

    def scoped(buffers: list[Ref], results: Ref, _: list[Ref], ready: Ref) -> State:
        def prefetch(k: Array, stage: Array) -> None:
            @pl.when(k < count)
            def _() -> None:
                for band, buffer in zip(inputs, buffers, strict=True):
                    tiles.copy_in(window(band, k), buffer.at[stage], ready.at[stage])

        def run_tile(k: Array, state: State) -> State:
            stage = lax.rem(k, jnp.int32(stages))
            out_tile = results.at[lax.rem(k, jnp.int32(tiling.out_stages))]
            plgpu.barrier_wait(ready.at[stage])
            state, result = step(state, *(buffer.at[stage] for buffer in buffers))
            plgpu.wait_smem_to_gmem(tiling.out_stages - 1, wait_read_only=True)
            tiles.store(out_tile, result)
            plgpu.commit_smem()  # Also a barrier, after which `prefetch` may overwrite the stage.
            tiles.copy_out(out_tile, window(output, k), rows)
            prefetch(k + stages, stage)
            return state

        lax.fori_loop(jnp.int32(0), jnp.int32(stages), lambda k, _: prefetch(k, k), None)
        state = lax.fori_loop(jnp.int32(0), count, run_tile, start())
        plgpu.wait_smem_to_gmem(0)
        return state

    height = matmul.height(rows)
    return pl.run_scoped(
        scoped,
        [tiles.allocate(stages, rows, band.columns, dtype=dtype) for band in inputs],
        tiles.allocate(tiling.out_stages, height, output.columns, dtype=dtype),
        # `wgmma` reads past the end of a short tile, so pad the end of shared memory.
        [plgpu.SMEM((height - rows, 128), jnp.uint8)] if rows < height else [],
        plgpu.Barrier(
            num_arrivals=sum(tiles.panel_count(band.columns, dtype) for band in inputs),
            num_barriers=stages,
        ),
    )
