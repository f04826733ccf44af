"""Launching under `vmap`, which adds a grid axis with one index for each example."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from pallas_kernels.launch import PyTree

MAX_EXAMPLES = 65535  # In one launch: CUDA's limit on a grid's y and z axes.


def with_vmap_size(run: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Turn `run(examples, *args)` into a function of `args`, which cannot be differentiated.

    `examples` counts what the enclosing `vmap`s put in one launch. A longer `vmap` takes several.
    """
    function = jax.custom_batching.custom_vmap(functools.partial(run, 1))

    @function.def_vmap
    def rule(size: int, batched: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        def run_all(outer: int, *args: PyTree) -> PyTree:
            per_launch = min(size, MAX_EXAMPLES // outer)

            def run_one(example: list[PyTree]) -> PyTree:
                own = (
                    unmapped if x is None else x for x, unmapped in zip(example, args, strict=True)
                )
                return run(outer * max(per_launch, 1), *own)

            mapped = [x if flag else None for x, flag in zip(args, batched, strict=True)]
            if 0 < size == per_launch:
                return jax.vmap(run_one)(mapped)
            return lax.map(run_one, mapped, batch_size=per_launch or None)

        results = with_vmap_size(run_all)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return function
