"""What runs around a time loop, on XLA and for all steps at once.

Before the forward loop, that is the products of the inputs. After the backward loop, it is the
gradients of the matrices and of the inputs. All arrays are [T, B, width], by node or by value.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell.evaluate import evaluate, read
from jaxops._cell.graph import Node, Operands, Step, Value, ancestors, leaves, whole
from jaxops._cell.passes import Backward
from jaxops._checks import dtypes
from jaxops._ops.recurrent.padding import after_reset, where


def multiply(
    step: Step, matrices: Sequence[Array], node: Node, rows: Array, *, narrow: bool = False
) -> Array:
    """A `product`, or a `transposed_product` if the `matrices` are transposed.

    A `narrow` one is rounded to the matrix's type, which on a GPU saves a pass over memory.
    """
    matrix, precision = matrices[node.param], step.precisions[node.param]
    wide = matrix.dtype if narrow else dtypes.accumulator(matrix.dtype)
    rows = rows.astype(matrix.dtype)
    result = jnp.dot(rows, matrix, precision=precision, preferred_element_type=wide)
    return result.astype(step.dtype)


def forward_streams(
    step: Step, operands: Operands, values: Iterable[Value], *, narrow: bool = False
) -> dict[int, Array]:
    """What a loop that computes `values` reads at each step: inputs, and products of them."""
    nodes, values = step.nodes, list(values)
    inputs = leaves(nodes, "input", operands.inputs)
    products = {
        n: multiply(step, operands.matrices, nodes[n], read(nodes[n].args, inputs), narrow=narrow)
        for n in ancestors(nodes, values)
        if nodes[n].op == "product" and not step.is_recurrent(nodes[n].param)
    }
    still_read = ancestors(nodes, values, known=products)
    return products | {n: inputs[n] for n in still_read if n in inputs}


def to_stack(step: Step, backward: Backward) -> dict[Value, Any]:
    """What the backward loop must stack for `gradients`, and in which type."""
    nodes, stacked = backward.nodes, {}

    def stack(value: Value, dtype: Any) -> None:
        """Matrices of different types may share a value."""
        stacked[value] = jnp.promote_types(stacked.get(value, dtype), dtype)

    for k, dtype in enumerate(step.matrix_dtypes):
        if (operand := backward.operands[k]) and (d_product := backward.d_products[k]):
            stack(d_product, dtype)
            if any(nodes[part.node].op not in ("input", "saved") for part in operand):
                stack(operand, dtype)
    late = _after_the_loop(step, backward)
    reads = [part for value in backward.d_inputs for part in value or ()]
    for n in late:
        if nodes[n].op == "transposed_product":
            stack(nodes[n].args, step.matrix_dtypes[nodes[n].param])
        else:
            reads += nodes[n].args
    return stacked | {whole(nodes, p.node): step.dtype for p in reads if p.node not in late}


def gradients(
    step: Step,
    backward: Backward,
    operands: Operands,
    saved: Sequence[Array],
    stacks: Mapping[Value, Array],
    *,
    reverse: bool,
    narrow: bool = False,
) -> tuple[list[Array | None], list[Array | None]]:
    """Those of the matrices and inputs, given the values `to_stack` with zeros as padding."""
    nodes, live = backward.nodes, operands.live
    streams = leaves(nodes, "saved", saved) | leaves(nodes, "input", operands.inputs)

    def d_matrix(k: int) -> Array | None:
        if not (operand := backward.operands[k]) or not (d_product := backward.d_products[k]):
            return None
        rows = stacks[operand] if operand in stacks else where(live, read(operand, streams))
        rows = rows.astype(step.matrix_dtypes[k])
        if (leaf := backward.lags[k]) is not None:
            rows = _previous(operands, leaf, rows, reverse)
        return _outer_products(step, k, rows, stacks[d_product])

    whole_nodes = [value for value in stacks if value == whole(nodes, value[0].node)]
    known = {value[0].node: stacks[value].astype(step.dtype) for value in whole_nodes}
    transposes = [matrix.T for matrix in operands.matrices]
    for n in _after_the_loop(step, backward):
        if nodes[n].op == "transposed_product":
            known[n] = multiply(step, transposes, nodes[n], stacks[nodes[n].args], narrow=narrow)
    evaluate(nodes, backward.d_inputs, known, like=jnp.zeros_like(operands.inputs[0], step.dtype))
    d_inputs = [where(live, read(value, known)) if value else None for value in backward.d_inputs]
    return list(map(d_matrix, range(len(operands.matrices)))), d_inputs


def _after_the_loop(step: Step, backward: Backward) -> list[int]:
    """The transposes of the inputs' products, and what leads from them to the inputs' gradients."""
    nodes, late, literals = backward.nodes, [], []
    for n in ancestors(nodes, backward.d_inputs):
        op, _, args, param = nodes[n]
        is_transpose = op == "transposed_product" and not step.is_recurrent(param)
        if op == "literal":
            literals.append(n)
        elif is_transpose or any(part.node in late for part in args):
            late.append(n)
    return literals + late


def _outer_products(step: Step, index: int, rows: Array, d_product: Array) -> Array:
    # Fused with a transpose, what comes before this product can abort jax 0.12.1's CPU compiler.
    rows = lax.optimization_barrier(rows)
    # Merging T and B into one axis would make XLA gather a sharded batch.
    options = {"precision": step.precisions[index], "preferred_element_type": step.dtype}
    return jnp.einsum("tbi,tbg->ig", rows, d_product.astype(rows.dtype), **options)


def _previous(operands: Operands, leaf: int, new: Array, reverse: bool) -> Array:
    """The value of a leaf that each live step started from, given its `new` value after each."""

    def turn(tree: Any) -> Any:
        return jax.tree.map(lambda a: a[::-1], tree) if reverse else tree

    new, live = turn((new, operands.live))
    old = jnp.concatenate([operands.carry[leaf][None].astype(new.dtype), new[:-1]])
    if live is not None:
        time = lax.broadcasted_iota(jnp.int32, live.shape, 0)
        source = lax.cummax(jnp.where(jnp.roll(live, 1, axis=0), time, 0))
        old = jnp.take_along_axis(old, source[..., None], axis=0, mode="promise_in_bounds")
    reset = operands.reset_carry and [operands.reset_carry[leaf].astype(new.dtype)]
    return where(operands.live, *after_reset(operands.clear, [turn(old)], reset))
