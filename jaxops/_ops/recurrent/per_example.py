"""A kernel's two passes under a `vmap` that shares the weights, as in `jacrev` or `vmap(grad)`.

Such a `vmap` comes after the derivative, too late to join the batch in `run.py`. The kernel would
run once for each example, and read all the weights each time. What it saves is in its own order,
and cannot be joined either. So the backward pass starts again, for all the examples at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._cell.graph import Operands, Wanted
from jaxops._ops.recurrent.fused import Passes, from_scratch
from jaxops._ops.recurrent.reference import Results

_FEWEST_ROWS = 16  # From here on, each example's own batch repays reading the weights.
_BATCH_AXES = Operands(None, None, 0, None, 1, 1, 1)  # pyright: ignore[reportArgumentType]


def sharing_weights(
    kernel_for: Callable[[int], Passes], batch: int, on_xla: Passes | None
) -> Passes:
    """The kernel's passes for this `batch`. `on_xla` may take over a backward pass."""
    kernel = kernel_for(batch)

    def joined(size: int) -> Passes:
        return sharing_weights(kernel_for, size * batch, on_xla)

    def passes(operands: Operands, *, wanted: Wanted | None) -> tuple[Results, Any]:
        if wanted is None or batch >= _FEWEST_ROWS:
            return kernel(operands, wanted=wanted)
        trees = []  # Of the pullback, which is a new function at each trace.

        def saving(operands: Operands) -> tuple[Results, list[Array]]:
            results, pullback = kernel(operands, wanted=wanted)
            trees.append(jax.tree.structure(pullback))
            return results, jax.tree.leaves(pullback)

        def resumed(saved: list[Array], operands: Operands, cotangents: Results) -> Operands:
            return trees[0].unflatten(saved)(operands, *cotangents)

        def forward_rule(size: int, mapped: Any, operands: Operands) -> Any:
            # XLA drops these calls, unless a backward pass outside the `vmap` reads what they save.
            results, saved = _vmap(saving, mapped, operands)
            if size and _shares_weights(mapped[0]):
                rows = _join(size, operands, mapped[0], _BATCH_AXES)
                results = _split(size, joined(size)(rows, wanted=None)[0], (0, 1))
            return results, saved

        def backward_rule(size: int, mapped: Any, saved: Any, *args: Any) -> Operands:
            sums_rows = any((*wanted.matrices, *wanted.vectors)) or args[0].reset_carry
            if not (size and _shares_weights(mapped[1])) or (sums_rows and on_xla is None):
                return _vmap(resumed, mapped, saved, *args)
            # With only the cotangents mapped, XLA runs the forward pass just once.
            if on_xla and (sums_rows or not any(jax.tree.leaves(mapped[1]))):
                return _vmap(functools.partial(from_scratch, on_xla, wanted), mapped[1:], *args)
            rows = _join(size, args, tuple(mapped[1:]), (_BATCH_AXES, (0, 1)))
            return _split(size, from_scratch(joined(size), wanted, *rows), _BATCH_AXES)

        def pullback(saved: list[Array], operands: Operands, *cotangents: Any) -> Operands:
            return _with_rule(resumed, backward_rule)(saved, operands, cotangents)

        results, saved = _with_rule(saving, forward_rule)(operands)
        return results, jax.tree_util.Partial(pullback, saved)

    return passes


def _with_rule(function: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule` gives results that are all mapped along their first axis."""

    def with_flags(*args: Any) -> Any:
        results = rule(*args)
        return results, jax.tree.map(lambda _: True, results)

    (custom := custom_vmap(function)).def_vmap(with_flags)
    return custom


def _vmap(function: Callable[..., Any], mapped: Any, *args: Any) -> Any:
    return jax.vmap(function, jax.tree.map(lambda m: 0 if m else None, tuple(mapped)))(*args)


def _shares_weights(mapped: Operands) -> bool:
    return not any(jax.tree.leaves((mapped.matrices, mapped.vectors, mapped.reset_carry)))


def _join(size: int, tree: Any, mapped: Any, axes: Any) -> Any:
    """Merge the examples into the batch axis of each leaf that has one."""

    def join(axis: int | None, x: Array, is_mapped: bool) -> Array:
        if axis is None:
            return x
        x = jnp.moveaxis(x if is_mapped else lax.broadcast(x, [size]), 0, axis)
        return lax.collapse(x, axis, axis + 2)

    return _by_axis(join, axes, tree, mapped)


def _split(size: int, tree: Any, axes: Any) -> Any:
    def split(axis: int, x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:axis], size, -1, x.shape[-1]), axis, 0)

    return _by_axis(split, axes, tree)


def _by_axis(function: Callable[..., Array], axes: Any, *trees: Any) -> Any:
    def for_leaves(axis: int | None, *parts: Any) -> Any:
        return jax.tree.map(functools.partial(function, axis), *parts)

    return jax.tree.map(for_leaves, axes, *trees, is_leaf=lambda axis: axis is None)
