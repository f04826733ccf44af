"""Tiles in shared memory, and how they move to and from global memory and registers.

A `[rows, columns]` tile is stored as `[panels, rows, width]`, where each row of a panel is 64 or
128 swizzled bytes, as `wgmma` expects. TMA copies read zeros outside an array and never write
there, so no size has to be a multiple of the tile size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import tf32
from pallas_kernels.launch import PyTree, Ref


class Window(NamedTuple):
    """Where a tile begins in a matrix in global memory."""

    matrix: Ref
    row: Array | int = 0
    column: Array | int = 0


def padded(columns: int, dtype: DTypeLike) -> int:
    """`columns`, rounded up to whole panels."""
    width = _panel_width(columns, dtype)
    return pl.cdiv(columns, width) * width


def allocate(*shape: int, dtype: DTypeLike) -> pl.MemoryRef:
    """Shared memory for a tile of `[rows, columns]`, or for several."""
    *leading, rows, columns = shape
    width = _panel_width(columns, dtype)
    shape = (*leading, pl.cdiv(columns, width), rows, width)
    return plgpu.SMEM(shape, dtype, transforms=(swizzle(width, dtype),))


def swizzle(width: int, dtype: DTypeLike) -> Any:
    return plgpu.SwizzleTransform(width * jnp.dtype(dtype).itemsize)  # pyright: ignore


def panel_count(columns: int, dtype: DTypeLike) -> int:
    return pl.cdiv(columns, _panel_width(columns, dtype))


def panels(tile: Ref) -> list[Ref]:
    return [tile.at[n] for n in range(tile.shape[0])]


def over_panels(tile: Ref, body: Callable[[Array, PyTree], PyTree], state: PyTree = None) -> PyTree:
    """A loop over the indices of a tile's panels. Unrolled, it would run out of registers."""
    return lax.fori_loop(jnp.int32(0), jnp.int32(tile.shape[0]), body, state)


def copy_in(window: Window, tile: Ref, ready: Ref) -> None:
    """Start to copy a tile in. The barrier `ready` sees one arrival for each panel."""
    for n, panel in enumerate(panels(tile)):
        plgpu.copy_gmem_to_smem(_global_panel(window, n, panel), panel, ready)


def copy_out(tile: Ref, window: Window, rows: int) -> None:
    """Start to copy the first rows of a tile out, as one group of copies."""
    for n, panel in enumerate(panels(tile)):
        panel = panel.at[:rows]
        plgpu.copy_smem_to_gmem(panel, _global_panel(window, n, panel), commit_group=False)
    plgpu.commit_smem_to_gmem_group()


def layout(dtype: DTypeLike) -> Any:
    """Each warp holds its own columns of a panel, so summing over rows needs no barrier."""
    word = 4 // jnp.dtype(dtype).itemsize
    tiling = plgpu.Tiling(((8, 16 * word), (4 * word,), (word,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def load(panel: Ref) -> Array:
    """A panel, as float32."""
    return plgpu.load(panel, layout=layout(panel.dtype), optimized=False).astype(jnp.float32)


def store(tile: Ref, value: Array) -> None:
    """Write a matmul's accumulator, rounded to the tile's type."""
    value = plgpu.layout_cast(value, plgpu.Layout.WGMMA).astype(tile.dtype)
    width = tile.shape[-1]
    for n, panel in enumerate(panels(tile)):
        panel[...] = value[:, n * width : (n + 1) * width]


def store_transposed(tile: Ref, n: Array, value: Array) -> None:
    """Write `value`, the nth panel of some float32 tile, into the transpose of that tile."""
    rows, width = pl.ds(n * value.shape[1], value.shape[1]), tile.shape[-1]
    for m, panel in enumerate(panels(tile)):
        panel.at[rows].T[...] = value[m * width : (m + 1) * width]


def rounded(value: Array, dtype: DTypeLike) -> Array:
    """Round a panel to the type that the tensor cores read: `dtype`, or TF32 for float32."""
    return (
        value.astype(dtype) if dtype != jnp.float32 else tf32.round_in_kernel(value, layout(dtype))
    )


def round_in_place(tile: Ref) -> None:
    def round_panel(n: Array, _: None) -> None:
        tile[n] = rounded(load(tile.at[n]), tile.dtype)

    over_panels(tile, round_panel)


def round_and_transpose(source: Ref, tile: Ref) -> None:
    def move_panel(n: Array, _: None) -> None:
        store_transposed(tile, n, rounded(load(source.at[n]), tile.dtype))

    over_panels(source, move_panel)


def _panel_width(columns: int, dtype: DTypeLike) -> int:
    narrow = 64 // jnp.dtype(dtype).itemsize
    return narrow if columns <= narrow else 2 * narrow


def _global_panel(window: Window, n: int, panel: Ref) -> Ref:
    rows, width = panel.shape
    matrix, row, column = window
    return matrix.at[traced_ds(row, rows), traced_ds(column + n * width, width)]


def traced_ds(start: Array | int, size: int) -> pl.Slice:
    """A slice that may run past the end, which Pallas allows only if its start is traced."""
    return pl.ds(jnp.int32(start) + 0, size)
