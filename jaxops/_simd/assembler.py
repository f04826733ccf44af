"""Assembles the two passes of a `Step` into programs for the time loop's C++."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._cell import passes
from jaxops._cell.graph import Node, Step, Value, Wanted, width
from jaxops._simd import fusion
from jaxops._simd.layout import Layout
from jaxops._simd.program import Program, Space


class Programs(NamedTuple):
    forward: Program
    backward: Program | None
    saved_width: int


@functools.lru_cache(maxsize=256)
def assemble(step: Step, wanted: Wanted | None) -> Programs:
    """Both take the literals, matrices, vectors and inputs, and then the arrays named below."""
    if wanted is None:
        return Programs(_forward(step, ()), None, 0)
    # The kernel sums a matrix's gradient a chunk at a time, so it has no next step to lag for.
    backward = passes.backward(step, wanted, lag=False)
    return Programs(
        _forward(step, backward.saved), _backward(step, backward), width(backward.saved)
    )


def _forward(step: Step, saved: Value) -> Program:
    """The carry, the outputs, and what is saved."""
    layout = _start(step, step.nodes, [*step.carry, *step.outputs, saved])
    new_carry = _declare_carry(layout, "carry", step)
    for value in step.outputs:
        layout.store(value)
    if saved:
        layout.write(saved, layout.declare(Space.SAVED, width(saved)))
    for value, buffer in zip(step.carry, new_carry, strict=True):
        layout.write(value, buffer)
    return layout.finish()


def _backward(step: Step, backward: passes.Backward) -> Program:
    """The gradients of the carry and outputs, what was saved, and the wanted gradients."""
    _, nodes, d_carry, d_inputs, d_vectors, d_products, operands, _ = backward
    results = [v for v in (*d_carry, *d_inputs, *d_vectors, *d_products, *operands) if v]
    layout = _start(step, nodes, results)
    new_carry = _declare_carry(layout, "d_carry", step)
    for k, value in enumerate(step.outputs):
        layout.declare_leaf("d_output", k, Space.INPUT, width(value))
    if backward.saved:
        layout.declare_saved([part.width for part in backward.saved])
    for value in filter(None, d_inputs):
        layout.store(value)
    for k, (operand, d_product) in enumerate(zip(operands, d_products, strict=True)):
        if operand and d_product:
            layout.sum_outer(layout.graph.rounded(operand, fusion.roundings(step, k)), d_product)
    for value in filter(None, d_vectors):
        layout.sum_outer(layout.one, value)
    for value, buffer in zip(d_carry, new_carry, strict=True):
        layout.write(value, buffer)
    return layout.finish()


def _start(step: Step, nodes: Sequence[Node], results: Sequence[Value]) -> Layout:
    layout = Layout(fusion.fuse(step, nodes, results))
    for k, (_, columns) in enumerate(step.matrix_shapes):
        layout.declare_leaf("matrix", k, Space.MATRIX, columns)
    for k, value in enumerate(step.d_vectors):
        layout.declare_leaf("vector", k, Space.VECTOR, width(value))
    # A step with no inputs still gets one, of width 1.
    for k, columns in enumerate([*map(width, step.d_inputs)] or [1]):
        layout.declare_leaf("input", k, Space.INPUT, columns)
    layout.join_arguments()
    return layout


def _declare_carry(layout: Layout, op: str, step: Step) -> list[int]:
    """Returns the buffers of the new carry."""
    buffers = []
    for k, value in enumerate(step.carry):
        layout.declare_leaf(op, k, Space.CARRY, width(value))
        buffers.append(layout.declare(Space.NEW_CARRY, width(value)))
    return buffers
