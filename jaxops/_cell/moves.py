"""The primitives that only move elements, and so add no node. They take JAX's parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxops._cell.builder import Builder, Refs, UnsupportedError

# These leave the numbers, and their gradients, as they are.
IDENTITIES = (
    *("copy", "name", "optimization_barrier", "jaxops_choice"),
    *("pvary", "reshard", "sharding_constraint"),
)


def _broadcast_in_dim(x: Refs, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Refs:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _pad(x: Refs, filler: Refs, *, padding_config: Any) -> Refs:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = low + (1 + interior) * np.arange(len(x))
        padded = np.full((places[-1] + 1 + high, *x.shape[1:]), filler)
        is_kept = (places >= 0) & (places < len(padded))
        padded[places[is_kept]] = x[is_kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def _reshape(x: Refs, *, new_sizes: Any, dimensions: Any, **_: Any) -> Refs:
    return x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)


def _slice(x: Refs, *, start_indices: Any, limit_indices: Any, strides: Any) -> Refs:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


MOVES: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda *xs, **_: list(xs)),
    "stop_gradient": lambda x: x,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def gather(
    b: Builder, x: Refs, index: Refs, *, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> Refs:
    """One window at a known place, as in the derivative of `scatter`."""
    window = _window(b, x, index, dimension_numbers.start_index_map, slice_sizes)
    return x[window].squeeze(dimension_numbers.collapsed_slice_dims)


def scatter(
    b: Builder, op: str | None, x: Refs, index: Refs, update: Refs, dimension_numbers: Any
) -> Refs:
    """`x.at[2:5].set(update)`, or with an elementwise `op` of the old and new values."""
    update = np.expand_dims(update, dimension_numbers.inserted_window_dims)
    window = _window(b, x, index, dimension_numbers.scatter_dims_to_operand_dims, update.shape)
    result = x.copy()
    result[window] = b.map(op, x[window], update) if op else update
    return result


def _window(
    b: Builder, x: Refs, index: Refs, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[slice, ...]:
    if index.ndim != 1 or not b.is_from("literal", index).all():
        raise UnsupportedError("with an array of indices")
    starts = dict(zip(axes, map(int, b.numbers(index)), strict=True))
    window = tuple(slice(starts.get(n, 0), starts.get(n, 0) + size) for n, size in enumerate(sizes))
    if any(cut.start < 0 or cut.stop > size for cut, size in zip(window, x.shape, strict=True)):
        raise UnsupportedError("out of bounds")
    return window
