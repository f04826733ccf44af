"""`xla.recurrent`, with the time loops in the GPU kernel."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._cell.graph import Operands, Step, Wanted, leaves, whole
from jaxops._ops.recurrent import around
from jaxops._ops.recurrent.gpu import blocks, schedule
from jaxops._ops.recurrent.gpu.blocks import Blocked
from jaxops._ops.recurrent.gpu.steps import backward_step, forward_step
from jaxops._ops.recurrent.reference import Leaves, Results
from pallas_kernels import tf32
from pallas_kernels.recurrent import LoopOperands, pad, unpad

Kernel = Callable[..., Any]  # `pallas_kernels.recurrent.recurrent`, with its configuration.


def recurrent(
    kernel: Kernel, operands: Operands, *, step: Step, reverse: bool, wanted: Wanted | None
) -> tuple[Results, Any]:
    """The results, and a pullback if any gradient is `wanted`."""
    blocked = blocks.split(step)
    operands, backward = _prepare(blocked, operands), wanted and schedule.backward(blocked, wanted)
    carry_dtypes = [leaf.dtype for leaf in operands.carry]
    saved = schedule.saved_streams(blocked, backward, carry_dtypes) if backward else []
    plan = schedule.forward(blocked, backward.graph.saved if backward else ())
    streams = _forward_streams(blocked, operands, [*plan.inputs, *plan.ahead])
    vectors = leaves(blocked.step.nodes, "vector", operands.vectors)
    arrays = _loop_operands(blocked, operands, [vectors[n] for n in plan.vectors])._replace(
        inputs=[streams[n] for n in plan.inputs], ahead=[streams[n] for n in plan.ahead]
    )
    run = functools.partial(kernel, steps=len(operands.inputs[0]), reverse=reverse)
    last, outputs, kept = run(forward_step(blocked, plan, saved), arrays)
    results = unpad((last, outputs), blocked.hidden)
    if wanted is None:
        return results, None
    pullback = functools.partial(_backward, run, blocked, wanted, reverse)
    return results, jax.tree_util.Partial(pullback, kept)


def _forward_streams(blocked: Blocked, operands: Operands, read: list[int]) -> dict[int, Array]:
    """These inputs and products of inputs, padded. It is cheaper to pad a product's matrix."""
    step, nodes, hidden = blocked.step, blocked.step.nodes, blocked.hidden
    padded = operands._replace(matrices=pad(operands.matrices, hidden))
    streams = around.forward_streams(step, padded, [whole(nodes, n) for n in read], narrow=True)
    return {
        n: pad(x, hidden)
        if nodes[n].op == "input"
        else x.astype(step.matrix_dtypes[nodes[n].param])
        for n, x in streams.items()
    }


def _backward(
    run: Kernel,
    blocked: Blocked,
    wanted: Wanted,
    reverse: bool,
    saved: Leaves,
    given: Operands,
    d_last: Leaves,
    d_outputs: Leaves,
) -> Operands:
    operands, plan = _prepare(blocked, given), schedule.backward(blocked, wanted)
    graph, nodes, hidden = plan.graph, plan.graph.nodes, blocked.hidden
    unpadded = leaves(nodes, "d_output", d_outputs) | leaves(nodes, "input", operands.inputs)
    vectors = leaves(nodes, "vector", operands.vectors)
    arrays = _loop_operands(
        blocked, operands._replace(carry=d_last), [vectors[n] for n in plan.vectors]
    )._replace(
        inputs=[pad(unpadded[n], hidden) if n in unpadded else saved[n] for n in plan.inputs]
    )
    results = run(backward_step(blocked, plan), arrays)
    (d_carry, d_reset_carry, stacks, totals), saved = unpad((results, saved), hidden)

    stacks = dict(zip((stream.value for stream in chain(*plan.stacks)), stacks, strict=True))
    totals = dict(zip(chain(*plan.totals), totals, strict=True))
    # The forward kernel has masked and rounded what the backward kernel does not read.
    stacks |= {whole(nodes, k): array for k, array in enumerate(saved) if k not in plan.inputs}
    rounded = list(map(tf32.round_in_xla, saved))
    d_matrices, d_inputs = around.gradients(
        blocked.step, graph, operands, rounded, stacks, reverse=reverse, narrow=True
    )
    gradients = given._replace(
        matrices=d_matrices,
        vectors=[value and totals[value] for value in graph.d_vectors],
        carry=d_carry,
        reset_carry=given.reset_carry and d_reset_carry,
        inputs=d_inputs,
    )
    summed = _map_scalars(blocked, gradients, lambda d: d.sum(-1, keepdims=True))
    return given.as_gradients(summed)


def _loop_operands(blocked: Blocked, operands: Operands, vectors: Leaves) -> LoopOperands:
    """All but the inputs."""
    vectors, carry, reset_carry = pad(
        (vectors, operands.carry, operands.reset_carry), blocked.hidden
    )
    matrix = operands.matrices[blocked.matrix]
    return LoopOperands(matrix, vectors, carry, reset_carry, [], [], operands.live, operands.clear)


def _prepare(blocked: Blocked, operands: Operands) -> Operands:
    """Repeat the scalars, and round float32 matrices: XLA might truncate them, which is biased."""

    def repeat(scalar: Array) -> Array:
        return jnp.broadcast_to(scalar, (*scalar.shape[:-1], blocked.hidden))

    matrices = list(map(tf32.round_in_xla, operands.matrices))
    return _map_scalars(blocked, operands._replace(matrices=matrices), repeat)


def _map_scalars(
    blocked: Blocked, operands: Operands, function: Callable[[Array], Array]
) -> Operands:
    def mapped(op: str, arrays: Leaves) -> list[Array]:
        return [
            function(array) if array is not None and (op, k) in blocked.scalars else array
            for k, array in enumerate(arrays)
        ]

    return operands._replace(
        vectors=mapped("vector", operands.vectors), inputs=mapped("input", operands.inputs)
    )
