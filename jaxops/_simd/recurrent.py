"""The time loop for CPUs: when it applies, how it shares out work, and its two calls."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._cell.graph import Operands, Step, Wanted, width
from jaxops._simd import library
from jaxops._simd.assembler import Programs, assemble
from jaxops._simd.call import call
from jaxops._simd.program import Program

# The multiply-adds that pay for waking a thread, and for a team's barrier in every round.
_WORK_PER_THREAD = 2**20
_WORK_PER_ROUND = 2**18
_WORK_PER_SET = 2**18  # Preparing a set of weights takes about as long as this many.
_WORK_PER_COLUMN = 2  # An elementwise operation takes about as long as this many.

# Each group reads all the weights in every round, so it needs enough sequences to pay for that.
_MAX_CACHED_SIZE = 2**16  # Up to here the weights stay in the cache, and one sequence is enough.
_SIDE_PER_SEQUENCE = 64  # With larger weights, a group needs sqrt(size) / this many sequences.
# The sequences that a group needs if it has only one round, with cached weights and without.
_SINGLE_STEP_GROUPS = 8, 64

# Each group after the first sums its own copy of the weights' gradients. Together they may take
# this many floats (64 MiB), but one copy is allowed at any size.
_MAX_COPIES_SIZE = 2**24

# With more steps than this, it pays to concatenate a matrix's blocks for one wider product.
_MOST_STEPS_IN_BLOCKS = 4

_BLOCK_SIZE = 512  # The floats of one operand in a block of rows.


class SimdRecurrentConfig(NamedTuple):
    """How to run the kernel. src/recurrent/schedule.h explains groups, rounds and chunks."""

    width: str  # One of `library.widths()`.
    time_major: bool  # The layout that the caller's arrays really have in memory.
    max_groups: int  # Threads go first to separate groups of sequences, up to this many,
    max_team: int  # and then up to this many share each group, counting threads that join late.
    chunk_steps: int  # The most steps in a chunk, over all its sequences.
    block_rows: int  # The most rows that an elementwise instruction takes at a time.
    sets_per_thread: int = 1  # Under a `vmap` over weights, the sets that pay for a thread.


def plan(
    *, step: Step, steps: int, batch: int, time_major: bool = True
) -> SimdRecurrentConfig | str:
    """Return a configuration for these sizes, or the reason why the kernel cannot run them."""
    best = library.widest(floats=[step.dtype])
    if isinstance(best, str):
        return best

    sizes = [rows * columns for rows, columns in step.matrix_shapes]
    weights_size = sum(sizes)
    recurrent_size = sum(size for k, size in enumerate(sizes) if step.is_recurrent(k))
    # Fewer than four sequences take as long as four: the time goes on reading the weights.
    elementwise = _WORK_PER_COLUMN * sum(node.width for node in step.nodes if node.args)
    work = max(batch, 4) * weights_size + batch * elementwise
    threads = max(1, steps * work // _WORK_PER_THREAD)
    team = max(batch, 4) * (recurrent_size if steps > 1 else weights_size) // _WORK_PER_ROUND
    is_cached = recurrent_size <= _MAX_CACHED_SIZE
    if steps == 1 and is_cached:  # It would end before a helper had caught up.
        team = 1
    smallest_group = 1 if is_cached else int(recurrent_size**0.5) // _SIDE_PER_SEQUENCE
    groups = batch // (smallest_group if steps > 1 else _SINGLE_STEP_GROUPS[not is_cached])
    copies = max(1, _MAX_COPIES_SIZE // max(weights_size, 1))
    # Short chunks fit the L2 cache beside small weights. Long chunks reread large weights less.
    chunk = 96 if weights_size <= 2**17 else 512
    return SimdRecurrentConfig(
        width=best.width,
        time_major=time_major,
        max_groups=min(max(groups, 1), 1 + copies, threads),
        max_team=min(max(team, 1), threads),
        chunk_steps=chunk if steps * batch > 2 * chunk else 2 * chunk,
        block_rows=max(1, _BLOCK_SIZE // max(map(width, step.carry))),
        sets_per_thread=-(-_WORK_PER_THREAD // (steps * work + _WORK_PER_SET)),
    )


def recurrent(
    operands: Operands,
    *,
    step: Step,
    reverse: bool,
    wanted: Wanted | None,
    config: SimdRecurrentConfig,
) -> tuple[tuple[list[Array], list[Array]], Any]:
    """The results, and a pullback if any gradient is `wanted`. 16-bit types compute in float32."""
    programs = assemble(step, wanted)
    if operands.blocks and wanted is None and len(operands.inputs[0]) <= _MOST_STEPS_IN_BLOCKS:
        widths = tuple(tuple(b.shape[1] for b in blocks) for blocks in operands.blocks)
        programs = assemble(step, None, widths)
        operands = operands._replace(matrices=jax.tree.leaves(operands.blocks))
    steps, batch, _ = operands.inputs[0].shape
    outputs = [
        jax.ShapeDtypeStruct((steps, batch, width(value)), dtype)
        for value, dtype in zip(step.outputs, step.output_dtypes, strict=True)
    ]
    # In the kernel's own order, which depends on the number of groups.
    saved = jax.ShapeDtypeStruct((steps * batch, programs.saved_width), jnp.float32)
    groups = jax.ShapeDtypeStruct((1,), jnp.int32)
    carry = _with_resets(operands)
    like = groups, [leaf for leaf, _ in carry], outputs, [saved] if programs.saved_width else []
    run = functools.partial(_run_pass, reverse=reverse, config=config)
    groups, last, outputs, saved = run("forward", programs.forward, operands, like, (), carry)
    last = [new.astype(old.dtype) for new, old in zip(last, operands.carry, strict=True)]
    if wanted is None:
        return (last, outputs), None
    if not step.d_inputs:
        wanted = wanted._replace(inputs=(False,))
    backward = functools.partial(_backward, run, programs, wanted)
    return (last, outputs), jax.tree_util.Partial(backward, groups, saved)


def _backward(
    run: Any,
    programs: Programs,
    wanted: Wanted,
    groups: Array,
    saved: list[Array],
    operands: Operands,
    d_last: Sequence[Array],
    d_outputs: Sequence[Array],
) -> Operands:
    flags = wanted.inputs, wanted.matrices, wanted.vectors
    arrays = operands.inputs, operands.matrices, operands.vectors
    like = [{k: x for k, x in enumerate(xs) if on[k]} for xs, on in zip(arrays, flags, strict=True)]
    carry = _with_resets(operands)
    more = _wide(d_last), d_outputs, saved, [carry[leaf] for leaf in programs.lags]
    like = [pair[::-1] for pair in carry], like
    carry, found = run("backward", programs.backward, operands, like, groups, more)
    inputs, matrices, vectors = (
        [*map(gradients.get, range(len(xs)))] for xs, gradients in zip(arrays, found, strict=True)
    )
    d_reset = operands.reset_carry and [d for d, _ in carry]
    gradients = Operands(matrices, vectors, [d for _, d in carry], d_reset, inputs, None, None)
    return operands.as_gradients(gradients)


def _with_resets(operands: Operands) -> list[tuple[Array, Array | None]]:
    return _wide(list(itertools.zip_longest(operands.carry, operands.reset_carry or ())))


def _wide(tree: Any) -> Any:
    """The kernel takes a vector or a carry only in float32."""
    return jax.tree.map(lambda a: a.astype(jnp.float32), tree)


def _run_pass(
    name: str,
    program: Program,
    operands: Operands,
    like: Any,
    groups: Any,
    more: Any,
    *,
    reverse: bool,
    config: SimdRecurrentConfig,
) -> Any:
    """Call the C++ with every array in the caller's own layout, and return results `like` these."""

    def swap_layout(tree: Any) -> Any:
        # This undoes the transpose that made batch-major arrays time-major, and XLA drops both.
        if config.time_major:
            return tree
        return jax.tree.map(lambda a: a.swapaxes(0, 1) if a.ndim == 3 else a, tree)

    steps, batch, _ = operands.inputs[0].shape
    sizes = {**config._asdict(), "steps": steps, "batch": batch}
    attributes = {"reverse": bool(reverse), "time_major": bool(sizes.pop("time_major"))}
    attributes |= {key: np.int64(size) for key, size in sizes.items() if key != "width"}
    # Give the flags a third axis, so that `swap_layout` transposes them too.
    flags = jax.tree.map(lambda flags: flags[..., None], (operands.live, operands.clear))
    arrays = program.literals, operands.matrices, _wide(operands.vectors), operands.inputs, more
    args = swap_layout((program.encode(), flags, groups, arrays))
    like = jax.eval_shape(swap_layout, like)
    return swap_layout(
        call(f"recurrent_{name}", config.width, like, args, attributes, takes_vmap=True)
    )
