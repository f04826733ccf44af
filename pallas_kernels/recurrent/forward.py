"""The forward kernel: the whole time loop in one launch.

Each warpgroup computes all parts of the product for its `UNITS` hidden units, which takes the whole
operand. So at every step each warpgroup sends its tile of that to every block of its cluster. It
does so at the end of the step before, and therefore reads resets and `ahead` one step early.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from pallas_kernels.recurrent import cluster, flags, matmul, tiles
from pallas_kernels.recurrent.config import UNITS, KernelOptions
from pallas_kernels.recurrent.steps import ForwardStep, Tiles


class ForwardInputs(NamedTuple):
    """Each but `panels` and `flags` is a list of arrays."""

    panels: Any  # The recurrent weights; see `to_panels`.
    vectors: Any  # [B, W]
    carry: Any  # [B, W], after the first step's reset.
    reset_carry: Any  # [B, W], or empty for zeros.
    first_ahead: Any  # [B, W]
    inputs: Any  # [T, B, W]
    ahead: Any  # [T, B, W], each from the next step.
    flags: Any  # [T, B, UNITS] or None: whether this step is live, and the next is reset.


class ForwardOutputs(NamedTuple):
    carry: Any  # [B, W]
    outputs: Any  # [T, B, W]
    saved: Any  # [T, B, W]


def to_panels(matrix: Array) -> Array:
    """Give each warpgroup the weights from the whole operand to its own units of each part."""
    count = len(matrix) // UNITS
    split = matrix.reshape(count, UNITS, -1, count, UNITS)
    return matmul.to_panels(split.transpose(3, 2, 4, 0, 1))


def run(inputs: ForwardInputs, options: KernelOptions, like: Any) -> ForwardOutputs:
    """`like` has the shape [T, B, H] and the type of the matrix."""
    step: ForwardStep = options.step
    out_type = ForwardOutputs(
        carry=[jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in inputs.carry],
        outputs=tiles.stack_types(step.outputs, like.shape),
        saved=tiles.stack_types(step.saved, like.shape),
    )
    return cluster.launch(_kernel, inputs, out_type, options, like=like, name="recurrent_forward")


def _kernel(
    inputs: ForwardInputs,
    outputs: ForwardOutputs,
    exchange: cluster.Exchange,
    options: KernelOptions,
) -> None:
    step: ForwardStep = options.step
    steps, blocks, dtype = exchange.steps, lax.axis_size("block"), exchange.buffers.dtype
    per_row = inputs.vectors, inputs.carry, inputs.reset_carry, inputs.first_ahead
    vectors, carry, reset_carry, first_ahead = tiles.load_global(list(map(tiles.windows, per_row)))
    unpadded = tiles.unpadded(options.unpadded_hidden)
    sources = tiles.windows(inputs.inputs), tiles.windows(inputs.ahead), flags.window(inputs.flags)
    targets = tiles.windows(outputs.outputs), tiles.windows(outputs.saved)

    def send(round_: Array | int, carry: Tiles, ahead: Tiles) -> None:
        operand = unpadded(step.operand(tiles.full, vectors, carry, ahead))
        cluster.send(exchange, round_, [matmul.round_tile(operand, dtype)] * blocks)

    def forward_step(
        weights: matmul.WeightPanels, done: Array, old: Tiles, ins: Any, outs: Any
    ) -> Any:
        xs, ahead, code = tiles.load(ins)
        current = flags.decode(code)
        early, finish = step.start(tiles.full, vectors, old, xs)
        prefetched = matmul.prefetch(weights, dtype)

        # The whole cluster waits from here to `send`. All other work overlaps the exchange.
        received = cluster.receive(exchange, done, overlap=early)
        operand = [received.at[sender] for sender in np.ndindex(received.shape[:2])]
        new, ys, saved = finish(matmul.multiply(weights, prefetched, operand))
        leaves = zip(new, old, reset_carry or [0.0] * len(old), strict=True)
        new = [current.unless_cleared(current.if_live(a, b), reset) for a, b, reset in leaves]
        send(done + 1, new, ahead)

        results = (
            list(map(current.if_live, ys)),
            matmul.round_stacks(step.saved, saved, current.if_live),
        )
        tiles.store(tiles.own(outs, exchange.warpgroup), results)
        return new

    def loop(weights: matmul.WeightPanels) -> Tiles:
        send(0, carry, first_ahead)
        return tiles.scan(
            functools.partial(forward_step, weights),
            carry,
            sources,
            targets,
            steps=steps,
            chunk=options.config.chunk,
            reverse=options.reverse,
        )

    held = step.tiles + len(reset_carry)
    last = matmul.with_weights(inputs.panels, dtype, loop, options.config, held, (sources, targets))
    cluster.receive(exchange, steps)  # Never read, but it must arrive before the block exits.
    tiles.store_global(tiles.windows(outputs.carry), last)
