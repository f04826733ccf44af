"""Calls a compiled kernel with pytrees of arrays. src/handler.h is the other side."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxops._simd import library


def call(
    kernel: str,
    width: str,
    like: Any,
    args: Any,
    options: Mapping[str, Any],
    in_place: Mapping[int, int] | None = None,
    *,
    takes_vmap: bool = False,
) -> Any:
    """Return a pytree with the shapes and types of `like`.

    The kernel gets the leaves in order, with None as an empty array. `in_place` maps the position
    of an argument to that of a result that starts as its copy. Under `vmap` the kernel is called
    once for each example, unless it `takes_vmap`'s axes: see src/sets.h.
    """
    results, tree = jax.tree.flatten(like, is_leaf=_is_none)
    function = jax.ffi.ffi_call(
        library.target(kernel, width),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(_or_empty, results)],
        vmap_method="expand_dims" if takes_vmap else "sequential",
        input_output_aliases=dict(in_place or {}),
    )
    operands = [_or_empty(leaf) for leaf in jax.tree.leaves(args, is_leaf=_is_none)]
    arrays = function(*operands, **options)
    return tree.unflatten(
        None if result is None else array for result, array in zip(results, arrays, strict=True)
    )


def _or_empty(array: Any) -> Any:
    return np.zeros(0, np.float32) if array is None else array


def _is_none(leaf: Any) -> bool:
    return leaf is None
