"""The forward kernel: the whole time loop in one launch.

Each warpgroup computes all four gates of its `UNITS` hidden units, which takes all of the previous
`h`. So at every step each warpgroup sends its tile of `h` to every block of its cluster.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.lstm import cluster, flags, matmul, tiles
from pallas_kernels.lstm.cell import GATES, forward_step
from pallas_kernels.lstm.config import UNITS, LSTMKernelOptions


class ForwardInputs(NamedTuple):
    panels: Any  # The recurrent weights; see `to_panels`.
    bias: Any  # [B, 4H], float32
    peephole: Any  # [B, 3H], float32, or None
    c: Any  # [B, H], float32
    h: Any  # [B, H]
    projected: Any  # [T, B, 4H]: the inputs times their weights.
    flags: Any  # [T, B, UNITS], or None if every step is live.


class StepResiduals(NamedTuple):
    """What the backward kernel needs from each step."""

    gates: Any  # [T, B, 4H], before peepholes and activations.
    c_prev: Any  # [T, B, H], float32
    h_prev: Any  # [T, B, H]


class ForwardOutputs(NamedTuple):
    c: Any  # [B, H], float32
    h: Any  # [B, H]
    ys: Any  # [T, B, H]
    cs: Any  # [T, B, H], float32, or None
    saved: StepResiduals | None


def to_panels(recurrent: Array) -> Array:
    """Give each warpgroup the weights from all of `h` to its own gates."""
    count = len(recurrent) // UNITS
    split = recurrent.reshape(count, UNITS, GATES, count, UNITS)
    return matmul.to_panels(split.transpose(3, 2, 4, 0, 1))


def run(inputs: ForwardInputs, options: LSTMKernelOptions, *, save: bool) -> ForwardOutputs:
    steps, (batch, hidden), dtype = len(inputs.projected), inputs.h.shape, inputs.h.dtype
    cs = jax.ShapeDtypeStruct((steps, batch, hidden), jnp.float32)
    ys = cs.update(dtype=dtype)
    out_type = ForwardOutputs(
        c=jax.ShapeDtypeStruct((batch, hidden), jnp.float32),
        h=jax.ShapeDtypeStruct((batch, hidden), dtype),
        ys=ys,
        cs=cs if options.return_cells else None,
        saved=StepResiduals(ys.update(shape=inputs.projected.shape), cs, ys) if save else None,
    )
    return cluster.launch(_kernel, inputs, out_type, options, like=inputs.h, name="lstm_forward")


def _kernel(
    inputs: ForwardInputs,
    outputs: ForwardOutputs,
    exchange: cluster.Exchange,
    options: LSTMKernelOptions,
) -> None:
    cell, config, hidden = options.cell, options.config, options.unpadded_hidden
    steps, blocks, dtype = inputs.projected.shape[0], lax.axis_size("block"), inputs.h.dtype
    bias, peephole, [c], [h] = tiles.load_global(
        tiles.windows((inputs.bias, inputs.peephole, inputs.c, inputs.h))
    )
    unpadded = tiles.units_below(hidden) if hidden < inputs.h.shape[1] else None

    def send(round_: Array | int, h: Array) -> None:
        cluster.send(exchange, round_, [matmul.round_tile(h, dtype)] * blocks)

    def step(
        weights: matmul.WeightPanels, done: Array, carry: tuple[Array, Array], ins: Any, outs: Any
    ) -> tuple[Array, Array]:
        c, h = carry
        projected, code = tiles.load(ins)
        current = flags.StepFlags(code)
        xs = [x + b for x, b in zip(projected, bias, strict=True)]
        if unpadded is not None:  # An infinite input times a padded unit's zero weights is NaN.
            xs = [jnp.where(unpadded, x, 0.0) for x in xs]
        c_prev = current.unless_cleared(c)
        prefetched = matmul.prefetch(weights, dtype)

        # The whole cluster waits from here to `send`. All other work overlaps the exchange.
        received = cluster.receive(exchange, done, overlap=xs)
        hs = [received.at[sender] for sender in np.ndindex(received.shape[:2])]
        products = matmul.multiply(weights, prefetched, hs)
        gates = [x + current.unless_cleared(p) for x, p in zip(xs, products, strict=True)]
        if cell.cell_clip is not None:
            # The backward kernel starts from the rounded gates, and must clip the same cells.
            gates = [gate.astype(dtype).astype(jnp.float32) for gate in gates]
        new = forward_step(cell, gates, c_prev, peephole)
        next_h = current.if_live(new.h, h)
        send(done + 1, next_h)

        ys, cs, saved = tiles.own(outs, exchange.warpgroup)
        tiles.store(ys, current.if_live(new.h))
        if cs:
            tiles.store(cs, current.if_live(new.c))
        if saved:
            h_prev = matmul.round_tile(current.if_live(current.unless_cleared(h)), dtype)
            tiles.store(saved, StepResiduals(gates, c_prev, h_prev))
        return current.if_live(new.c, c), next_h

    def loop(weights: matmul.WeightPanels) -> tuple[Array, Array]:
        send(0, h)
        return tiles.scan(
            functools.partial(step, weights),
            (c, h),
            (tiles.windows(inputs.projected), flags.window(inputs.flags)),
            tiles.windows((outputs.ys, outputs.cs, outputs.saved)),
            steps=steps,
            chunk=config.chunk,
            reverse=options.reverse,
        )

    c, h = matmul.with_weights(
        inputs.panels, dtype, loop, registers=config.weight_registers, chunk=config.chunk
    )
    cluster.receive(exchange, steps)  # Never read, but it must arrive before the block exits.
    tiles.store_global(tiles.windows((outputs.c, outputs.h)), ([c], [h]))
