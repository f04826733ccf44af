"""The three sparse products in plain JAX, a chunk of entries at a time.

Written as one gather and one segment sum, each would hold an array of entries x width. Nothing here
is differentiated: `contraction.py` has the derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._checks import dtypes, ids, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._ops.sparse import summation
from jaxops._ops.sparse.chunks import for_each_chunk, ids_at
from jaxops._ops.sparse.structure import Structure, coordinates

# The most numbers in a chunk. A CPU wants it in its cache, and other devices want few launches.
_CPU_CHUNK, _OTHER_CHUNK = 2**16, 2**22


def contract(
    indices: Array,
    offsets: Array,
    first: Array,
    second: Array,
    initial: Array | None = None,
    *,
    want: str,
    like: jax.ShapeDtypeStruct,
) -> Array:
    """`initial` plus the part `want`, from the other two."""
    structure = Structure(indices, offsets)
    start = jnp.zeros_like(second, like.dtype, like.shape) if initial is None else initial
    if 0 in (indices.size, start.size, structure.outer_size):
        return start
    if want == "values":
        args = start.ravel(), *coordinates(structure), first, second
        return _in_chunks(_sample, indices.size, second.shape[1], *args).reshape(like.shape)
    values = first if first.size != 0 else None
    if want == "inner":
        return _scatter(start, structure, values, second)
    zeros = start.astype(dtypes.accumulator(like.dtype))
    return _gather(zeros, structure, values, second).astype(like.dtype)


def _gather(zeros: Array, structure: Structure, values: Array | None, inner: Array) -> Array:
    indices, width = structure.indices, inner.shape[1]
    values = jnp.ones_like(indices, zeros.dtype) if values is None else values
    if structure.is_bags and indices.shape[1] == 1:  # Nothing to sum, so no need for chunks.
        return _bag_sums(indices, values, inner, zeros.dtype)
    if structure.is_bags and _is_small(indices.shape[1] * width):
        bags, length = indices.shape
        return _in_chunks(_sum_bags, bags, length * width, zeros, indices, values, inner)
    targets, sources = coordinates(structure)
    args = zeros, sources, targets, values.ravel(), inner
    is_short = not summation.may_drift(indices.shape[-1], zeros.dtype)
    return _in_chunks(functools.partial(_add_rows, is_short=is_short), indices.size, width, *args)


def _scatter(sums: Array, structure: Structure, values: Array | None, outer: Array) -> Array:
    indices, wide = structure.indices, dtypes.accumulator(sums.dtype)
    one_each = structure.is_bags and indices.shape[1] == 1
    outer_is_terms = one_each and values is None and outer.dtype == sums.dtype == wide
    if outer_is_terms:
        return summation.scatter_add(sums, ids.unwrapped(indices[:, 0]), outer)
    values = jnp.ones_like(indices, wide) if values is None else values
    add = _add_rows if sums.dtype == wide else _add_merged_rows
    args = sums, *coordinates(structure), values.ravel(), outer
    return _in_chunks(add, indices.size, outer.shape[1], *args)


def _in_chunks(run: Callable[..., Array], count: int, size: int, *args: Array) -> Array:
    """Call `run(chunk, *args)`, to go through `count` items of `size` numbers each."""
    if _is_small(count * size):
        return run(count, *args)

    def of_at_most(numbers: int) -> Callable[..., Array]:
        return functools.partial(run, min_dim(count, max_dim(1, numbers // max_dim(1, size))))

    return lax.platform_dependent(
        *args, cpu=of_at_most(_CPU_CHUNK), default=of_at_most(_OTHER_CHUNK)
    )


def _is_small(numbers: int) -> bool:
    return not jax.export.is_symbolic_dim(numbers) and numbers <= _CPU_CHUNK


def _sum_bags(chunk: int, sums: Array, indices: Array, values: Array, inner: Array) -> Array:
    def step(sums: Array, bags: Array) -> Array:
        rows, weights = (x.at[bags].get(mode="clip") for x in (indices, values))
        totals = _bag_sums(rows, weights, inner, sums.dtype)
        return sums.at[bags].set(totals, mode="drop", unique_indices=True)

    return for_each_chunk(step, sums, indices.shape[0], chunk)


def _bag_sums(indices: Array, values: Array, inner: Array, dtype: Any) -> Array:
    terms = values[..., None].astype(dtype) * _read(inner, indices, dtype)
    return jnp.where(indices[..., None] < 0, 0, terms).sum(1, dtype=dtype)


def _sample(
    chunk: int, values: Array, outer_ids: Array, inner_ids: Array, outer: Array, inner: Array
) -> Array:
    def step(values: Array, entries: Array) -> Array:
        rows, columns = ids_at(outer_ids, entries), ids_at(inner_ids, entries)
        left = outer.at[rows].get(mode="clip").astype(values.dtype)
        products = left * _read(inner, _sources(rows, columns), values.dtype)
        if summation.may_drift(inner.shape[1], values.dtype):
            # On a CPU, jax 0.10.2 fuses the bare product of one row into a sum that drifts.
            products = jnp.where(rows[:, None] == INT32_MAX, 0, products)
        sums = jnp.where(rows == INT32_MAX, 0, products.sum(1, dtype=values.dtype))
        return values.at[entries].set(sums, mode="drop", unique_indices=True)

    return for_each_chunk(step, values, outer_ids.size, chunk)


def _add_rows(
    chunk: int,
    sums: Array,
    sources: Array,
    targets: Array,
    values: Array,
    dense: Array,
    *,
    is_short: bool = False,
) -> Array:
    """`sums[targets] += values * dense[sources]`. `is_short` promises few terms for each row."""

    def feed(add: summation.Add, state: Any, targets: Array, *operands: Array) -> Any:
        def step(state: Any, entries: Array) -> Any:
            rows = ids_at(targets, entries)
            return add(state, rows, entries, _terms(entries, rows, *operands, dtype=sums.dtype))

        return for_each_chunk(step, state, targets.size, chunk)

    args = sums, targets, sources, values, dense
    return feed(summation.add_directly, *args) if is_short else summation.accumulate(feed, *args)


def _add_merged_rows(
    chunk: int, sums: Array, sources: Array, targets: Array, values: Array, dense: Array
) -> Array:
    """`_add_rows` for 16-bit `sums`. Each row is rounded once, after its last term."""
    targets, sources, values = lax.sort((targets, sources, values))
    wide = dtypes.accumulator(values.dtype)

    def step(carry: tuple[Array, Array], entries: Array) -> tuple[Array, Array]:
        bits, unfinished = carry
        rows = ids_at(targets, entries)
        is_last = rows != ids_at(targets, entries + 1)
        run = jnp.cumulative_sum(is_last, dtype=jnp.int32, include_initial=True)
        terms = _terms(entries, rows, sources, values, dense, wide)
        totals = jnp.pad(unfinished[None], ((0, chunk), (0, 0)))
        if summation.may_drift(targets.size, wide):
            totals += summation.segment_sum(terms, run[:-1], chunk + 1)
        else:
            totals = totals.at[run[:-1]].add(terms)
        before = bits.at[rows].get(mode="clip").view(sums.dtype)
        after = (before.astype(wide) + totals[run[:-1]]).astype(sums.dtype).view(bits.dtype)
        return bits.at[jnp.where(is_last, rows, INT32_MAX)].set(after, mode="drop"), totals[run[-1]]

    # On a CPU, XLA would widen all of a narrow float array at every update.
    start = sums.view(f"uint{8 * sums.itemsize}"), jnp.zeros_like(sums[0], wide)
    return for_each_chunk(step, start, targets.size, chunk)[0].view(sums.dtype)


def _terms(
    entries: Array, targets: Array, sources: Array, values: Array, dense: Array, dtype: Any
) -> Array:
    weights = values.at[entries].get(mode="clip").astype(dtype)
    return weights[:, None] * _read(dense, _sources(targets, ids_at(sources, entries)), dtype)


def _sources(targets: Array, ids: Array) -> Array:
    """`ids`, but -1 for padding and spare entries. Their NaN would stop `jax_debug_nans`."""
    return jnp.where(targets == INT32_MAX, -1, ids)


def _read(dense: Array, rows: Array, dtype: Any) -> Array:
    """These rows, with NaN for any past the end. A negative one is left to the caller to mask."""
    if dense.shape[0] == 0:
        found = jnp.zeros_like(dense, dtype, (*rows.shape, dense.shape[1]))
    else:
        found = dense.at[rows].get(mode="clip").astype(dtype)
    return indexing.replace_bad(rows[..., None] >= dense.shape[0], found)
