"""Launches under `vmap`, which adds an axis to the grid. An *example* is one place along it."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from pallas_kernels.launch import PyTree

MOST_EXAMPLES = 65535  # Of one launch: the grid's outer axes can be no longer.


def counting_examples(run: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`run(examples, *args)` as a function of `args`, which cannot be differentiated.

    `examples` is how many the enclosing `vmap`s put in one launch. Too many take several launches.
    """
    function = jax.custom_batching.custom_vmap(functools.partial(run, 1))

    @function.def_vmap
    def rule(size: int, batched: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        def run_all(outer: int, *args: PyTree) -> PyTree:
            together = min(size, MOST_EXAMPLES // outer)

            def run_one(example: list[PyTree]) -> PyTree:
                own = (whole if x is None else x for x, whole in zip(example, args, strict=True))
                return run(outer * max(together, 1), *own)

            mapped = [x if flag else None for x, flag in zip(args, batched, strict=True)]
            if 0 < size == together:
                return jax.vmap(run_one)(mapped)
            return lax.map(run_one, mapped, batch_size=together or None)

        results = counting_examples(run_all)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return function
