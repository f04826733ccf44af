"""Calls a compiled kernel with pytrees of arrays. src/handler.h is the other side."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._simd import library


def call(kernel: str, width: str, like: Any, args: Any, options: Mapping[str, Any]) -> Any:
    """Return a pytree with the shapes and types of `like`.

    The kernel gets the leaves in order, with every float as float32 and None as an empty array.
    """
    results, tree = jax.tree.flatten(like, is_leaf=_is_none)
    shapes = [(0,) if result is None else result.shape for result in results]
    function = jax.ffi.ffi_call(
        library.target(kernel, width),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        vmap_method="sequential",
    )
    operands = [_operand(leaf) for leaf in jax.tree.leaves(args, is_leaf=_is_none)]
    arrays = function(*operands, **options)
    # Under shard_map, a custom call's results are typed as if they were equal on every device.
    varying = {axis for x in operands for axis in jax.typeof(x).manual_axis_type.varying}
    if varying:
        arrays = jax.lax.pcast(arrays, tuple(sorted(varying)), to="varying")
    return tree.unflatten(
        None if result is None else array.astype(result.dtype)
        for result, array in zip(results, arrays, strict=True)
    )


def _operand(array: Any) -> Any:
    if array is None:
        return np.zeros(0, np.float32)
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _is_none(leaf: Any) -> bool:
    return leaf is None
