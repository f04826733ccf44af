"""The three sparse products in plain JAX, a chunk of entries at a time.

Written as one gather and one segment sum, each would hold an array of entries x width. Nothing here
is differentiated: `contraction.py` has the derivatives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._dispatch.sharding import vary_alike
from jaxops._ops import dtypes
from jaxops._ops.checks import INT32_MAX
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
    if initial is None:
        initial = vary_alike(jnp.zeros(like.shape, like.dtype), like=second)
    if indices.size == 0 or initial.size == 0 or offsets.size == 1:
        return initial
    outer, inner = coordinates(Structure(indices, offsets))
    if want == "values":
        run, args = _sample, (outer, inner, first, second)
    elif want == "outer":
        run, args = _add_rows, (inner, outer, first, second)
    else:
        narrow = like.dtype != dtypes.accumulator(like.dtype)
        run, args = _add_merged_rows if narrow else _add_rows, (outer, inner, first, second)

    def in_chunks_of(numbers: int) -> Callable[..., Array]:
        chunk = min_dim(indices.size, max_dim(1, numbers // max_dim(1, second.shape[1])))
        return lambda *args: run(chunk, *args)

    if not jax.export.is_symbolic_dim(second.shape[1] * indices.size) and (
        second.shape[1] * indices.size <= _CPU_CHUNK
    ):
        return run(indices.size, initial, *args)
    return lax.platform_dependent(
        initial, *args, cpu=in_chunks_of(_CPU_CHUNK), default=in_chunks_of(_OTHER_CHUNK)
    )


def _sample(
    chunk: int, values: Array, outer_ids: Array, inner_ids: Array, outer: Array, inner: Array
) -> Array:
    def step(values: Array, entries: Array) -> Array:
        rows, columns = _ids_at(outer_ids, entries), _ids_at(inner_ids, entries)
        products = _read(outer, rows, values.dtype) * _read(inner, columns, values.dtype)
        sums = jnp.where(rows == INT32_MAX, 0, products.sum(1, dtype=values.dtype))
        return values.at[entries].set(sums, mode="drop", unique_indices=True)

    return _for_each_chunk(step, values, outer_ids.size, chunk)


def _add_rows(
    chunk: int, sums: Array, sources: Array, targets: Array, values: Array, dense: Array
) -> Array:
    """`sums[targets] += values * dense[sources]`."""

    def step(sums: Array, entries: Array) -> Array:
        terms = _terms(entries, sources, values, dense, sums.dtype)
        return sums.at[_ids_at(targets, entries)].add(terms, mode="drop")

    return _for_each_chunk(step, sums, targets.size, chunk)


def _add_merged_rows(
    chunk: int, sums: Array, sources: Array, targets: Array, values: Array, dense: Array
) -> Array:
    """The same for narrow `sums`, each row of which is rounded once, after its last term."""
    targets, sources, values = lax.sort((targets, sources, values))
    wide = dtypes.accumulator(values.dtype)

    def step(carry: tuple[Array, Array], entries: Array) -> tuple[Array, Array]:
        bits, unfinished = carry
        rows = _ids_at(targets, entries)
        is_last = rows != _ids_at(targets, entries + 1)
        run = jnp.cumulative_sum(is_last, dtype=jnp.int32, include_initial=True)
        terms = _terms(entries, sources, values, dense, wide)
        totals = jnp.pad(unfinished[None], ((0, chunk), (0, 0))).at[run[:-1]].add(terms)
        before = bits.at[rows].get(mode="clip").view(sums.dtype)
        after = (before.astype(wide) + totals[run[:-1]]).astype(sums.dtype).view(bits.dtype)
        return bits.at[jnp.where(is_last, rows, INT32_MAX)].set(after, mode="drop"), totals[run[-1]]

    # On a CPU, XLA would widen all of a narrow float array at every update.
    start = sums.view(f"uint{8 * sums.itemsize}"), jnp.zeros_like(sums[0], wide)
    return _for_each_chunk(step, start, targets.size, chunk)[0].view(sums.dtype)


def _terms(entries: Array, sources: Array, values: Array, dense: Array, dtype: Any) -> Array:
    weights = values.at[entries].get(mode="clip").astype(dtype)
    return weights[:, None] * _read(dense, _ids_at(sources, entries), dtype)


def _read(dense: Array, rows: Array, dtype: Any) -> Array:
    """These rows, with NaN for any past the end. Integers have no NaN, and read zero."""
    missing = jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 0
    if dense.shape[0] == 0:
        return jnp.full_like(dense, missing, dtype, (rows.size, dense.shape[1]))
    found = dense.at[rows].get(mode="clip").astype(dtype)
    return jnp.where(rows[:, None] < dense.shape[0], found, missing)


def _ids_at(ids: Array, entries: Array) -> Array:
    return ids.at[entries].get(mode="fill", fill_value=INT32_MAX)


def _for_each_chunk(step: Callable[[Any, Array], Any], carry: Any, total: int, chunk: int) -> Any:
    """The last chunk may run past `total`, so the entries are unsigned, and cannot overflow."""
    within = jnp.arange(chunk, dtype=jnp.uint32)

    def body(i: Array, carry: Any) -> Any:
        return step(carry, i.astype(jnp.uint32) * jnp.uint32(chunk) + within)

    return (
        step(carry, within) if chunk == total else lax.fori_loop(0, -(-total // chunk), body, carry)
    )
