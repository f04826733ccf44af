"""The order of `lax.top_k` as integers. Unlike `lax.sort`, it tells -0 from 0."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def order_keys(x: Array) -> Array:
    """Signed integers of at least 32 bits that compare as the entries of `x` do."""
    x = widened(x)
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    bits = bits.astype(np.promote_types(bits.dtype, np.int32))
    if jnp.issubdtype(x.dtype, jnp.floating):
        return flip_negatives(bits)
    return bits ^ jnp.iinfo(bits.dtype).min if x.dtype.kind == "u" else bits


def flip_negatives(bits: Array) -> Array:
    """From a float's sign and magnitude to two's complement, or back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def widened(x: Array) -> Array:
    """`x` with the same order and at least 16 bits."""
    if x.dtype.itemsize > 1:
        return x
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int16)
