"""The best-scoring items for each query, found tile by tile."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.derivatives import differentiate_as
from jaxops._dispatch.target import find_target
from jaxops._ops.dense.tiles import Axis, Block, Placement
from jaxops._ops.tables.lookup import embedding_lookup
from jaxops._ops.top_k.top_k import check_k, top_k
from jaxops._ops.top_k.xla import take

_MOST_ROWS = 128
_MOST_KEPT = 2**18  # By all the rows of a tile. With more, merging would take most of the time.

Best = tuple[Array, Array]  # Values and their indices.


class _Options(NamedTuple):
    k: int
    largest: bool
    precision: lax.Precision | None
    placement: Placement


def matmul_top_k(
    queries: ArrayLike,
    items: ArrayLike,
    k: int,
    *,
    largest: bool = True,
    precision: check.PrecisionLike = None,
) -> tuple[Array, Array]:
    """`top_k(queries @ items.T, k)`, without ever holding all the scores.

    The search is exact, and a tie goes to the lower index. If `items` is sharded by rows, each
    device searches its own shard.

    Args:
        queries: `[*batch, D]`.
        items: `[N, D]`.
        k: From 0 to N.
        largest: False gives the smallest scores, smallest first.
        precision: The precision of the product, as a `lax.Precision` or its name.

    Returns:
        The scores and the items' int32 indices, both `[*batch, k]`.

    >>> items = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    >>> scores, indices = jaxops.matmul_top_k(jnp.array([2.0, 3.0]), items, 2)
    >>> scores.tolist(), indices.tolist()
    ([5.0, 3.0], [2, 1])
    """
    queries = check.ranked("queries", queries, ("*batch", "D"))
    items = check.ranked("items", items, ("N", "D"))
    items = check.shaped("items", items, (items.shape[0], queries.shape[-1]), "to match queries")
    k = check_k(k, items.shape[0], "the number of items")
    placement = Placement.of(queries, items, 0, find_target((queries, items)))
    options = _Options(k, check.boolean("largest", largest), check.precision(precision), placement)
    return _matmul_top_k(queries, items, options)


@functools.partial(jax.jit, static_argnums=2)
def _matmul_top_k(queries: Array, items: Array, options: _Options) -> Best:
    def run(queries: Array, items: Array) -> Best:
        search = functools.partial(_search, options)
        return call_with_batch_axes(search, (queries, items), (0, None), (0, 0))

    queries, dtype = record_no_kernel("matmul_top_k", queries), jnp.result_type(queries, items)
    rows = PartitionSpec(*sharding.explicit_spec(queries)[:-1])
    args = sharding.vary_alike((queries.astype(dtype), items))
    return sharding.auto_sharded(run, (rows, rows))(*args)


def _search(options: _Options, queries: Array, items: Array) -> Best:
    k, largest, precision, placement = options
    *batch, depth = queries.shape
    rows, most_rows = math.prod(batch), min(_MOST_ROWS, _MOST_KEPT // max(k, 1) + 1)
    if k == 0 or not (axes := placement.cut(rows, depth, items.shape[0], most_rows)):
        return top_k(_scores(queries, items, precision), k, largest=largest)
    down, across = axes
    flat, fixed = lax.stop_gradient((placement.flatten(queries, len(batch)), items))

    def search_rows(found: Best, block: Block) -> Best:
        return jax.tree.map(block.put, found, _best(block.take(flat), fixed, across, options))

    empty = jnp.zeros_like(flat, shape=(rows, k)), jnp.zeros_like(flat, jnp.int32, (rows, k))
    values, indices = (a.reshape(*batch, k) for a in down.fold(search_rows, empty))
    if jnp.issubdtype(values.dtype, jnp.floating):
        chosen = functools.partial(_scores_of_chosen, precision=precision)
        values = differentiate_as(chosen, (queries, items, indices), value=values)
    return values, indices


def _best(queries: Array, items: Array, across: Axis, options: _Options) -> Best:
    """Each shard keeps its own best so far. Candidates are joined in order, for the ties."""

    def select(values: Array) -> Best:
        return top_k(values, min(options.k, values.shape[-1]), largest=options.largest)

    def merged(values: Array, indices: Array) -> Best:
        values, places = select(values)
        return values, take(indices, places)

    def of_block(block: Block) -> Best:
        scores = _scores(queries, block.take(items), options.precision)
        values, places = select(scores.reshape(len(queries), block.shards, block.length))
        return values, places + block.firsts(len(items))[None, :, None]

    def add_block(best: Best, block: Block) -> Best:
        return merged(*(jnp.concatenate(a, -1) for a in zip(best, of_block(block), strict=True)))

    # The first block fills the list of the best, and takes what the whole blocks leave over.
    whole_blocks = max(across.size - options.k, 0) // across.length
    first = across.size - whole_blocks * across.length
    best = across.fold(add_block, of_block(Block(across.shards, 0, first)), start=first)
    values, indices = (lax.collapse(a, 1) for a in best)
    return merged(values, indices) if across.shards > 1 else (values, indices)


def _scores(queries: Array, items: Array, precision: lax.Precision | None) -> Array:
    return jnp.matmul(queries, items.astype(queries.dtype).T, precision=precision)


def _scores_of_chosen(
    queries: Array, items: Array, indices: Array, precision: lax.Precision | None
) -> Array:
    chosen = embedding_lookup(items, indices).astype(queries.dtype)
    return jnp.einsum("...d,...kd->...k", queries, chosen, precision=precision)
