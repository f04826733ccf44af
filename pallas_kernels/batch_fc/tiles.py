"""Tiles in shared memory, and how they move to and from global memory and registers.

A tile of `[rows, columns]` is stored as `[panels, rows, width]`, where a panel's rows are 64 or 128
swizzled bytes: the form that the tensor cores read. Copies fill what lies outside an array with
zeros and never write there, so no size has to be a multiple of a tile's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import ptx
from pallas_kernels.launch import PyTree, Ref, interpreted


class Window(NamedTuple):
    """Where a tile begins in a matrix in global memory."""

    matrix: Ref
    row: Array | int = 0
    column: Array | int = 0


def padded(columns: int, dtype: DTypeLike) -> int:
    """The number of columns in the narrowest tile that holds so many."""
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


def fetch(window: Window, tile: Ref, ready: Ref) -> None:
    """Start to copy a tile in. The barrier `ready` sees one arrival for each panel."""
    for n, panel in enumerate(panels(tile)):
        plgpu.copy_gmem_to_smem(_under(window, n, panel), panel, ready)


def deliver(tile: Ref, window: Window, rows: int) -> None:
    """Start to copy the first rows of a tile out, as one group of copies."""
    for n, panel in enumerate(panels(tile)):
        panel = panel.at[:rows]
        plgpu.copy_smem_to_gmem(panel, _under(window, n, panel), commit_group=False)
    plgpu.commit_smem_to_gmem_group()


def layout(dtype: DTypeLike) -> Any:
    """Each warp takes its own columns of a panel, so that it can add them up with no barrier."""
    word = 4 // jnp.dtype(dtype).itemsize
    tiling = plgpu.Tiling(((8, 16 * word), (4 * word,), (word,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def load(panel: Ref) -> Array:
    """A panel, as float32."""
    return plgpu.load(panel, layout=layout(panel.dtype), optimized=False).astype(jnp.float32)


def store(tile: Ref, value: Array) -> None:
    """Write the result of a product, rounded to the tile's type."""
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
    """A panel as the tensor cores should get it. Left to them, float32 would be truncated."""
    if dtype != jnp.float32:
        return value.astype(dtype)
    if interpreted():
        return lax.reduce_precision(value, exponent_bits=8, mantissa_bits=10)
    return elementwise("cvt.rn.tf32.f32", value, layout(dtype))


def round_in_place(tile: Ref) -> None:
    def round_panel(n: Array, _: None) -> None:
        tile[n] = rounded(load(tile.at[n]), tile.dtype)

    over_panels(tile, round_panel)


def round_and_transpose(source: Ref, tile: Ref) -> None:
    def move_panel(n: Array, _: None) -> None:
        store_transposed(tile, n, rounded(load(source.at[n]), tile.dtype))

    over_panels(source, move_panel)


def elementwise(instruction: str, value: Array, layout: Any) -> Array:
    """Apply a PTX instruction to an array that has one element to a register."""

    @ptx.inline((layout,), plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout))
    def emit(value: Any) -> Any:
        code = f"{instruction} $0, $1;"
        return ptx.with_scalars(
            value, [ptx.compute(code, x, like=[x])[0] for x in ptx.scalars(value)]
        )

    return emit(value)


def _panel_width(columns: int, dtype: DTypeLike) -> int:
    narrow = 64 // jnp.dtype(dtype).itemsize
    return narrow if columns <= narrow else 2 * narrow


def _under(window: Window, n: int, panel: Ref) -> Ref:
    rows, width = panel.shape
    return window.matrix.at[span(window.row, rows), span(window.column + n * width, width)]


def span(start: Array | int, size: int) -> pl.Slice:
    """A slice that may run past the end, which Pallas allows only if its start is traced."""
    return pl.ds(jnp.int32(start) + 0, size)
