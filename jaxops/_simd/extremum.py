"""A maximum or a minimum that keeps NaN, in one read."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

plan = library.widest  # The kernel takes any size.


def extremum(x: Array, *, axes: range, largest: bool, config: library.SimdConfig) -> Array:
    """Reduce adjacent axes of a non-empty array. It has no derivative."""
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    options = {
        "length": np.int64(math.prod(x.shape[axes.start : axes.stop])),
        "inner": np.int64(math.prod(after)),
        "mantissa_bits": np.int32(jnp.finfo(x.dtype).nmant),
        "largest": largest,
    }
    like = jax.ShapeDtypeStruct((*before, *after), x.dtype)
    return call("extremum", config.width, like, x, options)
