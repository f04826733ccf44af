"""The three products of jaxops's sparse contraction, from two kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.options import KernelConfig, reason_against_dtype
from pallas_kernels.sparse.gather import gather
from pallas_kernels.sparse.sample import sample
from pallas_kernels.sparse.tiles import Entries


def plan(
    *, dtype: np.dtype, op: str, entries: int, width: int, interpret: bool = False
) -> KernelConfig | str:
    """Return a configuration, or the reason why the kernel declines this problem."""
    del op, entries  # Any will do.
    if reason := reason_against_dtype(dtype):
        return reason
    if width >= 2**31:
        return f"the GPU kernel takes rows of at most 2^31 - 1 numbers, not {width}"
    return KernelConfig(interpret)


def sparse(
    indices: Array,
    offsets: Array,
    first: Array,
    second: Array,
    initial: Array | None = None,
    *,
    want: str,
    like: jax.ShapeDtypeStruct,
    config: KernelConfig,
) -> Array:
    """Compute `want` from the two other operands. Only "inner" takes an `initial`."""
    # The kernels binary-search the offsets, so raise a decreasing offset to the running maximum.
    ascending = lax.cummax(jnp.clip(offsets, 0, indices.size)) if indices.ndim == 1 else None
    if want == "values":
        entries = Entries(indices, offsets=ascending)
        return sample(entries, first, second, like=like, interpret=config.interpret)
    entries = Entries(indices, first if first.size else None, ascending)
    if want == "inner":
        entries = _transposed(entries, like.shape[0])
    return gather(entries, second, initial, like=like, interpret=config.interpret)


def _transposed(entries: Entries, size: int) -> Entries:
    """Transpose the matrix, by a stable sort of the entries on their indices."""
    indices, values, offsets, _ = entries
    positions = jnp.arange(indices.size, dtype=jnp.int32)
    valid = (indices >= 0) & (indices < size)
    if offsets is not None:
        valid &= (positions >= offsets[0]) & (positions < offsets[-1])
    # XLA's radix sort takes a pass for each byte of the keys.
    keys = jnp.where(valid, indices, size).astype(jnp.uint16 if size < 2**16 else jnp.int32)
    keys, order = lax.sort((keys.ravel(), positions), num_keys=1, is_stable=True)

    def in_order(x: Array) -> Array:
        return x.ravel().at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if offsets is None:
        sources = lax.div(order, jnp.int32(indices.shape[1]))
    else:
        rows = jnp.searchsorted(offsets[1:], positions, "right", method="scan_unrolled")
        sources = in_order(rows.astype(jnp.int32))
    return Entries(
        sources, None if values is None else in_order(values), rows=keys.astype(jnp.int32)
    )
