"""The backward kernel: all three gradients from one pass over `x`, `y` and the gradient of `y`.

With `dz` the gradient before the activation, `dx = dz @ w.T`, `dw = x.T @ dz` and `db = dz.sum(0)`.
A block takes some columns of one slot's `x`, and keeps its rows of `dw` in registers throughout.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch_fc import matmul, pipeline, tiles
from pallas_kernels.batch_fc.matmul import Operand
from pallas_kernels.batch_fc.pipeline import Band, BlockCoords, FCKernelOptions, FCTiling
from pallas_kernels.launch import Ref, launch

_STRIP = 8  # Rows of `dz` that lie in different threads. `db` sums across them only at the end.

Sums = tuple[Array, list[Array]]  # The running `dw`, and any `db` for each panel of `dz`.


def run(
    x: Array,
    w: Array,
    y: Array | None,
    dy: Array,
    options: FCKernelOptions,
    tiling: FCTiling,
    *,
    has_bias: bool,
) -> tuple[Array, Array, Array | None]:
    """The gradients of `x`, `w` and the bias. `y` is None if the activation is linear."""
    slots, in_features, out_features = w.shape
    depth, rows, dtype = tiles.padded(out_features, x.dtype), tiling.rows, x.dtype
    sum_type = dtype if tiling.splits == 1 else jnp.float32
    # float32 needs copies of `x` and `dz` that have the batch as their last axis.
    transposes = [] if matmul.is_16_bit(dtype) else [matmul.height(tiling.columns), depth]
    dw = jax.ShapeDtypeStruct((tiling.splits, *w.shape), sum_type)
    db = jax.ShapeDtypeStruct((tiling.splits, slots, out_features), sum_type) if has_bias else None
    dx, *sums = launch(
        functools.partial(_kernel, options=options, tiling=tiling),
        (x, w, y, dy),
        (jax.ShapeDtypeStruct(x.shape, dtype), dw, db),
        grid=pipeline.grid(tiling, slots, in_features),
        scratch=(
            tiles.allocate(tiling.columns, depth, dtype=dtype),
            plgpu.Barrier(num_arrivals=tiles.panel_count(depth, dtype)),
            *(tiles.allocate(columns, rows, dtype=dtype) for columns in transposes),
        ),
        name="batch_fc_backward",
        interpret=options.interpret,
    )
    dw, db = jax.tree.map(lambda parts: parts.sum(0, dtype=sum_type).astype(dtype), sums)
    return dx, dw, db


def _kernel(
    x: Ref,
    w: Ref,
    y: Ref | None,
    dy: Ref,
    grads: tuple[Ref, Ref, Ref | None],
    weights: Ref,
    ready: Ref,
    *transposes: Ref,
    options: FCKernelOptions,
    tiling: FCTiling,
) -> None:
    slots, in_features, out_features = w.shape
    depth, columns = tiles.padded(out_features, x.dtype), tiling.columns
    block = pipeline.this_block(tiling, slots, in_features)
    dx, dw, db = grads

    def start() -> Sums:
        plgpu.barrier_wait(ready)
        if transposes:
            tiles.round_in_place(weights)
        panels, _, width = weights.shape
        zeros = plgpu.layout_cast(jnp.zeros((_STRIP, width), jnp.float32), tiles.layout(x.dtype))
        return matmul.zeros(columns, depth), [] if db is None else [zeros] * panels

    def step(sums: Sums, x: Ref, dz: Ref, y: Ref | None = None) -> tuple[Sums, Array]:
        def through_activation(n: Array, db: list[Array]) -> list[Array]:
            value = tiles.load(dz.at[n])  # Until it is overwritten, `dz` holds `dy`.
            if y is not None:
                value = options.activation.backward(value, tiles.load(y.at[n]))
            operand = tiles.rounded(value, dz.dtype)
            if y is not None or transposes:
                dz[n] = operand
            if transposes:
                tiles.store_transposed(transposes[1], n, operand)
            # Registers cannot be indexed by `n`, so rotate the list instead.
            return db and [*db[1:], db[0] + _sum_strips(value)]

        dw, db = sums[0], tiles.over_panels(dz, through_activation, sums[1])
        if transposes:
            tiles.round_and_transpose(x, transposes[0])
        plgpu.commit_smem()
        operands = map(Operand, transposes) if transposes else (Operand(x, True), Operand(dz, True))
        dw = matmul.accumulate(dw, *operands)
        dx = matmul.accumulate(matmul.zeros(tiling.rows, columns), Operand(dz), Operand(weights))
        return (dw, db), dx

    def band(array: Ref, first: Array | int, columns: int) -> Band:
        return Band(pipeline.slot_matrix(array, block, options.slot_axis), first, columns)

    tiles.copy_in(tiles.Window(w.at[block.slot], row=block.column), weights, ready)
    inputs = [band(x, block.column, columns)]
    inputs += [band(array, 0, depth) for array in (dy, y) if array is not None]
    sums = pipeline.scan(step, start, inputs, band(dx, block.column, columns), block, tiling)
    _write_sums(sums, dw, db, block, columns)


def _sum_strips(value: Array) -> Array:
    """The sum of a panel's strips."""
    half = len(value) // 2
    return value if len(value) == _STRIP else _sum_strips(value[:half] + value[half:])


def _write_sums(sums: Sums, dw: Ref, db: Ref | None, block: BlockCoords, rows: int) -> None:
    """Write this block's `dw` and `db`, through the shared memory that the pipeline has freed."""

    def scoped(tile: Ref, vector: Ref) -> None:
        tiles.store(tile, sums[0])
        for n, part in enumerate(sums[1]):
            vector[pl.ds(n * part.shape[1], part.shape[1])] = part.sum(0).astype(vector.dtype)
        plgpu.commit_smem()
        tiles.copy_out(tile, tiles.Window(dw.at[block.split, block.slot], row=block.column), rows)
        if db is not None:
            # Unlike a tile's copy, this copy is not clipped at the end of the row.
            row, place = vector.at[: db.shape[-1]], db.at[block.split, block.slot]
            pl.when(block.column == 0)(lambda: plgpu.copy_smem_to_gmem(row, place))
        plgpu.wait_smem_to_gmem(0)

    shape = sums[0].shape
    pl.run_scoped(scoped, tiles.allocate(*shape, dtype=dw.dtype), plgpu.SMEM(shape[1:], dw.dtype))
