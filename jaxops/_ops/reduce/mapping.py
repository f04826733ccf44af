"""A caller's own scalar function, mapped over arrays and reduced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.sharding import shard_alike
from jaxops._dispatch.target import find_target
from jaxops._ops.reduce import reductions


def apply(fn: Callable[..., Any], *xs: ArrayLike) -> Any:
    """`fn` of each element of the operands, which broadcast against each other.

    Args:
        fn: Takes one scalar from each operand, and returns a scalar or a pytree of them. It runs
            under `jax.vmap`, so it branches with `lax.cond` and may close over traced values.
        *xs: One operand or more. Each keeps its type, and a Python scalar stays weakly typed.
            The gradient of a broadcast operand is added up in at least float32.

    Returns:
        What `fn` returns, with an array of the broadcast shape in place of each scalar.

    >>> quotients, remainders = jaxops.apply(divmod, jnp.array([[7], [9]]), jnp.array([2, 4]))
    >>> quotients.tolist(), remainders.tolist()
    ([[3, 1], [4, 2]], [[1, 3], [1, 1]])
    """
    operands, shape = _check_operands(fn, xs)
    return _map(fn, [record_no_kernel("apply", operands[0]), *operands[1:]], shape)


def aggregate(
    fn: Callable[..., Any],
    *xs: ArrayLike,
    axis: reductions.Axis,
    reduce: reductions.Kind = "sum",
    keepdims: bool = False,
) -> Any:
    """`apply(fn, *xs)`, with each result reduced as by `reduce_sum`, `reduce_max` or `reduce_min`.

    Args:
        fn: As in `apply`.
        *xs: As in `apply`.
        axis: One axis of the broadcast shape, several, or None for all.
        reduce: "sum", "max" or "min".
        keepdims: Keep the reduced axes, with size 1.

    >>> points, centre = jnp.array([[1.0, 2.0], [4.0, 6.0]]), jnp.array([1.0, 2.0])
    >>> jaxops.aggregate(lambda a, b: (a - b) ** 2, points, centre, axis=1).tolist()
    [0.0, 25.0]
    """
    operands, shape = _check_operands(fn, xs)
    check.one_of("reduce", reduce, ("sum", "max", "min"))
    axes = reductions.checked_axes(axis, shape, "the broadcast of xs")
    keepdims = check.boolean("keepdims", keepdims)
    results = _map(fn, operands, shape)
    return reductions.reduce(
        results, "aggregate", reduce, axes, keepdims, None, find_target(results)
    )


def _check_operands(fn: Any, xs: Sequence[ArrayLike]) -> tuple[list[Array], check.Shape]:
    """The operands as arrays, and their broadcast shape."""
    if not callable(fn):
        raise TypeError(f"fn must be a function of scalars, got {type(fn).__name__}")
    operands = check.arrays("xs", xs)
    shapes = [x.shape for x in operands]
    try:
        return operands, jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"xs must broadcast to one shape, got shapes {shapes}") from None


def _map(fn: Callable[..., Any], xs: list[Array], shape: check.Shape) -> Any:
    """No `jit` here: it would compile again for each new lambda."""
    if any(x.dtype != dtypes.accumulator(x.dtype) for x in xs):
        xs = [_broadcast_in_float32(x, shape) for x in xs]

    # An operand is mapped only along the axes that it has, so work on a row is done once.
    spans = [_spanned_axes(x, shape) for x in xs]
    xs = [x.reshape([shape[axis] for axis in span]) for x, span in zip(xs, spans, strict=True)]
    mapped = _returning_scalars(fn)
    for axis in reversed(range(len(shape))):
        mapped = jax.vmap(mapped, [0 if axis in span else None for span in spans])
    matching = [[s.index(axis) if axis in s else None for axis in range(len(shape))] for s in spans]
    last_first = reversed(list(zip(xs, matching, strict=True)))  # The last sharding wins.
    return mapped(*reversed(shard_alike(*last_first)))


def _broadcast_in_float32(x: Array, shape: check.Shape) -> Array:
    """Broadcast a float before `fn` can, so that its gradient is not added up in 16 bits."""
    if x.shape == shape or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    if x.dtype == dtypes.accumulator(x.dtype):  # A cast would end a Python scalar's weak type.
        return jnp.broadcast_to(x, shape)
    return jnp.broadcast_to(x.astype(jnp.float32), shape).astype(x.dtype)


def _spanned_axes(x: Array, shape: check.Shape) -> list[int]:
    """The axes of `shape` along which `x` is not broadcast."""
    return [axis for axis, size in enumerate(x.shape, len(shape) - x.ndim) if size == shape[axis]]


def _returning_scalars(fn: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*scalars: Array) -> Any:
        results = fn(*scalars)
        if not jax.tree.leaves(results):
            raise TypeError(f"fn must return a scalar or a pytree of them, got {results!r}")
        return jax.tree.map(_scalar, results)

    return checked


def _scalar(result: Any) -> Array:
    result = check.array("each result of fn", result)
    if result.ndim:
        raise ValueError(
            f"fn must return scalars, got a result of shape {result.shape}; "
            "return several as a tuple, and pass an array as an operand instead of closing over it"
        )
    return result
