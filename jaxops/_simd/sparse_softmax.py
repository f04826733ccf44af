"""The softmax of a sparse matrix's entries, which `jaxops/_ops/sparse/softmax.py` defines."""

import jax
import numpy as np
from jax import Array

from jaxops._simd import library
from jaxops._simd.call import call

plan = library.widest  # The kernel takes any size.


def sparse_softmax(
    x: Array,
    indices: Array,
    offsets: Array,
    *,
    inner_size: int,
    by_indices: bool,
    config: library.SimdConfig,
) -> Array:
    """For float32 `x` [capacity], with a capacity of at least 1, and a structure of any values."""
    options = {"inner_size": np.int64(inner_size), "by_indices": by_indices}

    def run(x: Array, indices: Array, offsets: Array, dy: Array | None = None) -> Array:
        args = indices[None], offsets, x, dy
        return call("sparse_softmax", config.width, x, args, options, takes_vmap=True)

    def forward(x: Array, indices: Array, offsets: Array) -> tuple[Array, tuple]:
        y = run(x, indices, offsets)
        return y, (y, indices, offsets)

    def backward(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, None, None]:
        return run(*saved, dy), None, None

    softmax = jax.custom_vjp(lambda *args: run(*args))
    softmax.defvjp(forward, backward)
    return softmax(x, indices, offsets)
