"""The equations of the GRU, in the form that resets after the recurrent product."""

import jax.numpy as jnp
from jax import Array, lax

# kernel [I, 3H], recurrent_kernel [H, 3H] and bias [3H], for r, z and n; recurrent_bias [H].
Weights = tuple[Array, Array, Array, Array]


def cell(weights: Weights, h: Array, x: Array) -> tuple[Array, Array]:
    """The carry `h` is at least float32. The output has the type of x and the weights."""
    kernel, recurrent_kernel, bias, recurrent_bias = weights
    wide = h.dtype
    from_x = jnp.dot(x, kernel, preferred_element_type=wide) + bias.astype(wide)
    from_h = jnp.dot(h.astype(x.dtype), recurrent_kernel, preferred_element_type=wide)
    (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3), jnp.split(from_h, 3)
    r, z = lax.logistic(xr + hr), lax.logistic(xz + hz)
    n = jnp.tanh(xn + r * (hn + recurrent_bias.astype(wide)))
    h = z * h + (1 - z) * n
    return h, h.astype(x.dtype)
