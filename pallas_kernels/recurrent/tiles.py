"""Tiles of `[ROWS, UNITS]`, and how they move between global memory, shared memory and registers.

A warpgroup's *window* on an array is its own rows and units. TMA copies read zeros outside the
array and never write there, so the batch and the number of steps need no padding.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import ptx
from pallas_kernels.launch import PyTree, Ref, interpreted
from pallas_kernels.recurrent.config import ROWS, UNITS
from pallas_kernels.recurrent.steps import Stack

State = TypeVar("State")

# Warp w owns units 8w to 8w + 7, and its lane 4g + t holds rows 2t and 2t + 1 of unit 8w + g.
# That is where the tensor cores leave a product, so all the gates of a unit meet in one thread.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, UNITS), (2, 8), (1,))),
    warp_dims=(-4,),
    lane_dims=(-2, -5),
    vector_dim=-1,
)


def warpgroups() -> int:
    """The number of warpgroups in each block."""
    return lax.axis_size("warpgroup")


def warpgroup() -> Array | int:
    """This warpgroup's index in its block. Each call costs a shuffle, so keep it out of loops."""
    return lax.axis_index("warpgroup") if warpgroups() > 1 else 0


def index() -> Array:
    """Which tile of the hidden units this warpgroup owns."""
    return lax.axis_index("block") * warpgroups() + warpgroup()


def windows(arrays: Sequence[Ref]) -> list[Ref]:
    """This warpgroup's window on each part of each `[..., B, parts * H]` array."""
    hidden, first = _hidden(), index() * UNITS
    return [
        array.at[..., own_rows(), pl.ds(start + first, UNITS)]
        for array in arrays
        for start in range(0, array.shape[-1], hidden)
    ]


def stack_types(stacks: Sequence[Stack], part: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
    """The types of arrays whose parts each have this shape."""
    return [jax.ShapeDtypeStruct((*part[:-1], s.parts * part[-1]), s.dtype) for s in stacks]


def itemsizes(windows: PyTree) -> int:
    """The bytes of one element of each window."""
    return sum(window.dtype.itemsize for window in jax.tree.leaves(windows, is_leaf=_is_ref))


def own_rows() -> pl.Slice:
    return pl.ds(lax.axis_index("cluster") * ROWS, ROWS)


def unpadded(hidden: int) -> Callable[[Array], Array]:
    """A function that zeroes the units from `hidden` on, where a cell may have computed NaN."""
    if hidden == _hidden():
        return lambda tile: tile
    units = plgpu.broadcasted_iota(jnp.int32, (ROWS, UNITS), 1, layout=LAYOUT)
    is_real = units + index() * UNITS < hidden
    return lambda tile: jnp.where(is_real, tile, 0.0)


def full(number: float) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS, UNITS), number, jnp.float32), LAYOUT)


def load(tiles: PyTree) -> PyTree:
    """Read tiles in shared memory as float32."""
    return _map(lambda t: plgpu.load(t, layout=LAYOUT, optimized=False).astype(jnp.float32), tiles)


def store(tiles: PyTree, values: PyTree) -> None:
    """Write tiles in shared memory, rounding to their type."""
    for tile, value in _pairs(tiles, values):
        tile[...] = plgpu.layout_cast(value.astype(tile.dtype), LAYOUT)


def buffer(shape: tuple[int, ...], dtype: DTypeLike) -> pl.MemoryRef:
    """Shared memory for each warpgroup. Its rows of 64 or 128 bytes are swizzled across banks."""
    swizzle = plgpu.SwizzleTransform(shape[-1] * jnp.dtype(dtype).itemsize)  # pyright: ignore
    return plgpu.SMEM((warpgroups(), *shape), dtype, transforms=(swizzle,))


def own(buffers: PyTree, me: Array | int) -> PyTree:
    """The part of each buffer that belongs to the warpgroup `me`."""
    return _map(lambda parts: parts.at[me], buffers)


def allocate(body: Callable[..., State], *types: PyTree) -> State:
    """Run `body` with scratch memory. This is a barrier, so every warpgroup must call it."""
    return pl.run_scoped(body, *types, collective_axes="warpgroup")


def load_global(windows: PyTree) -> PyTree:
    """Read tiles in global memory as float32."""

    def scoped(buffers: PyTree, ready: Ref) -> PyTree:
        buffers, ready = own((buffers, ready), warpgroup())
        _map(lambda source, tile: plgpu.copy_gmem_to_smem(source, tile, ready), windows, buffers)
        plgpu.barrier_wait(ready)
        values = load(buffers)
        _fence()  # The next copy may reuse this memory.
        return values

    ready = plgpu.Barrier(num_arrivals=_count(windows), num_barriers=warpgroups())
    return allocate(scoped, _buffers(windows), ready)


def store_global(windows: PyTree, values: PyTree) -> None:
    """Write tiles to global memory."""

    def scoped(buffers: PyTree) -> None:
        buffers = own(buffers, warpgroup())
        store(buffers, values)
        _fence()
        _map(plgpu.copy_smem_to_gmem, buffers, windows)
        _fence(drain=True)

    allocate(scoped, _buffers(windows))


def scan(
    step: Callable[[Array, State, PyTree, PyTree], State],
    state: State,
    inputs: PyTree,
    outputs: PyTree,
    *,
    steps: int,
    chunk: int,
    reverse: bool,
) -> State:
    """Loop `step(steps done, state, input tiles, output tiles)` over `[T, ROWS, UNITS]` windows.

    The tiles are double-buffered in shared memory, `chunk` steps at a time, so that copies overlap
    arithmetic. `step` gets the whole block's output tiles, as `[warpgroup, ROWS, UNITS]`, and must
    write its own warpgroup's.
    """
    chunk = min(chunk, steps)
    chunks, me = pl.cdiv(steps, chunk), warpgroup()

    def first_step(k: Array) -> Array:
        return (chunks - 1 - k if reverse else k) * chunk

    def scoped(in_buffers: PyTree, out_buffers: PyTree, ready: Ref) -> State:
        def barrier(stage: Array) -> Ref:
            return ready.at[2 * me + stage]

        def prefetch(k: Array) -> None:
            times, stage = pl.ds(first_step(k), chunk), k & 1
            for array, stages in _pairs(inputs, own(in_buffers, me)):
                plgpu.copy_gmem_to_smem(array.at[times], stages.at[stage], barrier(stage))

        def run_chunk(k: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            # If the compiler sees that a chunk of 1 is always full, it sets up copies mid-step.
            left = lax.optimization_barrier(steps - first_step(k))
            stage, length = k & 1, jnp.minimum(chunk, left)

            def run_step(j: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
                done, state = carry
                t = length - 1 - j if reverse else j
                ins, outs = _map(lambda ref: ref.at[:, stage, t], (in_buffers, out_buffers))
                return done + 1, step(done, state, own(ins, me), outs)

            plgpu.barrier_wait(barrier(stage))
            carry = lax.fori_loop(jnp.int32(0), length, run_step, carry)
            _fence()  # Also waits for chunk k - 1's outputs to leave the other buffer.
            for array, stages in _pairs(outputs, own(out_buffers, me)):
                times = pl.ds(first_step(k), chunk)
                plgpu.copy_smem_to_gmem(stages.at[stage], array.at[times], commit_group=False)
            plgpu.commit_smem_to_gmem_group()
            # With three chunks `k` is a constant here, and hoisting its addresses would spill.
            pl.when(k + 2 < chunks)(lambda: prefetch(lax.optimization_barrier(k) + 2))
            return carry

        for k in range(min(2, chunks)):
            prefetch(jnp.int32(k))
        _, final = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), run_chunk, (jnp.int32(0), state))
        _fence(drain=True)
        return final

    ready = plgpu.Barrier(num_arrivals=_count(inputs), num_barriers=2 * warpgroups())
    return allocate(scoped, _buffers(inputs, 2, chunk), _buffers(outputs, 2, chunk), ready)


def _fence(drain: bool = False) -> None:
    """Wait until earlier copies have read shared memory, and publish stores to later copies.

    `drain` also waits for the earlier copies' writes. Pallas's own calls would take two barriers.
    """
    if interpreted():
        plgpu.wait_smem_to_gmem(0, wait_read_only=not drain)
        plgpu.commit_smem()
    else:
        wait = "cp.async.bulk.wait_group" + ("" if drain else ".read")
        ptx.inline()(lambda: ptx.run(f"{wait} 0; fence.proxy.async.shared::cta; bar.sync 0;"))()


def _hidden() -> int:
    return lax.axis_size("block") * warpgroups() * UNITS


def _buffers(windows: PyTree, *leading: int) -> PyTree:
    return _map(lambda array: buffer((*leading, ROWS, UNITS), array.dtype), windows)


def _is_ref(node: object) -> bool:
    return hasattr(node, "dtype")  # A view of a ref is itself a pytree, but must count as a leaf.


def _map(function: Callable[..., Any], *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=_is_ref)


def _pairs(first: PyTree, second: PyTree) -> list[tuple[Ref, Ref]]:
    return list(zip(*(jax.tree.leaves(t, is_leaf=_is_ref) for t in (first, second)), strict=True))


def _count(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree, is_leaf=_is_ref))
