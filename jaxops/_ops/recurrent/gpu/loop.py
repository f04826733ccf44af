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
from jaxops._ops.recurrent.reference import Leaves, Results

Kernel = Callable[..., Any]  # `pallas_kernels.recurrent.recurrent`, with its configuration.


def recurrent(
    kernel: Kernel, operands: Operands, *, step: Step, reverse: bool, wanted: Wanted | None
) -> tuple[Results, Any]:
    """The results, and a pullback if any gradient is `wanted`."""
    from jaxops._ops.recurrent.gpu.steps import forward_step

    blocked = blocks.split(step)
    step, operands = blocked.step, _prepare(blocked, operands)
    backward = wanted and schedule.backward(blocked, wanted)
    carry_dtypes = [leaf.dtype for leaf in operands.carry]
    saved = schedule.saved_streams(blocked, backward, carry_dtypes) if backward else []
    plan = schedule.forward(blocked, backward.graph.saved if backward else ())
    read = [whole(step.nodes, n) for n in (*plan.inputs, *plan.ahead)]
    streams = around.forward_streams(step, operands, read)
    for n, node in enumerate(step.nodes):
        if node.op == "product" and n in streams:
            streams[n] = streams[n].astype(step.matrix_dtypes[node.param])
    arrays = streams | leaves(step.nodes, "vector", operands.vectors)
    groups = [[arrays[n] for n in group] for group in (plan.vectors, plan.inputs, plan.ahead)]
    loop = forward_step(blocked, plan, saved)
    last, outputs, kept = _launch(kernel, loop, blocked, operands, reverse, *groups)
    pullback = functools.partial(_backward, kernel, blocked, wanted, reverse)
    return (last, outputs), wanted and jax.tree_util.Partial(pullback, kept)


def _backward(
    kernel: Kernel,
    blocked: Blocked,
    wanted: Any,
    reverse: bool,
    saved: Leaves,
    given: Operands,
    d_last: Leaves,
    d_outputs: Leaves,
) -> Operands:
    from jaxops._ops.recurrent.gpu.steps import backward_step
    from pallas_kernels import tf32

    step, operands = blocked.step, _prepare(blocked, given)
    plan = schedule.backward(blocked, wanted)
    graph, nodes = plan.graph, plan.graph.nodes
    arrays = leaves(nodes, "saved", saved) | leaves(nodes, "d_output", d_outputs)
    arrays |= leaves(nodes, "input", operands.inputs) | leaves(nodes, "vector", operands.vectors)
    groups = [[arrays[n] for n in group] for group in (plan.vectors, plan.inputs, [])]
    d_carry, d_reset_carry, stacks, totals = _launch(
        kernel,
        backward_step(blocked, plan),
        blocked,
        operands._replace(carry=d_last),
        reverse,
        *groups,
    )
    stacks = dict(zip((s.value for s in chain(*plan.stacks)), stacks, strict=True))
    totals = dict(zip(chain(*plan.totals), totals, strict=True))
    # The forward kernel has masked and rounded what the backward kernel does not read.
    stacks |= {whole(nodes, k): array for k, array in enumerate(saved) if k not in plan.inputs}
    saved = list(map(tf32.round_in_xla, saved))
    d_matrices, d_inputs = around.gradients(step, graph, operands, saved, stacks, reverse=reverse)
    gradients = given._replace(
        matrices=d_matrices,
        vectors=[value and totals[value] for value in graph.d_vectors],
        carry=d_carry,
        reset_carry=given.reset_carry and d_reset_carry,
        inputs=d_inputs,
    )
    summed = _map_scalars(blocked, gradients, lambda d: d.sum(-1, keepdims=True))
    return given.as_gradients(summed)


def _launch(
    kernel: Kernel,
    loop: Any,
    blocked: Blocked,
    operands: Operands,
    reverse: bool,
    vectors: Leaves,
    inputs: Leaves,
    ahead: Leaves,
) -> Any:
    from pallas_kernels.recurrent import LoopOperands

    matrices, _, carry, reset_carry, (first, *_), live, clear = operands
    matrix = matrices[blocked.matrix]
    arrays = LoopOperands(matrix, vectors, carry, reset_carry, inputs, ahead, live, clear)
    return kernel(loop, arrays, steps=len(first), reverse=reverse)


def _prepare(blocked: Blocked, operands: Operands) -> Operands:
    """Repeat the scalars, and round float32 matrices: XLA might truncate them, which is biased."""
    from pallas_kernels import tf32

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
