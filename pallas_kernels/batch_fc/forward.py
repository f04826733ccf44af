"""The forward kernel: `y = activation(x @ w + b)`. A block keeps some columns of one slot's `w`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch_fc import product, stream, tiles
from pallas_kernels.batch_fc.product import Operand
from pallas_kernels.batch_fc.stream import Band, Tiling
from pallas_kernels.launch import Ref, interpreted, launch
from pallas_kernels.options import Activation


def run(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    activation: Activation,
    slot_axis: int,
    tiling: Tiling,
    interpret: bool,
) -> Array:
    slots, in_features, out_features = w.shape
    depth, columns, dtype = tiles.padded(in_features, x.dtype), tiling.columns, x.dtype
    direct = product.reads_directly(dtype)
    return launch(
        functools.partial(_kernel, activation=activation, slot_axis=slot_axis, tiling=tiling),
        (x, w, b),
        jax.ShapeDtypeStruct((*x.shape[:2], out_features), dtype),
        grid=stream.grid(tiling, slots, out_features),
        scratch=(
            tiles.allocate(*((depth, columns) if direct else (columns, depth)), dtype=dtype),
            plgpu.SMEM((max(columns, 128 // dtype.itemsize),), dtype),  # The least a copy can fill.
            plgpu.Barrier(num_arrivals=tiles.panel_count(columns, dtype) + (b is not None)),
        ),
        name="batch_fc_forward",
        interpret=interpret,
        approx_math=True,
    )


def _kernel(
    x: Ref,
    w: Ref,
    b: Ref | None,
    y: Ref,
    weights: Ref,
    bias: Ref,
    ready: Ref,
    *,
    activation: Activation,
    slot_axis: int,
    tiling: Tiling,
) -> None:
    slots, in_features, out_features = w.shape
    depth, columns = tiles.padded(in_features, x.dtype), tiling.columns
    direct = product.reads_directly(x.dtype)
    block = stream.this_block(tiling, slots, out_features)
    own_weights = tiles.Window(w.at[block.slot], column=block.column)

    def fetch_transposed(staging: Ref) -> None:
        tiles.fetch(own_weights, staging, ready)
        plgpu.barrier_wait(ready)
        tiles.round_and_transpose(staging, weights)
        plgpu.commit_smem()

    def start() -> None:
        if direct:
            plgpu.barrier_wait(ready)

    def step(_: None, x: Ref) -> tuple[None, Array]:
        if not direct:
            tiles.round_in_place(x)
            plgpu.commit_smem()
        sums = product.zeros(tiling.rows, columns)
        if b is not None:
            sums = _for_each_row(bias.at[:columns], sums.shape)
        sums = product.accumulate(sums, Operand(x), Operand(weights, transposed=direct))
        return None, _activate(activation, sums)

    if b is not None:
        plgpu.copy_gmem_to_smem(b.at[block.slot, tiles.span(block.column, bias.size)], bias, ready)
    if direct:
        tiles.fetch(own_weights, weights, ready)
    else:
        pl.run_scoped(fetch_transposed, tiles.allocate(depth, columns, dtype=x.dtype))
    x, y = (stream.of_slot(array, block, slot_axis) for array in (x, y))
    stream.scan(step, start, [Band(x, 0, depth)], Band(y, block.column, columns), block, tiling)


def _for_each_row(vector: Ref, shape: tuple[int, ...]) -> Array:
    row = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    rows = lax.broadcast_in_dim(row.astype(jnp.float32), shape, (1,))
    return plgpu.layout_cast(plgpu.layout_cast(rows, plgpu.Layout.WGMMA), product.LAYOUT)


def _activate(activation: Activation, sums: Array) -> Array:
    if activation.name != "sigmoid" or interpreted():
        return activation.forward(sums)
    # An exact division is slow, and going by way of tanh would lose small probabilities.
    return tiles.elementwise("rcp.approx.ftz.f32", 1 + jnp.exp(-sums), product.LAYOUT)
