"""Which problems the kernels accept, and the launches of one top-k."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.options import KernelConfig, reason_against_dtype
from pallas_kernels.top_k.maxima import maxima
from pallas_kernels.top_k.rows import KeyOrder
from pallas_kernels.top_k.select import select
from pallas_kernels.top_k.tiling import MAX_K, choose_tiling

_MAX_ROWS = 2**30


def plan(
    *, dtype: DTypeLike, rows: int, width: int, k: int, interpret: bool = False
) -> KernelConfig | str:
    """Return a configuration, or the reason why the kernel declines this problem."""
    del width  # Any will do.
    if k > MAX_K:
        return f"the GPU kernel holds at most {MAX_K} entries of a row on chip, and k is {k}"
    if rows > _MAX_ROWS:
        return f"the GPU kernel takes at most {_MAX_ROWS} rows, not {rows}"
    return reason_against_dtype(dtype) or KernelConfig(interpret)


def top_k(x: Array, *, k: int, largest: bool, config: KernelConfig) -> tuple[Array, Array]:
    """The values and their indices, for k <= x.shape[-1]. This function has no derivative.

    The shape need not be the one that `plan` saw. The caller must fold any `vmap` into the rows,
    because a mapped slice might not be aligned for vector loads.
    """
    rows, width, shape = math.prod(x.shape[:-1]), x.shape[-1], (*x.shape[:-1], k)
    if isinstance(reason := plan(dtype=x.dtype, rows=rows, width=width, k=k), str):
        raise ValueError(f'top_k of the shape {x.shape}: {reason}. Use implementation="xla".')
    if 0 in shape:
        return x[..., :k], jnp.zeros_like(x, jnp.int32, shape)
    tiling = choose_tiling(rows, width, k, x.dtype.itemsize)
    order = KeyOrder(8 * x.dtype.itemsize, largest)
    pyramid = {1: lax.bitcast_convert_type(x.reshape(rows, width), f"int{order.size}")}
    for size in tiling.precomputed:
        last = max(pyramid)
        pyramid[size] = maxima(pyramid[last], size // last, order, tiling.vector, config.interpret)
    bits, indices = select(pyramid, k, order, tiling, config.interpret)
    return lax.bitcast_convert_type(bits, x.dtype).reshape(shape), indices.reshape(shape)
