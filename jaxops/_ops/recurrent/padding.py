"""Padding and resets: the flags `live` and `clear`, and what a padded step computes on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._dispatch import sharding
from jaxops._dispatch.guard import PyTree


def resets_to_clear(resets: Array | None, live: Array | None, reverse: bool) -> Array | None:
    """The steps that start from the reset carry. A reset marks the boundary before its step."""
    if resets is None:
        return None
    if not reverse:
        return resets if live is None else resets & live
    # Going backwards, the boundary is crossed on the way to the nearest earlier live step.
    if live is not None:
        # So each padded step inherits the reset of the next live step, if there is one.
        time = lax.broadcasted_iota(jnp.int32, live.shape, 0)

        def next_step_with(flags: Array) -> Array:
            return lax.cummin(jnp.where(flags, time, live.shape[0]), reverse=True)

        resets = next_step_with(live & resets) < next_step_with(live & ~resets)
    clear = jnp.concatenate([resets[1:], resets[:1] & False])
    return clear if live is None else clear & live


def where(flags: Array | None, rows: Array, otherwise: Array | None = None) -> Array:
    """The rows whose flag is set, or all of them. Unlike a product, a selection stops NaN.

    `otherwise` may lack the leading axes, and None is zeros.
    """
    if flags is None:
        return rows
    flags = lax.expand_dims(flags, range(flags.ndim, rows.ndim))
    otherwise = jnp.zeros((), rows.dtype) if otherwise is None else otherwise
    return jnp.where(flags, rows, lax.broadcast_to_rank(otherwise, rows.ndim))


def after_reset(clear: Array | None, carry: Any, reset_carry: Any) -> list[Array]:
    """The leaves that a step starts from."""
    keep = None if clear is None else ~clear
    starts = reset_carry or [None] * len(carry)
    return [where(keep, leaf, start) for leaf, start in zip(carry, starts, strict=True)]


def pad_steps(
    multiple: int, inputs: Any, live: Array | None, clear: Array | None, batch_rank: int
) -> tuple:
    """Add steps that are not live, until their number is a multiple of `multiple`."""
    first = inputs[0]
    padding = -first.shape[0] % multiple
    if padding == 0:
        return inputs, live, clear

    def pad(a: Array) -> Array:
        if _is_key(a):  # Which `jnp.pad` refuses.
            return jnp.concatenate([a, a[:padding]])
        return jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1))

    live = jnp.ones_like(first, bool, shape=first.shape[: 1 + batch_rank]) if live is None else live
    return jax.tree.map(pad, (inputs, live, clear))


# A cell may have no finite derivative at zeros, and a cotangent of 0 does not cancel that in the
# gradient of a shared weight. So under JAX's own autodiff a padded step repeats a real one.


def first_step(live: Array, reverse: bool) -> Array:
    """Flags like `live` that mark one sequence's first live step, if any step is live."""

    def narrow(chosen: Array) -> Array:
        for axis in *range(1, chosen.ndim), 0:
            index = lax.broadcasted_iota(jnp.int32, chosen.shape, axis)
            index = index if reverse else -index
            lowest = jnp.iinfo(jnp.int32).min
            chosen &= index == jnp.max(index, where=chosen, initial=lowest)
        return chosen

    return sharding.auto_sharded(narrow, jax.typeof(live).sharding.spec)(live)


def pick(chosen: Array, rows: Array) -> Array | None:
    """The one row that is `chosen`, with no gradient. A random key needs none to replace it."""
    if _is_key(rows):
        return None
    total = where(chosen, lax.stop_gradient(rows)).sum(tuple(range(chosen.ndim)))
    return total.astype(rows.dtype)


def frozen_if_all_padding(live: Array, constants: PyTree) -> PyTree:
    """With no real step to repeat, the constants get no gradient at all."""
    is_used = live.any()

    def freeze(x: Array) -> Array:
        is_varying = sharding.varying_axes(is_used) <= sharding.varying_axes(x)
        is_learned = is_varying and isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        return jnp.where(is_used, x, lax.stop_gradient(x)) if is_learned else x

    return jax.tree.map(freeze, constants)


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
