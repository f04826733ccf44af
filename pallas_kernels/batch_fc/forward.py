"""The forward kernel: `y = activation(x @ w + b)`. A block keeps some columns of one slot's `w`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.batch_fc import matmul, pipeline, tiles
from pallas_kernels.batch_fc.matmul import Operand
from pallas_kernels.batch_fc.pipeline import Band, FCKernelOptions, FCTiling
from pallas_kernels.launch import Ref, interpreted, launch
from pallas_kernels.options import ActivationProtocol


def run(x: Array, w: Array, b: Array | None, options: FCKernelOptions, tiling: FCTiling) -> Array:
    slots, in_features, out_features = w.shape
    depth, columns, dtype = tiles.padded(in_features, x.dtype), tiling.columns, x.dtype
    direct = matmul.is_16_bit(dtype)
    return launch(
        functools.partial(_kernel, options=options, tiling=tiling),
        (x, w, b),
        jax.ShapeDtypeStruct((*x.shape[:2], out_features), dtype),
        grid=pipeline.grid(tiling, slots, out_features),
        scratch=(
            tiles.allocate(*((depth, columns) if direct else (columns, depth)), dtype=dtype),
            plgpu.SMEM((max(columns, 128 // dtype.itemsize),), dtype),  # A copy is 128+ bytes.
            plgpu.Barrier(num_arrivals=tiles.panel_count(columns, dtype) + (b is not None)),
        ),
        name="batch_fc_forward",
        interpret=options.interpret,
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
    options: FCKernelOptions,
    tiling: FCTiling,
) -> None:
    slots, in_features, out_features = w.shape
    depth, columns = tiles.padded(in_features, x.dtype), tiling.columns
    direct = matmul.is_16_bit(x.dtype)
    block = pipeline.this_block(tiling, slots, out_features)
    own_weights = tiles.Window(w.at[block.slot], column=block.column)

    def fetch_transposed(staging: Ref) -> None:
        tiles.copy_in(own_weights, staging, ready)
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
        sums = matmul.zeros(tiling.rows, columns)
        if b is not None:
            sums = _for_each_row(bias.at[:columns], sums.shape)
        sums = matmul.accumulate(sums, Operand(x), Operand(weights, transposed=direct))
        return None, _activate(options.activation, sums)

    if b is not None:
        own_bias = b.at[block.slot, tiles.traced_ds(block.column, bias.size)]
        plgpu.copy_gmem_to_smem(own_bias, bias, ready)
    if direct:
        tiles.copy_in(own_weights, weights, ready)
    else:
        pl.run_scoped(fetch_transposed, tiles.allocate(depth, columns, dtype=x.dtype))
    x, y = (pipeline.slot_matrix(array, block, options.slot_axis) for array in (x, y))
    pipeline.scan(step, start, [Band(x, 0, depth)], Band(y, block.column, columns), block, tiling)


def _for_each_row(vector: Ref, shape: tuple[int, ...]) -> Array:
    row = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    rows = lax.broadcast_in_dim(row.astype(jnp.float32), shape, (1,))
    return plgpu.layout_cast(plgpu.layout_cast(rows, plgpu.Layout.WGMMA), matmul.LAYOUT)


def _activate(activation: ActivationProtocol, sums: Array) -> Array:
    if activation.name != "sigmoid" or interpreted():
        return activation.forward(sums)
    # Exact division is slow, and a sigmoid computed from tanh would lose small probabilities.
    return ptx.elementwise("rcp.approx.ftz.f32", 1 + jnp.exp(-sums), matmul.LAYOUT)
