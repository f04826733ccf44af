"""The sparse products for CPUs, which `jaxops/_ops/sparse/contraction.py` defines."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

_PARTS = ("values", "outer", "inner")  # In the order of src/sparse/handlers.cc.

plan = library.widest  # The kernel takes any size.


def sparse(
    indices: Array,
    offsets: Array,
    first: Array,
    second: Array,
    initial: Array | None = None,
    *,
    want: str,
    like: jax.ShapeDtypeStruct,
    config: library.SimdConfig,
) -> Array:
    """The part `want`, from the other two. "values" is float32. Only "inner" has an `initial`."""
    args = jnp.atleast_2d(indices), offsets, first.astype(jnp.float32), second, initial
    options = {"want": np.int32(_PARTS.index(want))}
    in_place = {} if initial is None else {4: 0}
    return call("sparse", config.width, like, args, options, in_place, takes_vmap=True)
