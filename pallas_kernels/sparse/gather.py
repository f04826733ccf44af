"""The weighted gather-and-sum of rows: `out[row] = the sum of weight * dense[index]`.

Each thread group walks an equally long *run* of entries, and writes each row when the row ends. A
row may span several runs or tiles. The partial sum where the row ends is its *head*, and the
earlier partial sums are its *tails*. A segmented scan adds up the tails within a block, and a
fix-up kernel adds those of earlier blocks. The order of each sum depends only on the structure.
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
from pallas_kernels.sparse.groups import (
    ThreadColumns,
    ThreadGroups,
    add,
    aligned_size,
    load_many,
    scan_buffer,
    segmented_scan,
)
from pallas_kernels.sparse.tiles import Entries, SparseTiling, StagedTile

_MAX_GROUP = 32  # Threads. A wider row is cut into slices of columns, each with its own blocks.
_SMALL_GROUP = 16  # A thread loads several narrow vectors, as long as its group stays this big.
_UNROLL = 8  # Dense rows that a group has in flight.
_TAILS_AT_ONCE = 4  # Tails that a group has in flight in the fix-up kernel.


def choose_tiling(indices: Array, dense: Array, *, adds: bool, interpret: bool) -> SparseTiling:
    """If bags are short, a tile holds whole bags, and no fix-up kernel is needed."""
    vector_size = aligned_size(dense.shape[1], dense.dtype)
    vectors = dense.shape[1] // vector_size
    loads = max(1, min(vectors // _SMALL_GROUP, 4 // vector_size))
    slices = pl.cdiv(vectors, _MAX_GROUP * loads)
    groups = ThreadGroups(pl.cdiv(vectors, slices * loads), loads, vector_size)

    # Adding in place takes two loads an entry. The interpreter is slow to compile each load.
    unroll = 2 if interpret else _UNROLL // (1 + adds)
    run = tiles.choose_run(indices.size * slices, groups)
    slots = groups.per_block * run
    length = indices.shape[-1]  # No row is longer.
    if length > min(4 * slots, tiles.MAX_SLOTS):
        return SparseTiling(groups, unroll, run, slots - 1, splits_rows=True)
    tile = min(max(1, slots // length) * length, indices.size)
    return SparseTiling(groups, unroll, pl.cdiv(tile, groups.per_block * unroll) * unroll, tile)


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
    # Blocks are ordered by slice, so that a slice of a wide table is more likely to stay in L2.
    grid = {"block": pl.cdiv(width, tiling.groups.columns) * count}
    if not adds and entries.indices.ndim == 1:  # A row with no entries is never written.
        initial = jnp.zeros_like(dense, like.dtype, like.shape)
    partial_sums = jax.ShapeDtypeStruct((count, width), jnp.float32)
    # For each tile: its first and last row, the first row's head, and the last row's tail.
    ends = jax.ShapeDtypeStruct((count, 2), jnp.int32), partial_sums, partial_sums

    out, ends = lanes.launch(
        functools.partial(
            _sum_tile, tiling=tiling, count=count, adds=adds, in_place=initial is not None
        ),
        (entries, dense),
        (like if initial is None else initial, ends if tiling.splits_rows else None),
        grid=grid,
        scratch=(*tiles.staging(tiling), scan_buffer(tiling.groups)),
        name="gather_and_sum",
        interpret=interpret,
    )
    if not tiling.splits_rows:
        return out
    return lanes.launch(
        functools.partial(_fix_up, tiling=tiling, adds=adds),
        ends,
        out,
        grid=grid,
        scratch=(scan_buffer(tiling.groups),),
        name="fix_up_split_rows",
        interpret=interpret,
    )


def _sum_tile(
    entries: Entries,
    dense: Ref,
    outputs: tuple[Ref, tuple[Ref, Ref, Ref] | None],
    *scratch: Ref,
    tiling: SparseTiling,
    count: int,
    adds: bool,
    in_place: bool,
) -> None:
    (out, ends), staged, groups = outputs, StagedTile(*scratch[:-1]), tiling.groups
    slice_, tile = lanes.divide(lax.axis_index("block"), count)
    own = groups.own_columns(slice_ * groups.columns, dense.shape[1])
    first_slot = tiling.first_slot()
    tiles.stage(entries, staged, tile, tiling, shape=(out.shape[0], dense.shape[0]))

    def row_at(slot: Array | int) -> Array:
        return lanes.load(staged.rows, (slot,))[0]

    writer = functools.partial(_writer, out, own, adds=adds, in_place=in_place)
    # The row that continues from the previous run. It needs the earlier tails, so it comes last.
    inherited = row_at(jnp.maximum(first_slot - 1, 0))

    def walk(step: Array, state: tuple[Array, Vector, Vector]) -> tuple[Array, Vector, Vector]:
        row, sums, head = state
        slot = first_slot + step * tiling.unroll
        rows, indices, weights = (load_many(ref, (slot,), tiling.unroll) for ref in staged)
        rows = [row, *rows]
        ended = [rows[n] != rows[n + 1] for n in range(tiling.unroll)]
        complete = [ended[n] & (rows[n] != inherited) for n in range(tiling.unroll)]
        terms = [own.load(dense, index, index >= 0) for index in indices]
        writers = list(map(writer, rows, complete))
        for n, weight in enumerate(weights):
            writers[n](sums)
            head = _where(ended[n] ^ complete[n], sums, head)
            sums = add(_where(ended[n], groups.zeros(), sums), [weight * x for x in terms[n]])
        return rows[-1], sums, head

    steps = jnp.int32(tiling.run // tiling.unroll)
    start = inherited, groups.zeros(), groups.zeros()
    row, tail, head = lax.fori_loop(jnp.int32(0), steps, walk, start)

    tail, earlier = segmented_scan(
        groups, scratch[-1], tail, lambda group: row_at((group + 1) * tiling.run - 1) == row
    )
    head, has_head = add(earlier, head), row != inherited
    is_last = first_slot == tiling.slots - tiling.run
    if ends is None:  # The tile ends where a row does.
        writer(row, is_last)(tail)
    else:
        (edges, heads, tails), first_row = ends, row_at(0)
        records = (lanes.thread_idx() == (groups.per_block - 1) * groups.size) & (slice_ == 0)
        lanes.store(edges, (tile, 0), [first_row, row], records)
        own.store(tails, tile, tail, is_last)
        own.store(heads, tile, head, has_head & (inherited == first_row))
        has_head &= inherited != first_row
    writer(inherited, has_head)(head)


def _fix_up(
    edges: Ref, heads: Ref, tails: Ref, out: Ref, buffer: Ref, *, tiling: SparseTiling, adds: bool
) -> None:
    """If a tile's first row ends in that tile, write the sum of the row's head and tails."""
    groups, unroll = tiling.groups, min(tiling.unroll, _TAILS_AT_ONCE)
    slice_, tile = lanes.divide(lax.axis_index("block"), edges.shape[0])
    own = groups.own_columns(slice_ * groups.columns, out.shape[1])
    group, _ = groups.group_and_rank()
    row, last_row = lanes.load(edges, (tile, 0), count=2)

    def has_tail(tile: Array) -> Array:
        return lanes.load(edges, (tile, 1), tile >= 0, fill=-1)[0] == row

    def add_tails(state: tuple[Array, Array, Vector]) -> tuple[Array, Array, Vector]:
        _, latest, sums = state
        mine = [latest - group - n * groups.per_block for n in range(unroll)]
        latest -= unroll * groups.per_block
        more, *masks = map(has_tail, [latest, *mine])
        terms = [own.load(tails, at, mask) for at, mask in zip(mine, masks, strict=True)]
        return lanes.scalar(more.astype(jnp.int32)), latest, functools.reduce(add, terms, sums)

    @pl.when(lanes.scalar(last_row - row) != 0)
    def write_first_row() -> None:
        is_last = group == groups.per_block - 1
        start = jnp.int32(1), tile - 1, own.load(heads, tile, is_last)
        write = _writer(out, own, row, is_last, adds=adds, in_place=True)
        _, _, sums = lax.while_loop(lambda state: state[0] != 0, add_tails, start)
        sums, _ = segmented_scan(groups, buffer, sums, lambda _: True)
        write(sums)


def _writer(
    out: Ref, own: ThreadColumns, row: Array, mask: Array, *, adds: bool, in_place: bool
) -> Callable[[Vector], None]:
    """Return a function that writes a row's sums. If `adds`, prefetch the row's old values now."""
    mask &= row < out.shape[0]
    before = own.load(out, row, mask, in_place=True) if adds else None
    return lambda sums: own.store(
        out, row, add(before, sums) if before else sums, mask, in_place=in_place
    )


def _where(mask: Array, a: Vector, b: Vector) -> Vector:
    return [lax.select(mask, x, y) for x, y in zip(a, b, strict=True)]
