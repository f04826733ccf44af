"""The softmax over each sequence of a flat array, and its derivative."""

import functools

import jax
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

plan = library.widest  # The kernel takes any size.


def sequence_softmax(x: Array, offsets: Array, *, config: library.SimdConfig) -> Array:
    """For float32 `x` [N], with N at least 1, and offsets of any values."""
    return _softmax(config.width, x, offsets)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(width: str, x: Array, offsets: Array) -> Array:
    return call("sequence_softmax", width, x, (offsets, x, None), {"backward": False})


def _forward(width: str, x: Array, offsets: Array) -> tuple[Array, tuple[Array, Array]]:
    y = _softmax(width, x, offsets)
    return y, (offsets, y)


def _backward(width: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, None]:
    return call("sequence_softmax", width, dy, (*saved, dy), {"backward": True}), None


_softmax.defvjp(_forward, _backward)
