"""The sampled product: for each entry, `dot(outer[row], inner[index])`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.lanes import Vector
from pallas_kernels.launch import Ref
from pallas_kernels.sparse import tiles
from pallas_kernels.sparse.teams import Teams, aligned_span, load_many, store_many
from pallas_kernels.sparse.tiles import Entries, Staged, Tiling

_BATCH, _PIECES = 4, 2  # With both operands, a thread has 16 loads in flight.


def choose_tiling(capacity: int, inner: Array, *, interpret: bool) -> Tiling:
    """A team adds up by shuffles, so its size is a power of two, and the smaller the cheaper."""
    span = aligned_span(inner.shape[1], inner.dtype)
    vectors = inner.shape[1] // span
    threads = pl.cdiv(vectors, _PIECES) if vectors > 8 else vectors
    size = min(pl.next_power_of_2(threads), lanes.WARP)
    teams = Teams(size, min(pl.cdiv(vectors, size), _PIECES), span)
    run = tiles.choose_run(capacity, teams)
    return Tiling(teams, 2 if interpret else _BATCH, run, teams.number * run)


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
    entries: Entries, outer: Ref, inner: Ref, out: Ref, *scratch: Ref, tiling: Tiling
) -> None:
    staged, teams, width = Staged(*scratch), tiling.teams, inner.shape[1]
    tile = lax.axis_index("block")
    tiles.stage(entries, staged, tile, tiling, shape=(outer.shape[0], inner.shape[0]))
    first_slot, leads = tiling.first_slot(), teams.place()[1] == 0

    @pl.loop(jnp.int32(0), jnp.int32(tiling.run // tiling.batch))
    def _(step: Array) -> None:
        slot = first_slot + step * tiling.batch
        rows = load_many(staged.rows, (slot,), tiling.batch)
        indices = load_many(staged.indices, (slot,), tiling.batch)

        def add_slice(slice_: Array, dots: Vector) -> Vector:
            share = teams.share(slice_ * teams.columns, width)
            far = [share.load(inner, index, index >= 0) for index in indices]
            near = [share.load(outer, row, i >= 0) for row, i in zip(rows, indices, strict=True)]
            return [
                sum((x * y for x, y in zip(xs, ys, strict=True)), dot)
                for xs, ys, dot in zip(near, far, dots, strict=True)
            ]

        slices = jnp.int32(pl.cdiv(width, teams.columns))
        dots = [lanes.full(0, jnp.float32)] * tiling.batch
        dots = lax.fori_loop(jnp.int32(0), slices, add_slice, dots)
        dots = lanes.reduce(jnp.add, dots, teams.size)
        # The results wait in the place of the weights, to leave in whole lines of the cache.
        weights = load_many(staged.weights, (slot,), tiling.batch, leads)
        results = [dot * weight for dot, weight in zip(dots, weights, strict=True)]
        store_many(staged.weights, (slot,), results, leads)

    lanes.sync()
    first = tile * tiling.tile
    for n in range(0, tiling.tile, lanes.THREADS):
        slot = lanes.index() + n
        inside = slot < jnp.minimum(out.size - first, tiling.tile)
        lanes.store(out, (first + slot,), lanes.load(staged.weights, (slot,)), inside)
