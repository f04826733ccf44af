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

from pallas_kernels.batch_fc import product, stream, tiles
from pallas_kernels.batch_fc.product import Operand
from pallas_kernels.batch_fc.stream import Band, Block, Tiling
from pallas_kernels.launch import Ref, launch
from pallas_kernels.options import Activation

_STRIP = 8  # Rows of `dz` that lie in different threads, and so are added up only at the end.

Sums = tuple[Array, list[Array]]  # `dw` so far; and `db`, if it is wanted, for each panel of `dz`.


def run(
    x: Array,
    w: Array,
    y: Array | None,
    dy: Array,
    *,
    has_bias: bool,
    activation: Activation,
    slot_axis: int,
    tiling: Tiling,
    interpret: bool,
) -> tuple[Array, Array, Array | None]:
    """The gradients of `x`, `w` and the bias. `y` is None if the activation is linear."""
    slots, in_features, out_features = w.shape
    depth, rows, dtype = tiles.padded(out_features, x.dtype), tiling.rows, x.dtype
    sum_type = dtype if tiling.splits == 1 else jnp.float32
    # float32 needs copies of `x` and `dz` that have the batch as their last axis.
    transposes = [] if product.reads_directly(dtype) else [product.height(tiling.columns), depth]
    dw = jax.ShapeDtypeStruct((tiling.splits, *w.shape), sum_type)
    db = jax.ShapeDtypeStruct((tiling.splits, slots, out_features), sum_type) if has_bias else None
    dx, *sums = launch(
        functools.partial(_kernel, activation=activation, slot_axis=slot_axis, tiling=tiling),
        (x, w, y, dy),
        (jax.ShapeDtypeStruct(x.shape, dtype), dw, db),
        grid=stream.grid(tiling, slots, in_features),
        scratch=(
            tiles.allocate(tiling.columns, depth, dtype=dtype),
            plgpu.Barrier(num_arrivals=tiles.panel_count(depth, dtype)),
            *(tiles.allocate(columns, rows, dtype=dtype) for columns in transposes),
        ),
        name="batch_fc_backward",
        interpret=interpret,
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
    activation: Activation,
    slot_axis: int,
    tiling: Tiling,
) -> None:
    slots, in_features, out_features = w.shape
    depth, columns = tiles.padded(out_features, x.dtype), tiling.columns
    block = stream.this_block(tiling, slots, in_features)
    dx, dw, db = grads

    def start() -> Sums:
        plgpu.barrier_wait(ready)
        if transposes:
            tiles.round_in_place(weights)
        panels, _, width = weights.shape
        zeros = plgpu.layout_cast(jnp.zeros((_STRIP, width), jnp.float32), tiles.layout(x.dtype))
        return product.zeros(columns, depth), [] if db is None else [zeros] * panels

    def step(sums: Sums, x: Ref, dz: Ref, y: Ref | None = None) -> tuple[Sums, Array]:
        def through_activation(n: Array, db: list[Array]) -> list[Array]:
            value = tiles.load(dz.at[n])  # It arrives holding the gradient of `y`.
            if y is not None:
                value = activation.backward(value, tiles.load(y.at[n]))
            operand = tiles.rounded(value, dz.dtype)
            if y is not None or transposes:
                dz[n] = operand
            if transposes:
                tiles.store_transposed(transposes[1], n, operand)
            return db and [*db[1:], db[0] + _fold(value)]  # Registers cannot be indexed, so rotate.

        dw, db = sums[0], tiles.over_panels(dz, through_activation, sums[1])
        if transposes:
            tiles.round_and_transpose(x, transposes[0])
        plgpu.commit_smem()
        operands = map(Operand, transposes) if transposes else (Operand(x, True), Operand(dz, True))
        dw = product.accumulate(dw, *operands)
        dx = product.accumulate(product.zeros(tiling.rows, columns), Operand(dz), Operand(weights))
        return (dw, db), dx

    def band(array: Ref, first: Array | int, columns: int) -> Band:
        return Band(stream.of_slot(array, block, slot_axis), first, columns)

    tiles.fetch(tiles.Window(w.at[block.slot], row=block.column), weights, ready)
    inputs = [band(x, block.column, columns)]
    inputs += [band(array, 0, depth) for array in (dy, y) if array is not None]
    sums = stream.scan(step, start, inputs, band(dx, block.column, columns), block, tiling)
    _deliver(sums, dw, db, block, columns)


def _fold(value: Array) -> Array:
    """The sum of a panel's strips."""
    half = len(value) // 2
    return value if len(value) == _STRIP else _fold(value[:half] + value[half:])


def _deliver(sums: Sums, dw: Ref, db: Ref | None, block: Block, rows: int) -> None:
    """Write out this block's sums, through the memory that the stream has given back."""

    def scoped(tile: Ref, vector: Ref) -> None:
        tiles.store(tile, sums[0])
        for n, part in enumerate(sums[1]):
            vector[pl.ds(n * part.shape[1], part.shape[1])] = part.sum(0).astype(vector.dtype)
        plgpu.commit_smem()
        tiles.deliver(tile, tiles.Window(dw.at[block.split, block.slot], row=block.column), rows)
        if db is not None:
            # Unlike a tile's, this copy would not stop at the end of the row.
            row, place = vector.at[: db.shape[-1]], db.at[block.split, block.slot]
            pl.when(block.column == 0)(lambda: plgpu.copy_smem_to_gmem(row, place))
        plgpu.wait_smem_to_gmem(0)

    shape = sums[0].shape
    pl.run_scoped(scoped, tiles.allocate(*shape, dtype=dw.dtype), plgpu.SMEM(shape[1:], dw.dtype))
