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
from jaxops._dispatch import plan as planning
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.plan import Plan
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
    time_major: bool = True  # How x lies in memory. Here its axes are always time-major.
    reverse: bool = False
    return_cells: bool = False
    checkpoint_every: int | None = None
    custom_state: bytes | None = b""  # See `options.custom_state`.

    @property
    def holds_tracer(self) -> bool:
        """Whether an activation does, which neither a cached jit nor a derivative rule allows."""
        return self.custom_state is None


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
    args = sharding.vary_alike(args, like=args)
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
    steps, *batch_shape, in_features = x.shape
    mesh = options.target.mesh
    symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    split = sharding.split_batch(mesh, x, range(1, x.ndim - 1))
    shards = sharding.count_shards(mesh, *split) if sharding.can_split(mesh) else 1

    chunk = steps if symbolic else min(steps, options.checkpoint_every or steps)
    batch, hidden = math.prod(batch_shape) // shards, carry[0].shape[-1]
    sizes = offers.Sizes(chunk, batch, in_features, hidden)
    # Chunks are copies in time-major order, whatever the caller's layout.
    time_major = options.time_major or chunk != steps
    cpu, gpu = offers.both(sizes, x.dtype, options.cell, time_major=time_major)
    plan = planning.plan(
        options.op, options.implementation, options.target, sizes, cpu=cpu, gpu=gpu
    )
    x = plan.recorded(x)

    loop = _build_loop(plan, sizes, options)
    if chunk != steps:
        loop = _in_chunks(loop, chunk, options.reverse)
    loop = _with_batch_axes(loop)
    rows, sequences = PartitionSpec(*split), PartitionSpec(None, *split)
    out_specs = rows, sequences, sequences if options.return_cells else None
    if plan.kernel and sharding.can_split(mesh):
        in_specs = PartitionSpec(), rows, sequences, sequences, sequences
        loop = sharding.on_each_device(loop, mesh, in_specs, out_specs)
    else:
        loop = sharding.partitioned_by_xla(loop, mesh, out_specs)
    return loop(weights, carry, x, live, clear)


def promote(
    weights: Weights, carry: tuple[Array, Array] | None, x: Array
) -> tuple[Weights, tuple[Array, Array], Array]:
    """Plain tuples in one type, except c, which is at least float32 and has no say in it."""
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
        # So a padded step takes over the flag of the next live one, if there is one.
        time = lax.broadcasted_iota(jnp.int32, live.shape, 0)

        def next_step_with(flags: Array) -> Array:
            return lax.cummin(jnp.where(flags, time, live.shape[0]), reverse=True)

        resets = next_step_with(live & resets) < next_step_with(live & ~resets)
    clear = jnp.concatenate([resets[1:], resets[:1] & False])
    return clear if live is None else clear & live


def _build_loop(plan: Plan, sizes: offers.Sizes, options: LoopOptions) -> Loop:
    """The chosen implementation, with every derivative."""
    static = {
        "cell": options.cell,
        "reverse": options.reverse,
        "return_cells": options.return_cells,
    }
    plain = functools.partial(reference.lstm, **static)
    tuned = functools.partial(xla.lstm, **static, platform=options.target.platform)
    if plan.kernel is None:
        # There is nothing to move out of a loop of one step, and tuning needs to know H.
        trivial = sizes.steps in (0, 1) or 0 in (sizes.batch, sizes.hidden)
        if trivial or options.holds_tracer or jax.export.is_symbolic_dim(sizes.hidden):
            return plain
        return with_reference(tuned, plain)

    kernel = functools.partial(plan.kernel, **static)
    guard = plan.fallback(tuned)
    return with_reference(lambda *args: sharding.vary_alike(kernel(*args), like=args), plain, guard)


def _in_chunks(loop: Loop, chunk: int, reverse: bool) -> Loop:
    """`loop` over `chunk` steps at a time, saving only the carry between them."""

    def chunked(
        weights: Weights, carry: tuple, x: Array, live: Array | None, clear: Array | None
    ) -> Results:
        steps = x.shape[0]
        padding = -steps % chunk
        if padding and live is None:
            live = jnp.ones_like(x, bool, shape=x.shape[:2])
        # The scan adds up the chunks' gradients in the type that the weights have outside it.
        wide = jax.tree.map(lambda w: w.astype(dtypes.accumulator(w.dtype)), weights)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def run_chunk(carry: tuple, inputs: tuple) -> tuple:
            carry, *outputs = loop(jax.tree.map(lambda w: w.astype(x.dtype), wide), carry, *inputs)
            return carry, outputs

        def cut(a: Array) -> Array:
            padded = jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1))
            return padded.reshape((steps + padding) // chunk, chunk, *a.shape[1:])

        chunks = jax.tree.map(cut, (x, live, clear))
        carry, outputs = lax.scan(run_chunk, carry, chunks, reverse=reverse)
        ys, cs = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:steps], outputs)
        return carry, ys, cs

    return chunked


def _with_batch_axes(loop: Loop) -> Loop:
    """`loop` on one device, for any number of batch axes."""

    def flattened(
        weights: Weights, carry: tuple, x: Array, live: Array | None, clear: Array | None
    ) -> Results:
        batch_shape = x.shape[1:-1]

        def merge(tree: Any, axis: int) -> Any:
            return jax.tree.map(lambda a: lax.collapse(a, axis, axis + len(batch_shape)), tree)

        def restore(a: Array) -> Array:
            return a.reshape(*a.shape[:-2], *batch_shape, a.shape[-1])

        return jax.tree.map(restore, loop(weights, merge(carry, 0), *merge((x, live, clear), 1)))

    return flattened
