"""From a cell and checked arguments to an implementation."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._cell import parts as cell_parts
from jaxops._cell.graph import Operands, Step, Wanted
from jaxops._cell.parts import Fused, Parts
from jaxops._cell.trace import Trace
from jaxops._checks import check
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import Broadcast, call_with_batch_axes
from jaxops._dispatch.choice import Choice, Implementation, record
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.guard import PyTree
from jaxops._dispatch.plan import Plan, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.recurrent import fused, offers, padding, reference, tracing, xla
from jaxops._ops.recurrent.chunks import in_chunks
from jaxops._ops.recurrent.per_example import sharing_weights
from jaxops._ops.recurrent.reference import Leaves, Results, Shared

_NARROWEST_PIECES = 8  # On average. With 2 to 5 columns, the CPU kernel was slower than a scan.


class LoopOptions(NamedTuple):
    """Everything static about one public call."""

    op: str
    target: Target
    implementation: Implementation | None
    time_major: bool = True
    reverse: bool = False
    checkpoint_every: int | None = None
    rough_logistic: bool = False  # See `Step`.
    gpu_config: tuple[tuple[str, int], ...] = ()  # The one that `tune` is trying.


class Flags(NamedTuple):
    """The caller's `seq_lengths`, `mask` and `resets`."""

    lengths: Array | None = None
    mask: Array | None = None
    resets: Array | None = None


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

    parts = cell_parts.take_apart(cell, len(carry), rough_logistic=options.rough_logistic)
    known = dict(zip(cell.constants, constants, strict=True))
    inputs = _before_the_loop(parts, known, x, live, options.reverse)
    known = dict(zip(parts.constants, cell.evaluate(parts.constants, known), strict=True))
    function = functools.partial(_choose_and_run, parts=parts, options=options)
    if isinstance(parts.fused, Fused):
        # A vmap may give each sequence its own vectors, and still share one call.
        vectors = {v: known.pop(v) for v in parts.fused.own_vectors}
        vectors = jax.tree.map(lambda a: jax.lax.broadcast(a, (1,) * batch_rank), vectors)
        args = known, vectors, reset_carry, carry, inputs, live, clear
        in_axes = None, Broadcast(), None, 0, 1, 1, 1
        bare = functools.partial(function, parts=parts.without_outputs())
        bare = bare if options.target.mesh.empty else None  # It is traced late, outside any mesh.
        last, outputs = call_with_batch_axes(function, args, in_axes, (0, 1), first_only=bare)
    else:
        last, outputs = function(known, {}, reset_carry, carry, inputs, live, clear)
    return last, [jnp.moveaxis(y, 0, time_axis) for y in outputs]


_run_jit = jax.jit(_run, static_argnames=("cell", "options"))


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


def _choose_and_run(
    constants: Mapping[int, Array],
    vectors: Mapping[int, Array],
    reset_carry: Leaves | None,
    carry: Leaves,
    inputs: Leaves,
    live: Array | None,
    clear: Array | None,
    *,
    parts: Parts,
    options: LoopOptions,
) -> Results:
    first, target, reverse = inputs[0], options.target, options.reverse
    batch_rank = first.ndim - 2
    shared = _share(constants, vectors, reset_carry, first, target)
    spec = sharding.batch_spec(target.mesh, first, range(1, 1 + batch_rank))[:-1]
    steps, *batch_shape = sharding.local_shape(target.mesh, first.shape[:-1], spec)
    symbolic = any(map(jax.export.is_symbolic_dim, first.shape))
    chunk = options.checkpoint_every
    chunk = None if symbolic or chunk is None or chunk >= steps else chunk
    sizes = offers.Sizes(chunk or steps, math.prod(batch_shape))

    step = _step_or_obstacle(parts, shared, options)
    # Chunks are copies in time-major order, whatever the caller's layout.
    time_major = options.time_major or chunk is not None

    def plan_for(batch: int) -> Plan:
        problem = step, sizes._replace(batch=batch), target, options.implementation
        kernels = offers.for_step(*problem, time_major=time_major, gpu_config=options.gpu_config)
        all_sizes = *sizes, *parts.carry_sizes
        return choose(options.op, options.implementation, target, all_sizes, **kernels)

    plan = plan_for(sizes.batch)
    args = shared, carry, [plan.recorded(first), *inputs[1:]], live, clear

    static = {"parts": parts, "reverse": reverse}
    chunked = functools.partial(in_chunks, batch_rank=batch_rank, reverse=reverse)
    recompute = (isinstance(step, str) or parts.is_in_pieces) and not parts.cell.has_effects
    plain = functools.partial(reference.loop, **static, batch_rank=batch_rank, recompute=recompute)
    kernel = offers.passes_of(plan)
    # On XLA, a loop of one step has nothing to hoist, and a step in pieces is slow to compile.
    prefers_plain = steps in (0, 1) or sizes.batch == 0 or parts.is_in_pieces
    if isinstance(step, str) or (kernel is None and prefers_plain):
        return chunked(plain, chunk)(*args)
    on_xla = functools.partial(xla.recurrent, step=step, reverse=reverse, platform=target.platform)

    def passes_for(batch: int) -> fused.Passes:
        kernel = offers.passes_of(plan if batch == sizes.batch else plan_for(batch))
        return functools.partial(kernel, step=step, reverse=reverse) if kernel else on_xla

    def for_each_example(operands: Operands, *, wanted: Wanted) -> Any:
        choice = Choice(options.op, "xla", "the gradients of shared weights, for each example")
        carry = [record(choice, operands.carry[0]), *operands.carry[1:]]
        return on_xla(operands._replace(carry=carry), wanted=wanted)

    passes = passes_for(sizes.batch)
    if plan.implementation == "simd":
        passes = sharing_weights(
            passes_for, sizes.batch, None if plan.requested else for_each_example
        )
    guard = plan.guard(on_xla) if kernel else None
    # Chunks inside the derivative rule save x twice. Outside it, devices would sum at each chunk.
    inner, outer = (chunk, None) if sharding.can_shard(target.mesh) else (None, chunk)
    fast = functools.partial(
        fused.loop, **static, passes=passes, guard=guard, spec=spec, chunk=inner
    )
    plain = chunked(plain, inner)
    if kernel:
        other = Choice(options.op, "xla", "a plain scan gives forward-mode and higher derivatives")
        return chunked(with_reference(fast, plain, choice=other), outer)(*args)
    loop = chunked(with_reference(fast, sharding.as_typed(plain, *args)), outer)
    return sharding.auto_sharded(loop, (PartitionSpec(*spec[1:]), PartitionSpec(*spec)))(*args)


def _step_or_obstacle(parts: Parts, shared: Shared, options: LoopOptions) -> Step | str:
    if isinstance(parts.fused, str):
        return parts.fused
    step = fused.step_for(parts.fused, shared)
    is_narrow = sum(node.width for node in step.nodes) < _NARROWEST_PIECES * len(step.nodes)
    if options.implementation is None and parts.is_in_pieces and is_narrow:
        return "features, which lie in many narrow pieces"
    return step


def _share(
    constants: Mapping[int, Array],
    vectors: Mapping[int, Array],
    reset_carry: Leaves | None,
    first: Array,
    target: Target,
) -> Shared:
    """Sort the vectors by whether a `vmap` has made one of their batch axes longer than 1."""
    batch_shape = first.shape[1:-1]
    rank, shared, own = len(batch_shape), dict(constants), {}
    for var, vector in vectors.items():
        if math.prod(vector.shape[:rank]) == 1:
            shared[var] = vector.squeeze(tuple(range(rank)))
        else:
            own[var] = jnp.broadcast_to(vector, (*batch_shape, *vector.shape[rank:]))
    spec = PartitionSpec(*sharding.explicit_spec(first)[1:-1])
    return Shared(shared, sharding.reshard(target.mesh, own, spec), reset_carry)
