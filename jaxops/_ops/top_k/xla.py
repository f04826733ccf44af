"""Top-k in plain JAX. The k best entries of a row lie in the k blocks with the best maxima."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._dispatch.derivatives import unchecked
from jaxops._ops.top_k.order import flip_negatives, order_keys

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4, 32
_WORTH_BLOCKS = 2**17  # Entries. With fewer, XLA's own float32 top-k is faster on a CPU.
# On a GPU blocks cost several launches, so they need long rows, or many of a middling length.
_LONG_ROW, _MIDDLING_ROW = 8192, 512


def select(x: Array, *, k: int, largest: bool, platform: str) -> tuple[Array, Array]:
    """The values and indices along the last axis. `platform` affects only the speed."""
    if k == 0:
        return x[..., :0], jnp.zeros_like(x[..., :0], jnp.int32)
    width, plain_floats = x.shape[-1], x.dtype == jnp.float32 and largest
    # Decide while tracing: a GPU branch in `platform_dependent` would be traced on CPUs too.
    gpu_blocks = platform == "gpu" and _gpu_block_size(x, k) is not None
    if gpu_blocks and plain_floats and k <= 16 and width >= 1024:
        gpu_blocks = False  # XLA has a kernel for these, which reads x once and sorts nothing.
    if plain_floats and not gpu_blocks and (_is_small(x) or not _block_size(width, k)):
        values, indices = lax.top_k(x, k)
        return values, indices

    def keys(x: Array) -> Array:
        return order_keys(x) if largest else ~order_keys(x)

    def on_cpu(x: Array) -> Array:
        return _by_blocks(x, keys, k, gpu=False)

    def elsewhere(x: Array) -> Array:
        if gpu_blocks:
            return _by_blocks(x, keys, k, gpu=True)
        return lax.top_k(x if largest else keys(x), k)[1]

    indices = lax.platform_dependent(x, cpu=on_cpu, default=elsewhere)
    return take(x, indices), indices


def _by_blocks(x: Array, keys: Callable[[Array], Array], k: int, *, gpu: bool) -> Array:
    """The indices of the k largest keys."""
    *batch, width = x.shape
    size = _gpu_block_size(x, k) if gpu else _block_size(width, k)
    if size is None:
        return _largest(keys(x), k, gpu=gpu)
    count = width // size
    end = count * size
    maxima = keys(x[..., :end].reshape(*batch, count, size)).max(-1)
    blocks = jnp.sort(_by_blocks(maxima, lambda keys: keys, k, gpu=gpu))  # In order, for the ties.
    inside = blocks[..., None] * size + lax.broadcasted_iota(jnp.int32, (*batch, k, size), x.ndim)
    rest = jnp.full_like(x[..., end:], end, jnp.int32)  # Sharded as x is.
    rest += lax.broadcasted_iota(jnp.int32, rest.shape, x.ndim - 1)
    candidates = jnp.concatenate([inside.reshape(*batch, k * size), rest], -1)
    return take(candidates, _largest(keys(take(x, candidates)), k, gpu=gpu))


def _block_size(width: int, k: int) -> int | None:
    if jax.export.is_symbolic_dim(width) or width < k * _SMALLEST_BLOCK**2:
        return None
    return min(math.isqrt(width // k), _LARGEST_BLOCK)


def _gpu_block_size(x: Array, k: int) -> int | None:
    size = _block_size(x.shape[-1], k)
    return size if size and x.shape[-1] >= (_LONG_ROW if _is_small(x) else _MIDDLING_ROW) else None


def _is_small(x: Array) -> bool:
    return not jax.export.is_symbolic_dim(x.size) and x.size < _WORTH_BLOCKS


def _largest(keys: Array, k: int, *, gpu: bool) -> Array:
    if gpu:  # Read as floats, some keys are NaN, which XLA's GPU kernel may put in any order.
        return lax.top_k(keys, k)[1]
    # On a CPU, XLA sorts whole rows unless they are float32. So hand it floats in the same order.
    if keys.dtype == jnp.int32:
        keys = lax.bitcast_convert_type(flip_negatives(keys), jnp.float32)
    # XLA also falls back to a sort if it can fuse the next operation into the top-k.
    return lax.optimization_barrier(lax.top_k(keys, k)[1])


def take(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(
        x, indices, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )


def take_differentiably(x: Array, indices: Array) -> Array:
    return unchecked(lambda indices, x: take(x, indices))(indices, x)
