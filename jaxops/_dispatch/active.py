"""Derivatives in some leaves only, the `active` ones. Integers and booleans are never active."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops._dispatch.guard import Function, PyTree


def jvp_of_nonzero(function: Function, args: PyTree, tangents: Sequence[Any]) -> PyTree:
    """`jax.jvp` for a primitive's rule, which has one tangent for each leaf, maybe a symbolic 0."""
    return jvp_in(function, args, *nonzero(tangents))


def nonzero(tangents: Sequence[Any]) -> tuple[list[int], list[Array]]:
    """The positions and the values of the tangents that are not known to be zero."""
    active = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)]
    return active, [tangents[i] for i in active]


def _restrict(function: Function, args: PyTree, active: list[int]) -> tuple[Function, list[Array]]:
    """`function` as a function of one list, the active leaves of `args`; and that list."""
    leaves, tree = jax.tree.flatten(args)

    def restricted(active_leaves: list[Array]) -> PyTree:
        replacements = dict(zip(active, active_leaves, strict=True))
        return function(*tree.unflatten(replacements.get(i, x) for i, x in enumerate(leaves)))

    return restricted, [leaves[i] for i in active]


def jvp_in(function: Function, args: PyTree, active: list[int], tangents: list[Array]) -> PyTree:
    restricted, primals = _restrict(function, args, active)
    return jax.jvp(restricted, (primals,), (tangents,))


def vjp_in(function: Function, args: PyTree, active: list[int]) -> tuple[PyTree, Function]:
    return jax.vjp(*_restrict(function, args, active))


def floats(tree: PyTree) -> PyTree:
    """None in place of each leaf that has no derivative."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def with_float0(like: PyTree, derivatives: PyTree) -> PyTree:
    """The `derivatives` of `floats(like)`, as JAX gives those of `like`."""
    return jax.tree.map(
        lambda y, d: np.zeros(y.shape, jax.float0) if d is None else d, like, derivatives
    )
