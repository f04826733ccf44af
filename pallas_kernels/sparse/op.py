"""The three products that `jaxops/_ops/sparse/contraction.py` defines, from two kernels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.options import reason_against_type
from pallas_kernels.sparse.gather import gather
from pallas_kernels.sparse.sample import sample
from pallas_kernels.sparse.tiles import Entries


class Config(NamedTuple):
    """It holds no tiling, since derivatives and `vmap` bring other shapes than `plan` saw."""

    interpret: bool = False


def plan(
    *, dtype: np.dtype, op: str, entries: int, width: int, interpret: bool = False
) -> Config | str:
    """Return a configuration, or the reason why there is none."""
    del op, entries  # Any will do.
    if reason := reason_against_type(dtype):
        return reason
    if width >= 2**31:
        return f"the GPU kernel takes rows of at most 2^31 - 1 numbers, not {width}"
    return Config(interpret)


def sparse(
    indices: Array,
    offsets: Array,
    first: Array,
    second: Array,
    initial: Array | None = None,
    *,
    want: str,
    like: jax.ShapeDtypeStruct,
    config: Config,
) -> Array:
    """The part `want`, from the other two. Only "inner" has an `initial`."""
    # The kernels search the offsets, so they must ascend.
    ascending = lax.cummax(jnp.clip(offsets, 0, indices.size)) if indices.ndim == 1 else None
    if want == "values":
        entries = Entries(indices, offsets=ascending)
        return sample(entries, first, second, like=like, interpret=config.interpret)
    entries = Entries(indices, first if first.size else None, ascending)
    if want == "inner":
        entries = _transposed(entries, like.shape[0])
    return gather(entries, second, initial, like=like, interpret=config.interpret)


def _transposed(entries: Entries, size: int) -> Entries:
    """The entries in the order of their indices, which become rows. Equal ones keep their order."""
    indices, values, offsets, _ = entries
    positions = jnp.arange(indices.size, dtype=jnp.int32)
    real = (indices >= 0) & (indices < size)
    if offsets is not None:
        real &= (positions >= offsets[0]) & (positions < offsets[-1])
    # XLA's radix sort takes a pass for each byte of the keys.
    keys = jnp.where(real, indices, size).astype(jnp.uint16 if size < 2**16 else jnp.int32)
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
