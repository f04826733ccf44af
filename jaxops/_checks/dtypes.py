"""What every operation needs to know about types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are added up: floats widen to at least float32."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def is_half(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 2


def widen(x: Any) -> Array:
    """16-bit floats as float32, and anything else as it is."""
    return lax.convert_element_type(x, jnp.float32) if is_half(jax.typeof(x).dtype) else x


def extremes(dtype: DTypeLike) -> np.ndarray:
    """The lowest and the highest value of a type."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype == np.bool_ else [-np.inf, np.inf], dtype)
