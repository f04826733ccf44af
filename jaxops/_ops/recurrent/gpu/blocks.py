"""Rewrite a `Step` so that each operation in its loops is as wide as the hidden units.

A warpgroup can then run it on its own units. The same pass shortens what must wait for the exchange
between warpgroups: a sum takes the recurrent product last, and a gradient's factors are multiplied
into one slope.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._cell.builder import Builder, UnsupportedError
from jaxops._cell.evaluate import REDUCTIONS
from jaxops._cell.graph import PRODUCTS, Node, Part, Step, Value, ancestors

LEAVES = "carry", "input", "vector", "d_carry", "d_output", "saved"
_MAX_NODES = 400  # More would not fit in registers, nor perhaps on Python's stack.


class Blocked(NamedTuple):
    """A step with one recurrent product."""

    step: Step
    hidden: int
    matrix: int  # Which one is recurrent.
    # The inputs and vectors of width 1, as (op, which one). The step has them at the full width,
    # so their gradients must be summed over the units.
    scalars: frozenset[tuple[str, int]]


@functools.lru_cache(maxsize=64)
def split(step: Step) -> Blocked:
    """Raises `UnsupportedError` if the step is not elementwise around one recurrent product."""
    recurrent = [k for k in range(len(step.d_products)) if step.is_recurrent(k)]
    if len(recurrent) != 1:
        raise UnsupportedError(
            "a second product that depends on the carry" if recurrent else "no recurrent product"
        )
    if len(step.nodes) > _MAX_NODES:
        raise UnsupportedError(f"more than {_MAX_NODES} operations")
    hidden = step.matrix_shapes[recurrent[0]][0]
    rewriter = _Rewriter(step, hidden, recurrent[0])

    def values(group: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(rewriter.value, group))

    def gradients(op: str, group: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            (rewriter.term(*value),) if (op, k) in rewriter.scalars else rewriter.value(value)
            for k, value in enumerate(group)
        )

    for k in range(len(step.d_products)):
        rewriter.whole(step.product(k))
    blocked = step._replace(
        carry=values(step.carry),
        outputs=values(step.outputs),
        d_carry=values(step.d_carry),
        d_products=values(step.d_products),
        d_inputs=gradients("input", step.d_inputs),
        d_vectors=gradients("vector", step.d_vectors),
        nodes=tuple(rewriter.b.nodes),  # Last, since the values add them.
    )
    return Blocked(blocked, hidden, recurrent[0], rewriter.scalars)


class _Rewriter:
    """Builds the new graph from its results backwards, so each node is cut where it is read."""

    def __init__(self, step: Step, hidden: int, matrix: int) -> None:
        self.old, self.hidden, self.matrix, self.b = step.nodes, hidden, matrix, Builder()
        multiplied = {p.node for node in step.nodes if node.op == "product" for p in node.args}
        self.scalars = frozenset(
            (node.op, node.param)
            for n, node in enumerate(step.nodes)
            if node.op in ("input", "vector") and node.width == 1 < hidden and n not in multiplied
        )
        self.block, self.whole = functools.cache(self._block), functools.cache(self._whole)

    def value(self, value: Value) -> Value:
        """What is not made of whole blocks stays as wide as it is: a loop will refuse it."""
        size = self.hidden
        return tuple(
            self.block(Part(node, first, span if span % size else size))
            for node, start, span in value
            for first in ([start] if span % size else range(start, start + span, size))
        )

    def term(self, part: Part) -> Part:
        """A block whose sum over the units is `part`, which is the gradient of a scalar."""
        op, _, args, _ = node = self.old[part.node]
        if op == "reduce_sum":
            return functools.reduce(functools.partial(self._add, "add"), self.value(args))
        if op in ("add", "neg"):
            return self._add(op, *map(self.term, args))
        if node == Node("literal", 1, param=0):
            return self._literal(0.0, self.hidden)
        raise UnsupportedError("a reduction along the features")

    def _block(self, part: Part) -> Part:
        op, size, args, param = self.old[part.node]
        if op == "literal":
            return self._literal(param, part.width)
        if op in REDUCTIONS:
            raise UnsupportedError(f"a reduction along the features, {op}")
        is_leaf = op in LEAVES or op in PRODUCTS
        if op == "broadcast" or part.width > size:  # A scalar, to be repeated.
            is_sliced = any(self.old[arg.node].width > 1 for arg in args)
            if is_sliced or (is_leaf and (op, param) not in self.scalars):
                raise UnsupportedError("one feature that is spread over the hidden units")
        if is_leaf:
            return part._replace(node=self.whole(part.node))
        offset = 0 if op == "broadcast" else part.start
        blocks = [self.block(Part(arg.node, arg.start + offset, part.width)) for arg in args]
        return blocks[0] if op == "broadcast" else self._apply(op, blocks)

    def _whole(self, n: int) -> int:
        op, size, args, param = self.old[n]
        size = self.hidden if (op, param) in self.scalars else size
        return self.b.add(op, size, self.value(args), param)

    def _apply(self, op: str, args: list[Part]) -> Part:
        if op in ("tanh_grad", "logistic_grad") and self._is_gradient(args[0]):
            slope = self._add(op, self._literal(1.0, args[0].width), args[1])
            op, args = "mul", [args[0], slope]
        if op in ("add", "mul"):
            for this, other in args, args[::-1]:
                inner = self.b.nodes[this.node]
                for late, early in (inner.args, inner.args[::-1]) if inner.op == op else ():
                    if self._may_go_last(op, late, [early, other]):
                        return self._add(op, late, self._add(op, early, other))
        return self._add(op, *args)

    def _may_go_last(self, op: str, late: Part, others: Sequence[Part]) -> bool:
        if op == "mul":
            return self._is_gradient(late) and not any(map(self._is_gradient, others))
        node = self.b.nodes[late.node]
        is_product = (node.op, node.param) == ("product", self.matrix)
        return is_product and not depends_on(self.b.nodes, tuple(others), "carry")

    def _is_gradient(self, part: Part) -> bool:
        return depends_on(self.b.nodes, (part,), "d_carry", "d_output")

    def _add(self, op: str, *args: Part) -> Part:
        return Part(self.b.add(op, args[0].width, args), 0, args[0].width)

    def _literal(self, number: float, size: int) -> Part:
        return Part(self.b.add("literal", size, param=number), 0, size)


def depends_on(nodes: Sequence[Node], value: Value, *ops: str) -> bool:
    return any(nodes[n].op in ops for n in ancestors(nodes, [value]))
