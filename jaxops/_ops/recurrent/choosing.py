"""Choose the time loop's implementation, once the whole batch is known, and run it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._cell.graph import Operands, Step, Wanted
from jaxops._cell.parts import Parts
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Choice, record
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.forward_mode import forward_mode_from
from jaxops._dispatch.guard import Function, Guard
from jaxops._dispatch.plan import Plan, choose
from jaxops._dispatch.target import Target
from jaxops._ops.recurrent import derived, fused, offers, reference, xla
from jaxops._ops.recurrent.chunks import in_chunks
from jaxops._ops.recurrent.options import LoopOptions
from jaxops._ops.recurrent.per_example import sharing_weights
from jaxops._ops.recurrent.reference import Leaves, Results, Shared


def choose_and_run(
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
    rerun: derived.Rerun | None,
) -> Results:
    first, target, reverse = inputs[0], options.target, options.reverse
    batch_rank = first.ndim - 2
    shared = _share(constants, vectors, reset_carry, first, target)
    spec = sharding.batch_spec(target.mesh, first, range(1, 1 + batch_rank))[:-1]
    steps, *batch_shape = sharding.local_shape(target.mesh, first.shape[:-1], spec)
    symbolic = any(map(jax.export.is_symbolic_dim, first.shape))
    chunk = options.checkpoint_every
    chunk = None if symbolic or chunk is None or chunk >= steps else chunk
    batch, step = math.prod(batch_shape), _step_or_obstacle(parts, shared, options)

    @functools.cache
    def plan_for(batch: int) -> Plan:
        sizes, requested = offers.Sizes(chunk or steps, batch), options.implementation
        kernels = offers.for_step(
            step,
            sizes,
            target,
            requested,
            time_major=options.time_major or chunk is not None,  # Chunks are time-major copies.
            gpu_config=options.gpu_config,
            copies_weights=parts.transposes_weights,
            constant_weights=options.constant_weights,
        )
        return choose(options.op, requested, target, (*sizes, *parts.sizes), **kernels)

    plan = plan_for(batch)
    args = shared, carry, inputs, live, clear
    static = {"parts": parts, "reverse": reverse}
    chunked = functools.partial(in_chunks, batch_rank=batch_rank, reverse=reverse)
    recompute = (isinstance(step, str) or parts.is_fragmented) and not parts.cell.has_effects
    plain = functools.partial(reference.loop, **static, batch_rank=batch_rank, recompute=recompute)
    # On XLA, a loop of one step has nothing to hoist, and a fragmented step is slow to compile.
    prefers_plain = steps in (0, 1) or batch == 0 or parts.is_fragmented
    if isinstance(step, str) or (plan.kernel is None and prefers_plain):
        return _recorded(plan.choice, chunked(plain, chunk))(*args)

    passes, guard = _passes(plan_for, batch, step, options)
    # Chunks inside the derivative rule save x twice. Outside it, devices would sum at each chunk.
    inner, outer = (chunk, None) if sharding.can_shard(target.mesh) else (None, chunk)
    fast = functools.partial(
        fused.loop, **static, passes=passes, guard=guard, spec=spec, chunk=inner
    )
    plain = chunked(plain, inner)
    other = Choice(options.op, "xla", "a plain scan gives these derivatives")
    plain = _recorded(other, plain if guard else sharding.as_typed(plain, *args))

    def loop(*args: Any) -> Results:
        shortcuts = derived.shortcuts(parts, args, loop, plain, rerun, target.platform)
        ruled = with_reference(fast, plain, shortcuts=shortcuts, choices=(plan.choice, other))
        return forward_mode_from(plain, ruled, other)(*args)

    if guard:
        return chunked(loop, outer)(*args)
    out_specs = PartitionSpec(*spec[1:]), PartitionSpec(*spec)
    return sharding.auto_sharded(chunked(loop, outer), out_specs)(*args)


def _recorded(choice: Choice, loop: Function) -> Function:
    """`loop`, which `explain` then lists."""
    return lambda shared, carry, inputs, *flags: loop(
        shared, carry, [record(choice, inputs[0]), *inputs[1:]], *flags
    )


def _passes(
    plan_for: Callable[[int], Plan], batch: int, step: Step, options: LoopOptions
) -> tuple[fused.Passes, Guard | None]:
    """The chosen implementation, and its guard if it is a kernel."""
    plan, static = plan_for(batch), {"step": step, "reverse": options.reverse}
    on_xla = functools.partial(xla.recurrent, **static, platform=options.target.platform)

    def passes_for(batch: int) -> fused.Passes:
        kernel = offers.passes_of(plan_for(batch))
        return functools.partial(kernel, **static) if kernel else on_xla

    def for_each_example(operands: Operands, *, wanted: Wanted) -> Any:
        choice = Choice(options.op, "xla", "a backward pass under a vmap that shares the weights")
        carry = [record(choice, operands.carry[0]), *operands.carry[1:]]
        return on_xla(operands._replace(carry=carry), wanted=wanted)

    if plan.implementation != "simd":
        return passes_for(batch), plan.guard(on_xla) if plan.is_pallas else None
    passes = sharing_weights(passes_for, batch, None if plan.requested else for_each_example)
    return passes, plan.guard(on_xla)


def _step_or_obstacle(parts: Parts, shared: Shared, options: LoopOptions) -> Step | str:
    if isinstance(parts.fused, str):
        return parts.fused
    step = fused.step_for(parts.fused, shared)
    if options.implementation is None and parts.is_fragmented and offers.is_narrow(step):
        return "features, which are split into many narrow slices"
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
