"""What every operation needs to know about types."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are added up: floats widen to at least float32."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def extremes(dtype: DTypeLike) -> np.ndarray:
    """The lowest and the highest value of a type."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype == np.bool_ else [-np.inf, np.inf], dtype)
