"""The weighted gather-and-sum of rows: `out[row] = the sum of weight * dense[index]`.

Every team walks an equal run of entries, and writes a row whenever the next one begins. A row may
cross from one run into the next, or from one tile into the next. Its *head* is the part in the run
or tile where it ends, and those before leave it their *tails*. Teams hand over their tails in
shared memory, and blocks through a second kernel. The structure alone sets the order of every sum.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.lanes import Vector
from pallas_kernels.launch import Ref
from pallas_kernels.sparse import tiles
from pallas_kernels.sparse.teams import (
    Share,
    Teams,
    add,
    aligned_span,
    board,
    load_many,
    running_sums,
)
from pallas_kernels.sparse.tiles import Entries, Staged, Tiling

_LARGEST_TEAM = 32  # Threads. A wider row is cut into slices, each with blocks of its own.
_SMALL_TEAM = 16  # Down to this size, a team's threads take several narrow pieces each.
_BATCH = 8  # Rows that a team has in flight.
_TAILS_AT_ONCE = 4  # Likewise, in the second kernel.


def choose_tiling(indices: Array, dense: Array, *, adds: bool, interpret: bool) -> Tiling:
    """A tile holds whole bags if they are short, which saves the second kernel."""
    span = aligned_span(dense.shape[1], dense.dtype)
    vectors = dense.shape[1] // span
    pieces = max(1, min(vectors // _SMALL_TEAM, 4 // span))
    slices = pl.cdiv(vectors, _LARGEST_TEAM * pieces)
    teams = Teams(pl.cdiv(vectors, slices * pieces), pieces, span)

    # Adding takes two loads an entry. Every load takes the interpreter long to compile.
    batch = 2 if interpret else _BATCH // (1 + adds)
    run = tiles.choose_run(indices.size * slices, teams)
    slots = teams.number * run
    length = indices.shape[-1]  # No row is longer.
    if length > min(4 * slots, tiles.MOST_SLOTS):
        return Tiling(teams, batch, run, slots - 1, splits_rows=True)
    tile = min(max(1, slots // length) * length, indices.size)
    return Tiling(teams, batch, pl.cdiv(tile, teams.number * batch) * batch, tile)


def gather(
    entries: Entries,
    dense: Array,
    initial: Array | None,
    *,
    like: jax.ShapeDtypeStruct,
    interpret: bool,
) -> Array:
    """The sums, added to `initial` in place if there is one."""
    adds = initial is not None
    tiling = choose_tiling(entries.indices, dense, adds=adds, interpret=interpret)
    count, width = pl.cdiv(entries.indices.size, tiling.tile), dense.shape[1]
    # Slice after slice, so that a wide table has a better chance of staying in the cache.
    grid = {"block": pl.cdiv(width, tiling.teams.columns) * count}
    if not adds and entries.indices.ndim == 1:  # A row with no entries is never written.
        initial = jnp.zeros_like(dense, like.dtype, like.shape)
    partial_sums = jax.ShapeDtypeStruct((count, width), jnp.float32)
    # For each tile: its first and last row, the head of the first, and the tail of the last.
    ends = jax.ShapeDtypeStruct((count, 2), jnp.int32), partial_sums, partial_sums

    out, ends = lanes.launch(
        functools.partial(
            _sum_tile, tiling=tiling, count=count, adds=adds, in_place=initial is not None
        ),
        (entries, dense),
        (like if initial is None else initial, ends if tiling.splits_rows else None),
        grid=grid,
        scratch=(*tiles.staging(tiling), board(tiling.teams)),
        name="gather_and_sum",
        interpret=interpret,
    )
    if not tiling.splits_rows:
        return out
    return lanes.launch(
        functools.partial(_join_tiles, tiling=tiling, adds=adds),
        ends,
        out,
        grid=grid,
        scratch=(board(tiling.teams),),
        name="join_split_rows",
        interpret=interpret,
    )


def _sum_tile(
    entries: Entries,
    dense: Ref,
    outputs: tuple[Ref, tuple[Ref, Ref, Ref] | None],
    *scratch: Ref,
    tiling: Tiling,
    count: int,
    adds: bool,
    in_place: bool,
) -> None:
    (out, ends), staged, teams = outputs, Staged(*scratch[:-1]), tiling.teams
    slice_, tile = lanes.divide(lax.axis_index("block"), count)
    share, first_slot = teams.share(slice_ * teams.columns, dense.shape[1]), tiling.first_slot()
    tiles.stage(entries, staged, tile, tiling, shape=(out.shape[0], dense.shape[0]))

    def row_at(slot: Array | int) -> Array:
        return lanes.load(staged.rows, (slot,))[0]

    writer = functools.partial(_writer, out, share, adds=adds, in_place=in_place)
    # The row that was open when the run began. It lacks the earlier tails, so it is written last.
    inherited = row_at(jnp.maximum(first_slot - 1, 0))

    def walk(step: Array, state: tuple[Array, Vector, Vector]) -> tuple[Array, Vector, Vector]:
        row, sums, head = state
        slot = first_slot + step * tiling.batch
        rows, indices, weights = (load_many(ref, (slot,), tiling.batch) for ref in staged)
        rows = [row, *rows]
        ended = [rows[n] != rows[n + 1] for n in range(tiling.batch)]
        whole = [ended[n] & (rows[n] != inherited) for n in range(tiling.batch)]
        terms = [share.load(dense, index, index >= 0) for index in indices]
        writers = list(map(writer, rows, whole))
        for n, weight in enumerate(weights):
            writers[n](sums)
            head = _where(ended[n] ^ whole[n], sums, head)
            sums = add(_where(ended[n], teams.zeros(), sums), [weight * x for x in terms[n]])
        return rows[-1], sums, head

    steps, start = jnp.int32(tiling.run // tiling.batch), (inherited, teams.zeros(), teams.zeros())
    row, tail, head = lax.fori_loop(jnp.int32(0), steps, walk, start)

    tail, earlier = running_sums(
        teams, scratch[-1], tail, lambda team: row_at((team + 1) * tiling.run - 1) == row
    )
    head, has_head = add(earlier, head), row != inherited
    is_last = first_slot == tiling.slots - tiling.run
    if ends is None:  # The tile ends where a row does.
        writer(row, is_last)(tail)
    else:
        (edges, heads, tails), first_row = ends, row_at(0)
        records = (lanes.index() == (teams.number - 1) * teams.size) & (slice_ == 0)
        lanes.store(edges, (tile, 0), [first_row, row], records)
        share.store(tails, tile, tail, is_last)
        share.store(heads, tile, head, has_head & (inherited == first_row))
        has_head &= inherited != first_row
    writer(inherited, has_head)(head)


def _join_tiles(
    edges: Ref, heads: Ref, tails: Ref, out: Ref, board: Ref, *, tiling: Tiling, adds: bool
) -> None:
    """Write the first row of a tile, if it ends there."""
    teams, batch = tiling.teams, min(tiling.batch, _TAILS_AT_ONCE)
    slice_, tile = lanes.divide(lax.axis_index("block"), edges.shape[0])
    share, team = teams.share(slice_ * teams.columns, out.shape[1]), teams.place()[0]
    row, last_row = lanes.load(edges, (tile, 0), count=2)

    def has_tail(tile: Array) -> Array:
        return lanes.load(edges, (tile, 1), tile >= 0, fill=-1)[0] == row

    def add_tails(state: tuple[Array, Array, Vector]) -> tuple[Array, Array, Vector]:
        _, latest, sums = state
        mine = [latest - team - n * teams.number for n in range(batch)]
        latest -= batch * teams.number
        more, *masks = map(has_tail, [latest, *mine])
        terms = [share.load(tails, at, mask) for at, mask in zip(mine, masks, strict=True)]
        return lanes.scalar(more.astype(jnp.int32)), latest, functools.reduce(add, terms, sums)

    @pl.when(lanes.scalar(last_row - row) != 0)
    def _() -> None:
        is_last = team == teams.number - 1
        start = jnp.int32(1), tile - 1, share.load(heads, tile, is_last)
        write = _writer(out, share, row, is_last, adds=adds, in_place=True)
        _, _, sums = lax.while_loop(lambda state: state[0] != 0, add_tails, start)
        sums, _ = running_sums(teams, board, sums, lambda _: True)
        write(sums)


def _writer(
    out: Ref, share: Share, row: Array, mask: Array, *, adds: bool, in_place: bool
) -> Callable[[Vector], None]:
    """A function that writes a row's sums. What they add to is asked for now, well ahead."""
    mask &= row < out.shape[0]
    before = share.load(out, row, mask, in_place=True) if adds else None
    return lambda sums: share.store(
        out, row, add(before, sums) if before else sums, mask, in_place=in_place
    )


def _where(mask: Array, a: Vector, b: Vector) -> Vector:
    return [lax.select(mask, x, y) for x, y in zip(a, b, strict=True)]
