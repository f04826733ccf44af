"""Ids, labels and offsets: the integers that say where to read.

Host values are range-checked before JAX can narrow them, and so is a concrete JAX array wherever a
bad value would not show in the result. Traced values are made harmless, and reported under
`checkify`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._checks import check, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._checks.debug_check import debug_checked


def checked(name: str, value: Any, limit: int | None) -> Array:
    """`value` as int32 ids below `limit`, if there is one. A negative id is padding.

    A JAX array's values go unchecked, so use this only where a bad id shows in the result.
    """
    host = check.host_integers(value)
    if host is None:
        return _narrow(check.integers(name, value))
    if limit is not None:
        check_below(name, host, limit)
    if (outside := check.first_outside(host, -INT32_MAX - 1, INT32_MAX)) is not None:
        raise ValueError(f"{name} must fit int32, got {outside}")
    return jnp.asarray(host.astype(np.int32, copy=False))


def in_range(name: str, value: Any, limit: int) -> Array:
    """Like `checked`, but a concrete JAX array is range-checked too."""
    if not check.is_on_host(value) and (host := known(value)) is not None:
        check_below(name, host, limit)
    return checked(name, value, limit)


def known(value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, if it holds integers that can be read now."""
    if not all(map(check.is_known, jax.tree.leaves(value))):
        return None
    return check.host_integers(value if check.is_on_host(value) else jax.device_get(value))


def check_below(name: str, host: np.ndarray, limit: int) -> None:
    """Raise if any of these ids is past the end."""
    if host.size and not jax.export.is_symbolic_dim(limit) and (top := host.max()) >= limit:
        raise ValueError(f"{name} must be less than {limit}, got {top}")


def reported(name: str, ids: Array, limit: int) -> Array:
    """Return `ids`. Under `checkify`, report any id past the end."""
    # Dead code, which only `checkify.index_checks` sees. A sharded `vmap` could not type it.
    if limit != 0 and not jax.typeof(ids).sharding.mesh.explicit_axes:
        lax.dynamic_index_in_dim(jnp.zeros(limit, bool), ids.max(initial=0))
    return debug_checked(ids, ids < limit, f"{name} must be less than {limit}")


def unwrapped(ids: Array) -> Array:
    """`ids` with the padding moved past the end of any axis, where indexing does not wrap it."""
    return jnp.where(ids < 0, INT32_MAX, ids)


def offsets(name: str, value: Any, total: int) -> Array:
    """`value` as int32 offsets that ascend from 0 or more to `total` or less."""
    host = known(value)
    if host is not None and host.ndim == 1 and not jax.export.is_symbolic_dim(total):
        if (outside := check.first_outside(host, 0, total)) is not None:
            raise ValueError(f"{name} must be between 0 and {total}, got {outside}")
        if (drops := np.flatnonzero(host[1:] < host[:-1])).size:
            before, after = host[drops[0] : drops[0] + 2]
            raise ValueError(f"{name} must be in ascending order, got {before} and then {after}")
    value = checked(name, value, None)
    if value.ndim != 1 or value.size == 0:
        raise ValueError(f"{name} must be a vector of at least one offset, got shape {value.shape}")
    return value


def reported_offsets(name: str, offsets: Array, total: int) -> Array:
    """Return `offsets`. Under `checkify`, report any that is out of range or out of order."""
    message = f"{name} must ascend, between 0 and {total}"
    return debug_checked(offsets, are_ascending(offsets, total), message)


def are_ascending(offsets: Array | np.ndarray, total: int) -> Any:
    """Whether the offsets ascend from 0 or more to `total` or less."""
    return (offsets[0] >= 0) & (offsets[:-1] <= offsets[1:]).all() & (offsets[-1] <= total)


def segments(offsets: Array, total: int) -> Array:
    """For each of `total` positions, the `s` with `offsets[s] <= position < offsets[s + 1]`.

    It is -1 before the first offset, and the number of segments from the last one on.
    """
    starts = jnp.zeros_like(offsets, shape=(total,))
    starts = indexing.add(starts, (repaired(offsets, total),), jnp.ones_like(offsets))
    return jnp.cumsum(starts, dtype=jnp.int32) - 1


def repaired(offsets: Array, total: int) -> Array:
    """Clamp the offsets to [0, total], and raise a decreasing one to the running maximum."""
    return lax.cummax(jnp.clip(offsets, 0, total))


def highest(a: Array, b: Array) -> tuple[Array, Array]:
    """The highest of each vector of ids, or -1.

    On a CPU, XLA stores the input of one reduction, but fuses those of a pair: 4 times as fast.
    """
    return lax.reduce((a, b), (np.int32(-1),) * 2, functools.partial(jax.tree.map, lax.max), [0])


def _narrow(ids: Array) -> Array:
    """Cast to int32 with saturation, so that an id stays padding, or stays past the end."""
    if ids.dtype == jnp.int32:
        return ids
    if ids.size != 0 and jnp.iinfo(ids.dtype).max > INT32_MAX:
        ids = jnp.clip(ids, max(-1, jnp.iinfo(ids.dtype).min), INT32_MAX)
    return ids.astype(jnp.int32)
