"""The interpreter's stand-ins for `lanes.load` and `lanes.store`. They fail where a card might.

The interpreter has no masked or gathered access, so each one takes the whole ref to NumPy. It also
runs blocks one after another and sees no race between their stores, so we look for those here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Ref


def load(ref: Ref, indices: Sequence[Array], mask: Array, filler: np.ndarray) -> list[Array]:
    def gather(memory: np.ndarray, indices: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
        offsets = _offsets(memory.shape, indices, mask, filler.nbytes // memory.itemsize)
        values = np.tile(filler, (len(mask), 1))
        values[mask] = memory.reshape(-1)[offsets].view(filler.dtype)
        return list(values.T)

    types = [jax.ShapeDtypeStruct(mask.shape, filler.dtype)] * len(filler)
    return jax.pure_callback(_on_host(gather), types, ref[...], indices, mask)


def store(
    ref: Ref, indices: Sequence[Array], values: Sequence[Array], mask: Array, in_place: bool
) -> None:
    starts_unwritten = not in_place and ref.at[...].memory_space != plgpu.SMEM

    def scatter(
        memory: np.ndarray, indices: np.ndarray, mask: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        offsets, flat = _offsets(memory.shape, indices, mask, len(values)), memory.reshape(-1)
        if starts_unwritten and not _unwritten(flat[offsets]).all():
            raise RuntimeError("race: an element of global memory is stored twice")
        flat[offsets] = values.T[mask]
        if flat[offsets].tobytes() != values.T[mask].tobytes():
            raise RuntimeError("race: two threads store different values in one element")
        return memory

    result = jax.ShapeDtypeStruct(ref.shape, ref.dtype)
    ref[...] = jax.pure_callback(_on_host(scatter), result, ref[...], indices, mask, values)


def _offsets(shape: Sequence[int], indices: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    """The flat offsets that are accessed, as `[threads not masked off, count]`."""
    first = np.zeros(mask.sum(), np.int64)
    for size, index in zip(shape, indices, strict=True):
        first = first * size + index[mask]
    if ((first < 0) | (first + count > np.prod(shape))).any():
        raise IndexError(f"out of bounds: {count} elements at offsets {first} of {shape}")
    if (first % count).any():
        raise IndexError(f"misaligned: {count} elements at offsets {first} of {shape}")
    return first[:, None] + np.arange(count)


def _unwritten(x: np.ndarray) -> np.ndarray:
    """The interpreter fills new memory with NaN, or with the largest integer."""
    return x == np.iinfo(x.dtype).max if jnp.issubdtype(x.dtype, jnp.integer) else np.isnan(x)


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(np.array, args))
