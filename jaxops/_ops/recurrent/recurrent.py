"""The public time loop for any cell."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import PyTree
from jaxops._dispatch.target import find_target
from jaxops._ops.recurrent.options import check_flags, check_loop, sequence_axes, split_axes
from jaxops._ops.recurrent.run import run

Carry = TypeVar("Carry")
Y = TypeVar("Y")


def recurrent(
    cell: Callable[[Carry, Any], tuple[Carry, Y]],
    carry: Carry | None,
    x: Any,
    *,
    seq_lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_carry: Carry | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[Carry, Y]:
    """Any cell over whole sequences, fused into one loop.

    The options not listed here are those of `lstm`. A cell that no kernel supports runs on XLA,
    with the same handling of padding and resets, and `explain` says why.

    Args:
        cell: `cell(carry, x) -> (carry, y)`, one step of *one* sequence, as for `lax.scan`. It may
            close over anything, and all of that has gradients. `y` is an array or a pytree.
        carry: A pytree whose leaves have the batch axes in front. None starts from `reset_carry`.
        x: `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`. Or a pytree whose first leaf is
            that, and whose other leaves have the same leading axes. Give integer ids as
            `[*batch, T, 1]`.
        reset_carry: A carry with no batch axes, from which each segment starts. None is zeros.

    Returns:
        The last carry, and each leaf of `y` as `[*batch, T, ...]` or `[T, *batch, ...]`.

    >>> kernel, recurrent_kernel = jnp.ones((3, 5)), jnp.eye(5)
    >>> def elman(h, x):
    ...     h = jnp.tanh(x @ kernel + h @ recurrent_kernel)
    ...     return h, h
    >>> h, ys = jaxops.recurrent(elman, jnp.zeros((2, 5)), jnp.ones((2, 4, 3)), seq_lengths=[4, 1])
    >>> ys.any(axis=-1).tolist()
    [[True, True, True, True], [True, False, False, False]]
    """
    if not callable(cell):
        raise TypeError(f"cell must be a function of (carry, x), got {type(cell).__name__}")
    x = _as_arrays("x", x)
    if not (leaves := jax.tree.leaves_with_path(x)):
        raise ValueError(f"x must hold at least one array, got {x!r}")
    path, first = leaves[0]
    axes = ", ".join(sequence_axes(time_major))
    if first.ndim < 2:
        raise ValueError(f"{_name('x', path)} must have shape [{axes}], got {first.shape}")
    _check_leading("x", x, first.shape[:-1], "the batch and time axes of its first leaf")
    _, batch_shape = split_axes(first, time_major)
    carry, reset_carry = _as_arrays("carry", carry), _as_arrays("reset_carry", reset_carry)
    if carry is None and reset_carry is None:
        raise ValueError("carry is None, which needs a reset_carry. Pass zeros [*batch, ...].")
    if carry is None:
        carry = jax.tree.map(lambda leaf: lax.broadcast(leaf, batch_shape), reset_carry)
    _check_leading("carry", carry, batch_shape, "the batch axes of x")
    if reset_carry is not None:
        _check_reset_carry(reset_carry, carry, len(batch_shape))
    flags = check_flags(first, time_major, seq_lengths, mask, resets)
    target = find_target((x, carry))
    options = check_loop("recurrent", target, implementation, time_major, reverse, checkpoint_every)

    def step(_: Any, carry: Carry, x: Any) -> tuple[Carry, Any]:
        try:
            return cell(carry, x)
        except Exception as error:
            error.add_note(
                f"recurrent gave the cell one step of one sequence: a carry of shape "
                f"{jax.tree.map(jnp.shape, carry)} and an x of shape {jax.tree.map(jnp.shape, x)}. "
                f"It read {_name('x', path)}, of shape {first.shape}, as [{axes}]."
            )
            raise

    return run(step, (), carry, reset_carry, x, flags, options)


def _name(name: str, path: Any) -> str:
    return name + jax.tree_util.keystr(path)


def _as_arrays(name: str, tree: PyTree) -> PyTree:
    """A cell may take arrays of any type, random keys and complex numbers included."""

    def convert(path: Any, leaf: Any) -> Array:
        is_complex = not isinstance(leaf, Array | str) and jnp.iscomplexobj(leaf)
        if isinstance(leaf, Array) or is_complex:
            return jnp.asarray(leaf)
        return check.array(_name(name, path), leaf)

    return jax.tree.map_with_path(convert, tree)


def _check_leading(name: str, tree: PyTree, shape: tuple[int, ...], meaning: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{_name(name, path)} must start with the axes {shape}, {meaning}, "
                f"got shape {leaf.shape}"
            )


def _check_reset_carry(reset_carry: PyTree, carry: PyTree, batch_rank: int) -> None:
    if (given := jax.tree.structure(reset_carry)) != (expected := jax.tree.structure(carry)):
        raise TypeError(f"reset_carry must have the structure of carry, {expected}, got {given}")
    leaves = zip(jax.tree.leaves_with_path(reset_carry), jax.tree.leaves(carry), strict=True)
    for (path, leaf), like in leaves:
        name, shape = _name("reset_carry", path), like.shape[batch_rank:]
        if leaf.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, the carry's without its batch axes, "
                f"got {leaf.shape}"
            )
        for kind in jnp.inexact, jnp.complexfloating:
            if jnp.issubdtype(leaf.dtype, kind) and not jnp.issubdtype(like.dtype, kind):
                raise TypeError(f"{name} must fit the carry's type {like.dtype}, got {leaf.dtype}")
