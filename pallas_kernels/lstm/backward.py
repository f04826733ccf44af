"""The backward kernel: the whole time loop in one launch, last step first.

Each block computes the gradients of its own gates and multiplies them by their weights. The result
is a partial sum of the gradient of the whole previous `h`, and the blocks reduce-scatter these
partial sums. An all-gather of the gates' gradients would move four times as many bytes.

In a block of two warpgroups, both read all of the block's gate gradients, and warpgroup n computes
the partial sums for warpgroup n of every block. That halves the additions and the sends.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import Ref
from pallas_kernels.lstm import cluster, flags, matmul, tiles
from pallas_kernels.lstm.cell import GATES, backward_step, derivatives, forward_step
from pallas_kernels.lstm.config import UNITS, LSTMKernelOptions, peephole_registers, warpgroups_for


class BackwardInputs(NamedTuple):
    panels: Any  # The recurrent weights; see `to_panels`.
    peephole: Any  # [B, 3H], float32, or None
    gates: Any  # [T, B, 4H]
    c_prev: Any  # [T, B, H], float32
    flags: Any  # [T, B, UNITS], or None if every step is live.
    dc: Any  # [B, H], float32
    dh: Any  # [B, H]
    dys: Any  # [T, B, H]
    dcs: Any  # [T, B, H], float32, or None


class BackwardOutputs(NamedTuple):
    gates: Any  # [T, B, 4H]
    c: Any  # [B, H], float32
    h: Any  # [B, H]
    bias: Any  # [B, 4H], float32, still to be summed over the batch.
    peephole: Any  # [B, 3H], likewise, or None


class _LoopState(NamedTuple):
    dc: Array
    dh: Array  # The gradient carried across padded steps, which bypasses the exchange.
    last: flags.StepFlags  # The flags of the step just done. A reset discards the sums it sent.
    bias: list[Array]
    peephole: list[Array]


def to_panels(recurrent: Array) -> Array:
    """Give each warpgroup the weights from its block's gates back to one tile of every block."""
    warpgroups = warpgroups_for(len(recurrent))
    blocks = len(recurrent) // (warpgroups * UNITS)
    split = recurrent.reshape(blocks, warpgroups, UNITS, GATES, blocks, warpgroups, UNITS)
    weights = split.transpose(4, 1, 0, 2, 3, 5, 6)
    weights = weights.reshape(blocks * warpgroups, blocks, UNITS, GATES * warpgroups, UNITS)
    # `mma` yields tiles in pairs, so pad an odd number of blocks.
    return matmul.to_panels(jnp.pad(weights, [(0, 0), (0, blocks % 2), (0, 0), (0, 0), (0, 0)]))


def run(inputs: BackwardInputs, options: LSTMKernelOptions) -> BackwardOutputs:
    (batch, hidden), dtype = inputs.dh.shape, inputs.dh.dtype

    def per_row(parts: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, parts * hidden), jnp.float32)

    out_type = BackwardOutputs(
        gates=jax.ShapeDtypeStruct(inputs.gates.shape, dtype),
        c=per_row(1),
        h=per_row(1).update(dtype=dtype),
        bias=per_row(GATES),
        peephole=None if inputs.peephole is None else per_row(3),
    )
    return cluster.launch(_kernel, inputs, out_type, options, like=inputs.dh, name="lstm_backward")


def _kernel(
    inputs: BackwardInputs,
    grads: BackwardOutputs,
    exchange: cluster.Exchange,
    options: LSTMKernelOptions,
) -> None:
    cell, config = options.cell, options.config
    steps, dtype = inputs.gates.shape[0], inputs.gates.dtype
    blocks, warpgroups = lax.axis_size("block"), tiles.warpgroups()
    peephole, [dc], [dh] = tiles.load_global(tiles.windows((inputs.peephole, inputs.dc, inputs.dh)))
    zero = tiles.zeros()

    def total_dh(received: Ref, state: _LoopState) -> Array:
        """The gradient of `h`, from the steps done so far."""
        terms = tiles.load([received.at[n, exchange.warpgroup].T for n in range(blocks)])
        return state.dh + state.last.unless_cleared(matmul.pairwise_sum(terms))

    def step(
        weights: matmul.WeightPanels, done: Array, state: _LoopState, ins: Any, dgates: list[Ref]
    ) -> _LoopState:
        (gates, [c_prev], [dy], dcs), code = tiles.load(ins)
        current = flags.StepFlags(code)
        values = forward_step(cell, gates, c_prev, peephole)
        d, dc = derivatives(cell, values, peephole), sum(dcs, state.dc)
        prefetched = matmul.prefetch(weights, dtype)

        # The whole cluster waits from here to `send`. All other work overlaps the exchange.
        dh = total_dh(cluster.receive(exchange, done, overlap=[*d, dy]), state)
        new, dc_prev = backward_step(cell, values, d, dc, dh + dy)
        new = [current.if_live(gate) for gate in new]
        rounded = [matmul.round_tile(gate, dtype) for gate in new]
        tiles.store(tiles.own(dgates, exchange.warpgroup), rounded)
        cluster.sync_block(exchange)
        operands = [gate.at[n].T for gate in dgates for n in range(warpgroups)]
        cluster.send(exchange, done + 1, matmul.multiply(weights, prefetched, operands)[:blocks])

        di, df, _, do = new
        terms = [di * values.c_prev, df * values.c_prev, do * values.c] if peephole else []
        return _LoopState(
            dc=current.if_live(current.unless_cleared(dc_prev), state.dc),
            dh=current.if_live(zero, dh),
            last=current,
            bias=[total + gate for total, gate in zip(state.bias, new, strict=True)],
            peephole=[t + current.if_live(s) for t, s in zip(state.peephole, terms, strict=True)],
        )

    def loop(weights: matmul.WeightPanels) -> _LoopState:
        cluster.send(exchange, 0, [zero] * blocks)
        last = flags.StepFlags(None if inputs.flags is None else zero)
        streams = tiles.windows((inputs.gates, inputs.c_prev, inputs.dys, inputs.dcs))
        return tiles.scan(
            functools.partial(step, weights),
            _LoopState(dc, dh, last, [zero] * GATES, [zero] * len(peephole)),
            (streams, flags.window(inputs.flags)),
            tiles.windows(grads.gates),
            steps=steps,
            chunk=config.chunk,
            reverse=not options.reverse,
        )

    registers = config.weight_registers - (
        peephole_registers(inputs.dh.shape[1]) if peephole else 0
    )
    state = matmul.with_weights(inputs.panels, dtype, loop, registers=registers, chunk=config.chunk)
    dh = total_dh(cluster.receive(exchange, steps), state)
    tiles.store_global(
        tiles.windows((grads.c, grads.h, grads.bias, grads.peephole)),
        ([state.dc], [dh], state.bias, state.peephole),
    )
