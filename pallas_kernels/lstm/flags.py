"""Padding and resets, encoded as one more sequence of input tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.launch import Ref
from pallas_kernels.lstm import tiles
from pallas_kernels.lstm.config import UNITS

_PADDED, _LIVE, _CLEARED = 0.0, 1.0, 2.0


class StepFlags(NamedTuple):
    """Whether each row is padded, live or reset at one step. If `code` is None, all are live."""

    code: Array | None

    def if_live(self, value: Array, otherwise: Array | float = 0.0) -> Array:
        return value if self.code is None else jnp.where(self.code != _PADDED, value, otherwise)

    def unless_cleared(self, value: Array) -> Array:
        return value if self.code is None else jnp.where(self.code == _CLEARED, 0.0, value)


def encode(live: Array | None, clear: Array | None, dtype: DTypeLike) -> Array | None:
    """Turn `[T, B]` booleans into `[T, B, UNITS]` codes. All blocks of a cluster read the same."""
    if live is None and clear is None:
        return None
    code = _LIVE if live is None else jnp.where(live, _LIVE, _PADDED)
    code = jnp.asarray(code if clear is None else jnp.where(clear, _CLEARED, code), dtype)
    return jnp.broadcast_to(code[..., None], (*code.shape, UNITS))


def window(codes: Ref | None) -> Ref | None:
    return None if codes is None else codes.at[:, tiles.own_rows()]
