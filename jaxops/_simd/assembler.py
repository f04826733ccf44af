"""Assembles the two passes of a `Step` into programs for the time loop's C++."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._cell import passes
from jaxops._cell.graph import Node, Step, Value, Wanted, width
from jaxops._simd import fusion
from jaxops._simd.layout import Layout
from jaxops._simd.program import Program, Space

Widths = tuple[tuple[int, ...], ...]


class Programs(NamedTuple):
    forward: Program
    backward: Program | None = None
    saved_width: int = 0
    lags: tuple[int, ...] = ()  # The leaves of the first carry that the backward pass reads.


@functools.lru_cache(maxsize=256)
def assemble(step: Step, wanted: Wanted | None, blocks: Widths = ()) -> Programs:
    """Both take the literals, matrices, vectors and inputs, and then the arrays named below.

    If no gradient is wanted, each matrix may come as `blocks` of so many columns.
    """
    if wanted is None:
        return Programs(_forward(step, (), blocks))
    backward = passes.backward(step, wanted)
    lags = tuple(leaf for leaf in backward.lags if leaf is not None)
    programs = _forward(step, backward.saved), _backward(step, backward)
    return Programs(*programs, width(backward.saved), lags)


def _forward(step: Step, saved: Value, blocks: Widths = ()) -> Program:
    """The carry, the outputs, and what is saved."""
    layout = _start(step, step.nodes, [*step.carry, *step.outputs, saved], blocks)
    new_carry = _declare_carry(layout, "carry", step)
    for value in step.outputs:
        layout.store(value)
    if saved:
        layout.write(saved, layout.declare(Space.SAVED, width(saved)))
    for value, buffer in zip(step.carry, new_carry, strict=True):
        layout.write(value, buffer)
    return layout.finish()


def _backward(step: Step, backward: passes.Backward) -> Program:
    """The gradients of the carry and outputs, what was saved, `lags`, and the gradients."""
    _, nodes, d_carry, d_inputs, d_vectors, d_products, operands, lags = backward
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
        if operand and d_product and lags[k] is not None:
            layout.sum_outer(operand, d_product, is_lagged=True)
        elif operand and d_product:
            layout.sum_outer(layout.graph.rounded(operand, fusion.roundings(step, k)), d_product)
    for value in filter(None, d_vectors):
        layout.sum_outer(layout.one, value)
    for value, buffer in zip(d_carry, new_carry, strict=True):
        layout.write(value, buffer)
    return layout.finish()


def _start(
    step: Step, nodes: Sequence[Node], results: Sequence[Value], blocks: Widths = ()
) -> Layout:
    layout = Layout(fusion.fuse(step, nodes, results))
    for k, (_, columns) in enumerate(step.matrix_shapes):
        layout.declare_matrix(blocks[k] if blocks else [columns])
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
