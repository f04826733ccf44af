"""The backward kernel: the whole time loop in one launch, last step first.

Each block computes the gradient of its own columns of the product, and multiplies it by their
weights. The result is a partial sum of the gradient of the whole operand, and the blocks
reduce-scatter these partial sums. For a product of n parts, an all-gather would move n times as
many bytes.

In a block of two warpgroups, both read all of the block's gradients, and warpgroup n computes the
partial sums for warpgroup n of every block. That halves the additions and the sends.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import Ref
from pallas_kernels.recurrent import cluster, flags, matmul, tiles
from pallas_kernels.recurrent.config import UNITS, KernelOptions, warpgroups_for
from pallas_kernels.recurrent.steps import BackwardStep, Stack, Tiles


class BackwardInputs(NamedTuple):
    """Each but `panels` and `flags` is a list of arrays."""

    panels: Any  # The recurrent weights; see `to_panels`.
    vectors: Any  # [B, W]
    d_carry: Any  # [B, W]
    inputs: Any  # [T, B, W]
    flags: Any  # [T, B, UNITS], or None if every step is live and none is reset.


class BackwardOutputs(NamedTuple):
    d_carry: Any  # [B, W]
    d_reset_carry: Any  # [B, W], float32, still to be summed over the batch.
    totals: Any  # Likewise.
    last_closed: Any  # [B, W]: what `closed` would hold after one more step.
    stacks: Any  # [T, B, W], from the first half of each step.
    closed: Any  # [T, B, W], from the second half, and so one step late.


class _LoopState(NamedTuple):
    """What a step leaves to its second half."""

    d_carry: Tiles  # The gradient that it began with. A padded step passes it on.
    pending: Tiles
    code: Array | None
    d_reset_carry: Tiles
    totals: tuple[Tiles, Tiles]


def to_panels(matrix: Array) -> Array:
    """Give each warpgroup the weights from its block's columns back to one tile of every block."""
    warpgroups = warpgroups_for(len(matrix))
    blocks = len(matrix) // (warpgroups * UNITS)
    split = matrix.reshape(blocks, warpgroups, UNITS, -1, blocks, warpgroups, UNITS)
    weights = split.transpose(4, 1, 0, 2, 3, 5, 6)
    return matmul.to_panels(weights.reshape(blocks * warpgroups, blocks, UNITS, -1, UNITS))


def run(
    inputs: BackwardInputs, options: KernelOptions, like: Any, *, has_reset_carry: bool
) -> BackwardOutputs:
    """`like` has the shape [T, B, H] and the type of the matrix."""
    step: BackwardStep = options.step
    d_carry = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in inputs.d_carry]
    totals = [Stack(parts, jnp.float32) for half in step.totals for parts in half]
    out_type = BackwardOutputs(
        d_carry=d_carry,
        d_reset_carry=[leaf.update(dtype=jnp.float32) for leaf in d_carry if has_reset_carry],
        totals=tiles.stack_types(totals, like.shape[1:]),
        last_closed=tiles.stack_types(step.stacks[1], like.shape[1:]),
        stacks=tiles.stack_types(step.stacks[0], like.shape),
        closed=tiles.stack_types(step.stacks[1], like.shape),
    )
    return cluster.launch(_kernel, inputs, out_type, options, like=like, name="recurrent_backward")


def _kernel(
    inputs: BackwardInputs,
    grads: BackwardOutputs,
    exchange: cluster.Exchange,
    options: KernelOptions,
) -> None:
    step: BackwardStep = options.step
    steps, dtype, parts = exchange.steps, exchange.buffers.dtype, step.stacks[0][0].parts
    blocks, warpgroups = lax.axis_size("block"), tiles.warpgroups()
    vectors, d_last = tiles.load_global(list(map(tiles.windows, (inputs.vectors, inputs.d_carry))))
    zero, unpadded = tiles.full(0.0), tiles.unpadded(options.unpadded_hidden)
    sources = tiles.windows(inputs.inputs), flags.window(inputs.flags)
    targets = tiles.windows(grads.stacks), tiles.windows(grads.closed)

    def close(received: Ref, state: _LoopState, done: Array | int) -> tuple[_LoopState, Tiles]:
        """The second half of the last step. At the start, that step counts as padded."""
        sums = tiles.load([received.at[n, exchange.warpgroup].T for n in range(blocks)])
        product = matmul.pairwise_sum(sums)
        d_old, closed, terms = step.close(tiles.full, vectors, state.pending, product)
        last = flags.decode(state.code)
        if state.code is None:
            last = flags.StepFlags(live=jnp.asarray(done > 0))
        d_reset = [last.unless_cleared(zero, d) for d in d_old if state.d_reset_carry]
        state = state._replace(
            d_carry=list(map(last.if_live, map(last.unless_cleared, d_old), state.d_carry)),
            d_reset_carry=_add(state.d_reset_carry, d_reset),
            totals=(state.totals[0], _add(state.totals[1], map(last.if_live, terms))),
        )
        return state, matmul.round_stacks(step.stacks[1], list(map(last.if_live, closed)))

    def backward_step(
        weights: matmul.WeightPanels, done: Array, state: _LoopState, ins: Any, outs: Any
    ) -> _LoopState:
        xs, code = tiles.load(ins)
        current = flags.decode(code)
        slopes, finish = step.start(tiles.full, vectors, xs)
        prefetched = matmul.prefetch(weights, dtype)

        # The whole cluster waits from here to `send`. All other work overlaps the exchange.
        state, closed = close(cluster.receive(exchange, done, overlap=slopes), state, done)
        stacked, terms, pending = finish(state.d_carry)
        stacked = matmul.round_stacks(step.stacks[0], list(map(current.if_live, stacked)))
        own, own_closed = tiles.own(outs, exchange.warpgroup)
        tiles.store(own[:parts], list(map(unpadded, stacked[:parts])))
        cluster.sync_block(exchange)
        operands = [part.at[n].T for part in outs[0][:parts] for n in range(warpgroups)]
        cluster.send(exchange, done + 1, matmul.multiply(weights, prefetched, operands)[:blocks])

        tiles.store((own[parts:], own_closed), (stacked[parts:], closed))
        totals = _add(state.totals[0], map(current.if_live, terms)), state.totals[1]
        return state._replace(pending=pending, code=code, totals=totals)

    first = _LoopState(
        d_carry=d_last,
        pending=[zero] * step.pending,
        code=None if inputs.flags is None else zero,
        d_reset_carry=[zero for _ in d_last if grads.d_reset_carry],
        totals=([zero] * sum(step.totals[0]), [zero] * sum(step.totals[1])),
    )

    def loop(weights: matmul.WeightPanels) -> _LoopState:
        cluster.send(exchange, 0, [zero] * blocks)
        return tiles.scan(
            functools.partial(backward_step, weights),
            first,
            sources,
            targets,
            steps=steps,
            chunk=options.config.chunk,
            reverse=not options.reverse,
        )

    held = step.tiles + len(first.d_reset_carry)
    state = matmul.with_weights(
        inputs.panels, dtype, loop, options.config, held, (sources, targets)
    )
    state, closed = close(cluster.receive(exchange, steps), state, steps)
    tiles.store_global(
        tiles.windows([*grads.d_carry, *grads.d_reset_carry, *grads.totals, *grads.last_closed]),
        (state.d_carry, state.d_reset_carry, state.totals, closed),
    )


def _add(totals: Sequence[Array], terms: Iterable[Array]) -> list[Array]:
    return [total + term for total, term in zip(totals, terms, strict=True)]
