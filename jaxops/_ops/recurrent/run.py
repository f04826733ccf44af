"""From checked arguments to an implementation: types, flags, devices, chunks and derivatives."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxops._checks import dtypes
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.plan import Plan, choose
from jaxops._dispatch.target import Target
from jaxops._ops.recurrent import offers, reference, xla
from jaxops._ops.recurrent.reference import CellOptions, Results, Weights

Loop = Callable[..., Results]  # (weights, carry, x, live, clear), as in `reference.lstm`.


class LoopOptions(NamedTuple):
    """Everything static about one public call."""

    op: str
    cell: CellOptions
    target: Target
    implementation: Implementation | None
    time_major: bool = True  # The caller's layout in memory. Here time is always the first axis.
    reverse: bool = False
    return_cells: bool = False
    checkpoint_every: int | None = None
    holds_tracer: bool = False  # Whether an activation closes over one. No custom rule allows that.


def run(
    weights: Weights,
    carry: tuple[Array, Array] | None,
    x: Array,
    live: Array | None,
    resets: Array | None,
    options: LoopOptions,
) -> Results:
    """The LSTM over x [T, *batch, I], with `live` and `resets` [T, *batch] in input order."""
    args = *promote(weights, carry, x), live, resets_to_clear(resets, live, options.reverse)
    args = sharding.vary_alike(args)
    function = functools.partial(_choose_and_run, options=options)
    if options.holds_tracer:
        return function(*args)
    return call_with_batch_axes(function, args, in_axes=(None, 0, 1, 1, 1), out_axes=(0, 1, 1))


def _choose_and_run(
    weights: Weights,
    carry: tuple[Array, Array],
    x: Array,
    live: Array | None,
    clear: Array | None,
    options: LoopOptions,
) -> Results:
    mesh = options.target.mesh
    spec = sharding.batch_spec(mesh, x, range(1, x.ndim - 1))
    steps, *batch_shape, in_features = sharding.local_shape(mesh, x.shape, spec)
    symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    chunk = steps if symbolic else min(steps, options.checkpoint_every or steps)
    batch, hidden = math.prod(batch_shape), carry[0].shape[-1]
    sizes = offers.LSTMSizes(chunk, batch, in_features, hidden)
    # Chunks are copies in time-major order, whatever the caller's layout.
    time_major = options.time_major or chunk != steps
    cpu, gpu = offers.for_cpu_and_gpu(sizes, x.dtype, options.cell, time_major=time_major)
    plan = choose(options.op, options.implementation, options.target, sizes, cpu=cpu, gpu=gpu)
    x = plan.recorded(x)

    loop = _build_loop(plan, sizes, options)
    if chunk != steps:
        loop = _in_chunks(loop, chunk, options.reverse)
    loop = _with_batch_axes(loop)
    rows, sequences = PartitionSpec(*spec[1:-1]), PartitionSpec(*spec[:-1])
    out_specs = rows, sequences, sequences if options.return_cells else None
    if plan.kernel:
        in_specs = sharding.REPLICATED, rows, sequences, sequences, sequences
        loop = sharding.per_device(loop, in_specs, out_specs)
    else:
        loop = sharding.auto_sharded(loop, out_specs)
    return loop(weights, carry, x, live, clear)


def promote(
    weights: Weights, carry: tuple[Array, Array] | None, x: Array
) -> tuple[Weights, tuple[Array, Array], Array]:
    """Promote the weights, h and x to one type. c gets that type too, but at least float32."""
    dtype = jnp.result_type(*jax.tree.leaves((weights, carry and carry[1], x)))
    if carry is None:
        zeros = jnp.zeros((*x.shape[1:-1], weights[1].shape[0]), dtype)
        carry = zeros, zeros
    weights, h, x = jax.tree.map(lambda a: a.astype(dtype), (tuple(weights), carry[1], x))
    return weights, (carry[0].astype(dtypes.accumulator(dtype)), h), x


def resets_to_clear(resets: Array | None, live: Array | None, reverse: bool) -> Array | None:
    """The steps that start from zeros. A reset marks the boundary before its step."""
    if resets is None:
        return None
    if not reverse:
        return resets if live is None else resets & live
    # Going backwards, the boundary is crossed on the way to the nearest earlier live step.
    if live is not None:
        # So each padded step inherits the reset of the next live step, if there is one.
        time = lax.broadcasted_iota(jnp.int32, live.shape, 0)

        def next_step_with(flags: Array) -> Array:
            return lax.cummin(jnp.where(flags, time, live.shape[0]), reverse=True)

        resets = next_step_with(live & resets) < next_step_with(live & ~resets)
    clear = jnp.concatenate([resets[1:], resets[:1] & False])
    return clear if live is None else clear & live


def _build_loop(plan: Plan, sizes: offers.LSTMSizes, options: LoopOptions) -> Loop:
    """The chosen implementation, with every derivative."""
    static = {
        "cell": options.cell,
        "reverse": options.reverse,
        "return_cells": options.return_cells,
    }
    plain = functools.partial(reference.lstm, **static)
    tuned = functools.partial(xla.lstm, **static, platform=options.target.platform)
    if plan.kernel is None:
        # A loop of one step has nothing to hoist, and `xla.lstm` needs a concrete H.
        trivial = sizes.steps in (0, 1) or 0 in (sizes.batch, sizes.hidden)
        if trivial or options.holds_tracer or jax.export.is_symbolic_dim(sizes.hidden):
            return plain
        return with_reference(tuned, plain)
    return with_reference(functools.partial(plan.kernel, **static), plain, plan.guard(tuned))


def _in_chunks(loop: Loop, chunk: int, reverse: bool) -> Loop:
    """`loop` over `chunk` steps at a time, saving only the carry between them."""

    def chunked(weights: Weights, carry: tuple, x: Array, *flags: Array | None) -> Results:
        # The scan adds up the chunks' gradients in the type that the weights have outside it.
        wide = jax.tree.map(lambda w: w.astype(dtypes.accumulator(w.dtype)), weights)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def run_chunk(carry: tuple, inputs: tuple) -> tuple:
            carry, *outputs = loop(jax.tree.map(lambda w: w.astype(x.dtype), wide), carry, *inputs)
            return carry, outputs

        def cut(a: Array) -> Array:
            return a.reshape(a.shape[0] // chunk, chunk, *a.shape[1:])

        chunks = jax.tree.map(cut, xla.pad_steps(chunk, x, *flags))
        carry, outputs = lax.scan(run_chunk, carry, chunks, reverse=reverse)
        ys, cs = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[: x.shape[0]], outputs)
        return carry, ys, cs

    return chunked


def _with_batch_axes(loop: Loop) -> Loop:
    """`loop` on one device, for any number of batch axes."""

    def flattened(weights: Weights, carry: tuple, x: Array, *flags: Array | None) -> Results:
        batch_shape = x.shape[1:-1]

        def merge(tree: Any, axis: int) -> Any:
            return jax.tree.map(lambda a: lax.collapse(a, axis, axis + len(batch_shape)), tree)

        def restore(a: Array) -> Array:
            return a.reshape(*a.shape[:-2], *batch_shape, a.shape[-1])

        return jax.tree.map(restore, loop(weights, merge(carry, 0), *merge((x, *flags), 1)))

    return flattened
