"""Trace a caller's cell for one step of one sequence, and check what it returns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxops._cell.trace import Trace, trace
from jaxops._dispatch import sharding
from jaxops._dispatch.guard import PyTree


class TracedCell(NamedTuple):
    cell: Trace  # Its arguments are the leaves of the carry, and then those of x.
    constants: list[Any]
    carry: list[Array]  # With the types that the cell keeps.
    output_tree: Any


def trace_cell(
    cell: Callable[..., Any],
    weights: PyTree,
    carry: PyTree,
    x: PyTree,
    batch_rank: int,
    *,
    others: PyTree,
) -> TracedCell:
    """The `weights` count as constants. Inside `shard_map`, the carry varies as `others` do too."""

    def attempt(carry: PyTree, constants: Sequence[Any]) -> tuple[Trace, list[Any], Any]:
        axes = sharding.varying_axes((weights, carry, x, others, constants))

        def types(tree: PyTree, dropped: int, axes: Any = axes) -> PyTree:
            return jax.tree.map(lambda a: sharding.row_type(a, dropped, axes), tree)

        flat, constants, result = trace(
            cell, types(weights, 0, None), types(carry, batch_rank), types(x, batch_rank + 1)
        )
        _check_structure(carry, result)
        return flat, constants, result

    flat, constants, (new, output) = attempt(carry, ())
    # As in `lax.scan`, a carry of Python numbers takes the types that the cell gives it.
    is_weak = any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry))
    varies_more = sharding.varying_axes(constants) - sharding.varying_axes((carry, x, others))
    if is_weak or varies_more:
        carry = jax.tree.map(_strengthen, carry, new)
        flat, constants, (new, output) = attempt(carry, constants)
    _check_types(carry, new, batch_rank)

    leaves = jax.tree.leaves(weights)
    given, arguments = flat.arguments[: len(leaves)], flat.arguments[len(leaves) :]
    flat = dataclasses.replace(flat, constants=(*given, *flat.constants), arguments=arguments)
    constants = [*leaves, *constants]
    return TracedCell(flat, constants, jax.tree.leaves(carry), jax.tree.structure(output))


def _strengthen(leaf: Array, new: Any) -> Array:
    if not jax.typeof(leaf).weak_type:
        return leaf
    return lax.convert_element_type(leaf, jax.dtypes.result_type(leaf, new.dtype))


def _check_structure(carry: PyTree, result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"cell must return a pair (carry, y), got {jax.tree.structure(result)}")
    old, new = jax.tree.structure(carry), jax.tree.structure(result[0])
    if old != new:
        raise TypeError(
            f"cell must return a carry with the structure of the one that it takes, {old}, "
            f"got {new}. Pass the carry in the container that the cell returns."
        )


def _check_types(carry: PyTree, new: PyTree, batch_rank: int) -> None:
    pairs = zip(jax.tree.leaves_with_path(carry), jax.tree.leaves(new), strict=True)
    for (path, old), leaf in pairs:
        shape = old.shape[batch_rank:]
        if (shape, old.dtype) != (leaf.shape, leaf.dtype):
            raise TypeError(
                f"cell must keep the shape and type of carry{jax.tree_util.keystr(path)}, but for "
                f"one sequence it takes {old.dtype}{list(shape)} and returns "
                f"{leaf.dtype}{list(leaf.shape)}"
            )
