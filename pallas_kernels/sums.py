"""A thread's loop over the terms of a sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

_LONGEST = 4096  # A running float32 sum of this many equal terms is still within 1e-4.
_PART = 1024


def sum_in_parts(
    steps: int,
    terms: int,
    add_step: Callable[[Array, Any], Any],
    zeros: Any,
    combine: Callable[[Array, Array], Array],
) -> Any:
    """Loop over `add_step(step, sums)`, which adds this many `terms` to each of the sums.

    A long sum would drift, so it starts again from `zeros` for each part, and `combine` adds those.
    """
    if steps * terms <= _LONGEST:
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_step, zeros)
    length = _PART // terms

    def add_part(part: Array, sums: Any) -> Any:
        first = part * length
        last = jnp.minimum(first + length, jnp.int32(steps))
        return jax.tree.map(combine, sums, lax.fori_loop(first, last, add_step, zeros))

    return lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(steps, length)), add_part, zeros)
