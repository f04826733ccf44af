"""The sampled product (SDDMM): for each entry, `dot(outer[row], inner[index])`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.lanes import Vector
from pallas_kernels.launch import Ref
from pallas_kernels.sparse import tiles
from pallas_kernels.sparse.groups import ThreadGroups, aligned_size, load_many, store_many
from pallas_kernels.sparse.tiles import Entries, SparseTiling, StagedTile
from pallas_kernels.sums import sum_in_parts

_UNROLL, _LOADS = 4, 2  # With both operands, a thread has 16 loads in flight.


def choose_tiling(capacity: int, inner: Array, *, interpret: bool) -> SparseTiling:
    """A group reduces with shuffles, so its size is a power of two, and smaller is cheaper."""
    vector_size = aligned_size(inner.shape[1], inner.dtype)
    vectors = inner.shape[1] // vector_size
    threads = pl.cdiv(vectors, _LOADS) if vectors > 8 else vectors
    size = min(pl.next_power_of_2(threads), lanes.WARP)
    groups = ThreadGroups(size, min(pl.cdiv(vectors, size), _LOADS), vector_size)
    run = tiles.choose_run(capacity, groups)
    return SparseTiling(groups, 2 if interpret else _UNROLL, run, groups.per_block * run)


def sample(
    entries: Entries, outer: Array, inner: Array, *, like: jax.ShapeDtypeStruct, interpret: bool
) -> Array:
    tiling = choose_tiling(like.size, inner, interpret=interpret)
    return lanes.launch(
        functools.partial(_sample_tile, tiling=tiling),
        (entries, outer, inner),
        jax.ShapeDtypeStruct((like.size,), like.dtype),
        grid={"block": pl.cdiv(like.size, tiling.tile)},
        scratch=tiles.staging(tiling),
        name="sampled_product",
        interpret=interpret,
    ).reshape(like.shape)


def _sample_tile(
    entries: Entries, outer: Ref, inner: Ref, out: Ref, *scratch: Ref, tiling: SparseTiling
) -> None:
    staged, groups, width = StagedTile(*scratch), tiling.groups, inner.shape[1]
    tile = lax.axis_index("block")
    tiles.stage(entries, staged, tile, tiling, shape=(outer.shape[0], inner.shape[0]))
    first_slot, leads = tiling.first_slot(), groups.group_and_rank()[1] == 0

    @pl.loop(jnp.int32(0), jnp.int32(tiling.run // tiling.unroll))
    def _(step: Array) -> None:
        slot = first_slot + step * tiling.unroll
        rows = load_many(staged.rows, (slot,), tiling.unroll)
        indices = load_many(staged.indices, (slot,), tiling.unroll)

        def add_slice(slice_: Array, dots: Vector) -> Vector:
            own = groups.own_columns(slice_ * groups.columns, width)
            inner_rows = [own.load(inner, index, index >= 0) for index in indices]
            outer_rows = [own.load(outer, r, i >= 0) for r, i in zip(rows, indices, strict=True)]
            return [
                sum((x * y for x, y in zip(xs, ys, strict=True)), dot)
                for xs, ys, dot in zip(outer_rows, inner_rows, dots, strict=True)
            ]

        zeros = [lanes.full(0, jnp.float32)] * tiling.unroll
        slices, terms = pl.cdiv(width, groups.columns), groups.loads * groups.vector_size
        dots = sum_in_parts(slices, terms, add_slice, zeros, jnp.add)
        dots = lanes.reduce(jnp.add, dots, groups.size)
        # Put the results in place of the weights, so that the global stores below are coalesced.
        weights = load_many(staged.weights, (slot,), tiling.unroll, leads)
        results = [dot * weight for dot, weight in zip(dots, weights, strict=True)]
        store_many(staged.weights, (slot,), results, leads)

    lanes.syncthreads()
    first = tile * tiling.tile
    for n in range(0, tiling.tile, lanes.THREADS):
        slot = lanes.thread_idx() + n
        inside = slot < jnp.minimum(out.size - first, tiling.tile)
        lanes.store(out, (first + slot,), lanes.load(staged.weights, (slot,)), inside)
