"""A `wgmma` matmul of two tiles in shared memory.

`plgpu.wgmma` needs the same swizzle on both operands, and a tiling that rules out ragged copies.
Here the fence, the instructions and the wait are one block of PTX, so no `wgmma` is in flight
outside that block.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import ptx
from pallas_kernels.batch_fc import tiles
from pallas_kernels.launch import Ref, interpreted

HEIGHT = 64  # The rows of one instruction's result.

# `Layout.WGMMA` with one element in each register. LLVM would copy pairs at every iteration.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((HEIGHT, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)

_DEPTH_BYTES = 32  # The K of one instruction, in bytes.
_KINDS = {
    "bfloat16": "k16.f32.bf16.bf16",
    "float16": "k16.f32.f16.f16",
    "float32": "k8.f32.tf32.tf32",
}


class Operand(NamedTuple):
    """A matrix whose last axis is contracted: a tile, or the transpose of a 16-bit tile."""

    tile: Ref
    transposed: bool = False


def is_16_bit(dtype: DTypeLike) -> bool:
    """`wgmma` reads 16-bit tiles as they are. The kernel must transpose and round float32 tiles."""
    return jnp.dtype(dtype).itemsize == 2


def height(rows: int) -> int:
    """The rows of the accumulator, for a left operand of `rows` rows."""
    return pl.cdiv(rows, HEIGHT) * HEIGHT


def zeros(rows: int, columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((height(rows), columns), jnp.float32), LAYOUT)


def accumulate(sums: Array, left: Operand, right: Operand) -> Array:
    """`sums + left @ right.T`. If `left` has fewer rows than `sums`, the others become garbage."""
    if interpreted():
        a, b = _matrix(left), _matrix(right)
        a = jnp.pad(a, [(0, len(sums) - len(a)), (0, 0)], constant_values=jnp.nan)
        return sums + jnp.dot(a, b.T, preferred_element_type=jnp.float32)

    code = _assembly(sums.shape, left, right)
    refs = [plgpu.RefType((tiles.swizzle(t.shape[-1], t.dtype),)) for t, _ in (left, right)]

    @ptx.inline((LAYOUT, *refs), plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, LAYOUT))
    def emit(sums: Any, left: Any, right: Any) -> Any:
        values = ptx.scalars(sums)
        results = utils.inline_ptx(
            code,
            *values,
            utils.memref_ptr(left),
            utils.memref_ptr(right),
            result_types=[value.type for value in values],
            has_side_effects=True,
            convergent=True,
        )
        return ptx.with_scalars(sums, results)

    return emit(sums, left.tile, right.tile)


def _matrix(operand: Operand) -> Array:
    matrix = jnp.concatenate(list(operand.tile[...]), axis=1)
    if matrix.dtype == jnp.float32:  # The tensor cores ignore the last 13 bits.
        matrix = (matrix.view(jnp.uint32) >> 13 << 13).view(jnp.float32)
    return matrix.T if operand.transposed else matrix


def _assembly(shape: tuple[int, ...], left: Operand, right: Operand) -> str:
    """The operands are the new sums, the old sums and the addresses of the two tiles."""
    dtype = jnp.dtype(left.tile.dtype)
    blocks, each = shape[0] // HEIGHT, shape[1] // 2
    count = blocks * each
    panels, rows, width = right.tile.shape
    depth = rows if right.transposed else panels * width
    flags = f", {left.transposed:d}, {right.transposed:d}" if is_16_bit(dtype) else ""

    lines = [".reg .b32 left, right, low; .reg .b64 a, b;"]
    lines += [f"bfe.u32 left, ${2 * count}, 4, 14; bfe.u32 right, ${2 * count + 1}, 4, 14;"]
    lines += [f"mov.b32 ${n}, ${count + n};" for n in range(count)]
    lines += ["wgmma.fence.sync.aligned;"]
    for k in range(0, depth, _DEPTH_BYTES // dtype.itemsize):
        lines += [_descriptor("b", "right", right, 0, k)]
        for block in range(blocks):
            sums = ", ".join(f"${block * each + n}" for n in range(each))
            lines += [
                _descriptor("a", "left", left, block * HEIGHT, k),
                f"wgmma.mma_async.sync.aligned.m{HEIGHT}n{shape[1]}{_KINDS[dtype.name]} "
                f"{{{sums}}}, a, b, 1, 1, 1{flags};",
            ]
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"]
    return "{\n" + "\n".join(lines) + "\n}"


def _descriptor(name: str, base: str, operand: Operand, row: int, column: int) -> str:
    """PTX that sets the register `name` to a `wgmma` descriptor of the operand at this element.

    The fields, in units of 16 bytes, are the address, the stride between panels and the stride
    between groups of eight rows. The swizzle mode comes last.
    """
    panels, rows, width = operand.tile.shape
    itemsize = operand.tile.dtype.itemsize
    if operand.transposed:
        row, column = column, row
    offset = ((column // width * rows + row) * width + column % width) * itemsize
    panel_step = rows * width * itemsize if operand.transposed and panels > 1 else 0
    low = offset // 16 | panel_step // 16 << 16
    high = 8 * width * itemsize // 16 | {128: 1, 64: 2}[width * itemsize] << 30
    return f"add.u32 low, {base}, {low}; mov.b64 {name}, {{low, {high}}};"
