"""Top-k along the last axis. The kernel is in src/top_k/."""

import jax
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call


def plan(*, dtype: np.dtype) -> library.SimdConfig | str:
    """Return a configuration, or the reason why the kernel cannot run."""
    if dtype.itemsize not in (2, 4):
        return f"the SIMD kernel takes entries of 16 or 32 bits, not {dtype}"
    return library.widest()


def top_k(x: Array, *, k: int, largest: bool, config: library.SimdConfig) -> tuple[Array, Array]:
    """The values and their indices, for 1 <= k <= x.shape[-1]. It has no derivative."""
    shape = (*x.shape[:-1], k)
    like = jax.ShapeDtypeStruct(shape, x.dtype), jax.ShapeDtypeStruct(shape, np.int32)
    return call("top_k", config.width, like, x, {"largest": largest})
