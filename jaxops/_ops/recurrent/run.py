"""From a cell and checked arguments to what its time loop reads."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._cell import parts as cell_parts
from jaxops._cell.parts import Fused, Parts
from jaxops._cell.trace import Trace
from jaxops._checks import check
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import Broadcast, call_with_batch_axes
from jaxops._dispatch.guard import PyTree
from jaxops._dispatch.target import find_target
from jaxops._ops.recurrent import padding, reference, tracing
from jaxops._ops.recurrent.choosing import choose_and_run
from jaxops._ops.recurrent.options import Flags, LoopOptions, are_constants
from jaxops._ops.recurrent.reference import Leaves, Results


def run(
    cell: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    weights: PyTree,
    carry: PyTree,
    reset_carry: PyTree,
    x: PyTree,
    flags: Flags,
    options: LoopOptions,
) -> tuple[PyTree, PyTree]:
    """`cell(weights, carry, x)` over time, in the caller's layout. It may close over anything."""
    batch_rank = jax.tree.leaves(x)[0].ndim - 2
    traced = tracing.trace_cell(cell, weights, carry, x, batch_rank, others=(reset_carry, flags))
    if options.target.mesh.empty and not (target := find_target(traced.constants)).mesh.empty:
        options = options._replace(target=target)
    if are_constants(traced.constants, x):
        options = options._replace(constant_weights=True)
    reset_carry = None if reset_carry is None else jax.tree.leaves(reset_carry)
    function = _run if traced.cell.hides_rule else _run_jit
    args = traced.constants, traced.carry, reset_carry, jax.tree.leaves(x), flags
    last, outputs = function(*args, cell=traced.cell, options=options)
    return jax.tree.structure(carry).unflatten(last), traced.output_tree.unflatten(outputs)


def _run(
    constants: Leaves,
    carry: Leaves,
    reset_carry: Leaves | None,
    x: Leaves,
    flags: Flags,
    *,
    cell: Trace,
    options: LoopOptions,
) -> Results:
    batch_rank = x[0].ndim - 2
    time_axis = 0 if options.time_major else batch_rank
    x, live, resets = jax.tree.map(lambda a: jnp.moveaxis(a, time_axis, 0), (x, *flags[1:]))
    if flags.lengths is not None:
        within = check.steps_within("seq_lengths", flags.lengths, x[0].shape[0])
        live = within if live is None else live & within
    spec = sharding.explicit_spec(x[0])[1 : 1 + batch_rank]
    specs = PartitionSpec(*spec), PartitionSpec(None, *spec), sharding.REPLICATED
    data = sharding.reshard(options.target.mesh, (carry, (x, live, resets), reset_carry), specs)
    carry, (x, live, resets), reset_carry = sharding.vary_alike((data, constants))[0]
    clear = padding.resets_to_clear(resets, live, options.reverse)
    if reset_carry is not None:
        reset_carry = [new.astype(old.dtype) for new, old in zip(reset_carry, carry, strict=True)]
    reset_carry = None if clear is None else reset_carry
    last, outputs = _loop(constants, carry, reset_carry, x, live, clear, cell=cell, options=options)
    return last, [jnp.moveaxis(y, 0, time_axis) for y in outputs]


_run_jit = jax.jit(_run, static_argnames=("cell", "options"))


def _run_derived(
    cell: Callable[..., Any],
    weights: PyTree,
    carry: PyTree,
    reset_carry: PyTree,
    x: PyTree,
    *flags: Array | None,
    options: LoopOptions,
) -> tuple[PyTree, PyTree]:
    """`run` for a cell of `derived.py`, with time first and the flags `live` and `clear`."""
    traced = tracing.trace_cell(cell, weights, carry, x, jax.tree.leaves(x)[0].ndim - 2, others=())
    if options.implementation != "xla":  # A requested kernel need not take this cell.
        options = options._replace(implementation=None, gpu_config=())
    args = traced.constants, traced.carry, jax.tree.leaves(reset_carry) or None, jax.tree.leaves(x)
    last, outputs = _loop(*args, *flags, cell=traced.cell, options=options)
    return jax.tree.structure(carry).unflatten(last), traced.output_tree.unflatten(outputs)


def _loop(
    constants: Leaves,
    carry: Leaves,
    reset_carry: Leaves | None,
    x: Leaves,
    live: Array | None,
    clear: Array | None,
    *,
    cell: Trace,
    options: LoopOptions,
) -> Results:
    batch_rank, mesh = x[0].ndim - 2, options.target.mesh
    parts = cell_parts.take_apart(cell, len(carry), rough_logistic=options.rough_logistic)
    known = dict(zip(cell.constants, sharding.onto(mesh, constants), strict=True))
    inputs = _before_the_loop(parts, known, x, live, options.reverse)
    known = dict(zip(parts.constants, cell.evaluate(parts.constants, known), strict=True))
    rerun = functools.partial(_run_derived, options=options) if mesh.empty else None
    function = functools.partial(choose_and_run, parts=parts, options=options, rerun=rerun)
    if not isinstance(parts.fused, Fused):
        return function(known, {}, reset_carry, carry, inputs, live, clear)

    def without_outputs(*args: Any) -> Results:
        with jax.sharding.use_abstract_mesh(ambient):  # This is traced late, maybe outside it.
            return function(*args, parts=parts.without_outputs())

    # A vmap may give each sequence its own vectors, and still share one call.
    vectors = {v: known.pop(v) for v in parts.fused.own_vectors}
    vectors = jax.tree.map(lambda a: jax.lax.broadcast(a, (1,) * batch_rank), vectors)
    args = known, vectors, reset_carry, carry, inputs, live, clear
    in_axes, ambient = (None, Broadcast(), None, 0, 1, 1, 1), jax.sharding.get_abstract_mesh()
    return call_with_batch_axes(function, args, in_axes, (0, 1), first_only=without_outputs)


def _before_the_loop(
    parts: Parts, constants: Mapping[int, Any], x: Leaves, live: Array | None, reverse: bool
) -> Leaves:
    """The values of `parts.inputs`, for all steps at once."""
    if not isinstance(parts.fused, Fused):
        return x
    if not parts.inputs:
        return [jnp.zeros_like(x[0], jnp.float32, shape=(*x[0].shape[:-1], 1))]
    if live is not None and parts.computes_inputs:
        step = padding.first_step(live, reverse)
        x = [padding.where(live, leaf, padding.pick(step, leaf)) for leaf in x]
        constants = padding.frozen_if_all_padding(live, constants)

    def one_step(x: Leaves) -> Leaves:
        known = {**constants, **dict(zip(parts.x, x, strict=True))}
        return [sharding.replicated(a).ravel() for a in parts.cell.evaluate(parts.inputs, known)]

    return reference.vmap(one_step, x[0].ndim - 1)(x)
