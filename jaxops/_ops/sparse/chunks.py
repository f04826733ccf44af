"""A loop over entries, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks.check import INT32_MAX


def ids_at(indices: Array, entries: Array) -> Array:
    return indices.at[entries].get(mode="fill", fill_value=INT32_MAX)


def for_each_chunk(step: Callable[[Any, Array], Any], carry: Any, total: int, chunk: int) -> Any:
    """The last chunk may run past `total`. Positions are unsigned so that they do not overflow."""
    within = jnp.arange(chunk, dtype=jnp.uint32)

    def body(i: Array, carry: Any) -> Any:
        return step(carry, lax.convert_element_type(i, jnp.uint32) * jnp.uint32(chunk) + within)

    if chunk == total:
        return step(carry, within)
    return lax.fori_loop(0, -(-total // chunk), body, carry)
