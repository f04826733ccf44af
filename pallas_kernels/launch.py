"""Launching a kernel, on the GPU or in JAX's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

PyTree = Any
Ref = Any  # A ref or a view of one, for which Pallas has no public type.

_COMPILER_PARAMS = plgpu.CompilerParams(
    # We name every layout. Having them inferred gives the same code and compiles four times slower.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    # A thread reads back only its own stores, except after a barrier that the kernel asks for.
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)
_interpreted = ContextVar[bool]("interpreted")


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[PyTree],
    out_type: PyTree,
    *,
    grid: Mapping[str, int],
    cluster: Mapping[str, int] | None = None,
    warpgroups: int | None = None,
    scratch: Sequence[PyTree] = (),
    name: str,
    interpret: bool,
    detect_races: bool = True,
    **compiler_params: Any,
) -> PyTree:
    """Run `kernel(*inputs, outputs, *scratch)`, with a ref for each array, on every block.

    An array in `out_type`, in place of a `jax.ShapeDtypeStruct`, is updated in place.
    `grid` and `cluster` give the size of each axis that `lax.axis_index` can name. Only the last
    axis of the grid, which varies fastest, may be longer than 65,535. `warpgroups` adds the axis
    "warpgroup" within each block.
    """
    operands, input_tree = jax.tree.flatten(tuple(inputs))
    outputs, output_tree = jax.tree.flatten(out_type)
    updated = {n: x for n, x in enumerate(outputs) if isinstance(x, Array)}
    fresh = {n: x for n, x in enumerate(outputs) if n not in updated}
    cluster = cluster or {}
    # Copies that share one of the interpreter's clocks look ordered, which would hide a race.
    simulation = plgpu.InterpretGPUParams(detect_races=detect_races, num_tma_threads_per_device=251)

    def in_order(new: Sequence[Any], old: Mapping[int, Any]) -> PyTree:
        leaves = {**dict(zip(fresh, new, strict=True)), **old}
        return output_tree.unflatten(leaves[n] for n in range(len(outputs)))

    def call(updated_refs: Mapping[int, Ref]) -> Sequence[Array]:
        def body(*refs: Ref) -> None:
            first, last = len(operands), len(operands) + len(fresh)
            outs = in_order(refs[first:last], updated_refs)
            token = _interpreted.set(interpret)
            try:
                kernel(*input_tree.unflatten(refs[:first]), outs, *refs[last:])
            finally:
                _interpreted.reset(token)

        return plgpu.kernel(
            body,
            out_type=list(fresh.values()),
            scratch_types=list(scratch),
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            cluster=tuple(cluster.values()),
            cluster_names=tuple(cluster),
            num_threads=warpgroups,
            thread_name="warpgroup" if warpgroups else None,
            kernel_name=name,
            interpret=simulation if interpret else None,
            compiler_params=_COMPILER_PARAMS.replace(**compiler_params),
        )(*operands)

    def call_in_place(refs: tuple[Mapping[int, Ref], list[Ref]]) -> None:
        for ref, result in zip(refs[1], call(refs[0]), strict=True):
            ref[...] = result

    if updated:
        blank = [lax.empty(x.shape, x.dtype) for x in fresh.values()]
        final, results = pl.run_state(call_in_place)((updated, blank))
    else:
        final, results = {}, call({})
    return in_order(results, final)


def interpreted() -> bool:
    """Whether the kernel being traced is for the interpreter, which cannot run inline PTX."""
    return _interpreted.get()
