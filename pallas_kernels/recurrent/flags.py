"""Padding and resets, encoded as one more sequence of input tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.launch import Ref
from pallas_kernels.recurrent import tiles
from pallas_kernels.recurrent.config import UNITS

_CLEARED = 2.0  # A code's magnitude is 2 at a reset, else 1. It is positive at a live step.


class StepFlags(NamedTuple):
    """The rows that are live at one step (by default all), and those that are reset (none)."""

    live: Array | None = None
    cleared: Array | None = None

    def if_live(self, value: Array, otherwise: Array | float = 0.0) -> Array:
        return value if self.live is None else jnp.where(self.live, value, otherwise)

    def unless_cleared(self, value: Array, otherwise: Array | float = 0.0) -> Array:
        return value if self.cleared is None else jnp.where(self.cleared, otherwise, value)


def encode(live: Array | None, clear: Array | None, dtype: DTypeLike) -> Array | None:
    """Turn `[T, B]` booleans into `[T, B, UNITS]` codes. All blocks of a cluster read the same."""
    if live is None and clear is None:
        return None
    code = 1.0 if clear is None else jnp.where(clear, _CLEARED, 1.0)
    code = jnp.asarray(code if live is None else jnp.where(live, code, -code), dtype)
    return jnp.broadcast_to(code[..., None], (*code.shape, UNITS))


def decode(code: Array | None) -> StepFlags:
    return StepFlags() if code is None else StepFlags(code > 0, jnp.abs(code) == _CLEARED)


def window(codes: Ref | None) -> Ref | None:
    return None if codes is None else codes.at[:, tiles.own_rows()]
