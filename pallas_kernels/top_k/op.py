"""The launches of one top-k."""

from jax import Array, lax

from pallas_kernels.top_k.config import Config
from pallas_kernels.top_k.maxima import maxima
from pallas_kernels.top_k.rows import Order
from pallas_kernels.top_k.select import select


def top_k(x: Array, *, k: int, largest: bool, config: Config) -> tuple[Array, Array]:
    """The values and their indices, for 1 <= k <= x.shape[-1]. It has no derivative.

    A `vmap` must be folded into the rows first: a mapped slice need not start on a vector.
    """
    order = Order(8 * x.dtype.itemsize, largest)
    tiers = {1: lax.bitcast_convert_type(x.reshape(-1, x.shape[-1]), f"int{order.size}")}
    for span in config.stored:
        tiers[span] = maxima(tiers[max(tiers)], span // max(tiers), order, config)
    bits, indices = select(tiers, k, order, config)
    shape = (*x.shape[:-1], k)
    return lax.bitcast_convert_type(bits, x.dtype).reshape(shape), indices.reshape(shape)
