"""From a cell's graph to fewer and larger operations, each of which is one instruction."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxops._cell.graph import PRODUCTS, Node, Part, Step, Value, ancestors
from jaxops._simd.program import Phase


class Operation(NamedTuple):
    """A node whose arguments may each be joined. A product's second, if any, is added to it."""

    op: str
    width: int
    args: tuple[Value, ...] = ()
    param: Any = None
    phase: Phase = Phase.ROUND  # The earliest in which it should run.


class Graph(dict[int, Operation]):
    """Operations by number, each after its arguments. A node keeps its number."""

    def __init__(self) -> None:
        super().__init__()
        self._unused = -1

    def add(self, operation: Operation) -> Part:
        self._unused -= 1
        self[self._unused] = operation
        return Part(self._unused, 0, operation.width)

    def is_whole(self, part: Part) -> bool:
        return part.width == self[part.node].width

    def phase_of(self, args: Iterable[Value], earliest: Phase = Phase.BEFORE) -> Phase:
        return max([earliest, *(self[part.node].phase for value in args for part in value)])

    def rounded(self, value: Value, ops: Sequence[str | None]) -> Value:
        """`value`, with an operation on each part for which there is one."""
        return tuple(
            self.add(Operation(op, part.width, ((part,),))) if op else part
            for part, op in zip(value, ops, strict=True)
        )


def roundings(step: Step, index: int) -> list[str | None]:
    """What rounds each part of a product's operand to the matrix's type, if anything must."""
    dtype = step.matrix_dtypes[index]
    exact = "input", "carry", "vector", f"to_{dtype}"
    parts = step.nodes[step.product(index)].args
    is_narrow = dtype.itemsize < step.dtype.itemsize
    return [exact[-1] if is_narrow and step.nodes[p.node].op not in exact else None for p in parts]


def fuse(step: Step, nodes: Sequence[Node], results: Sequence[Value]) -> Graph:
    """The operations for these results. Only a sum that has a product may round differently."""
    order = ancestors(nodes, results)
    reads = (*results, *(nodes[n].args for n in order))
    fuser = _Fuser(collections.Counter(part.node for value in reads for part in value))
    graph = fuser.graph
    for n in order:
        op, width, parts, param = nodes[n]
        args, phase = tuple((part,) for part in parts), Phase.ROUND
        if op in PRODUCTS:
            args = (graph.rounded(parts, roundings(step, param)) if op == "product" else parts,)
            if not step.is_recurrent(param):
                phase = Phase.BEFORE if op == "product" else Phase.AFTER
        elif not parts and op not in ("carry", "d_carry"):
            phase = Phase.BEFORE
        operation = Operation("copy" if op == "to_float32" else op, width, args, param, phase)
        operation = fuser.into_products(operation) or fuser.into_elementwise(operation)
        graph[n] = operation._replace(phase=graph.phase_of(operation.args, operation.phase))
    return graph


class _Fuser:
    """Merges into an operation those arguments that nothing else reads."""

    def __init__(self, readers: Mapping[int, int]) -> None:
        self.graph, self._readers = Graph(), readers

    def into_products(self, operation: Operation) -> Operation | None:
        """A sum as a chain of products, each of which adds to the one before."""
        if operation.op != "add":
            return None
        graph, (a, b) = self.graph, operation.args
        for (first, base), (second, other_base) in (
            (self._chain(a), self._chain(b)),
            (self._chain(a), ([], b)),
            (self._chain(b), ([], a)),
        ):
            chain = sorted(first + second, key=lambda n: graph[n].phase)
            if not chain or (base and other_base):
                continue
            addend = base or other_base or ()
            # A product for many steps at a time must not wait for one step.
            if graph[chain[0]].phase == Phase.BEFORE < graph.phase_of([addend]):
                continue
            for n in chain:
                product = graph.pop(n)
                args = (product.args[0], addend) if addend else product.args[:1]
                graph[n] = product._replace(args=args, phase=graph.phase_of(args, product.phase))
                addend = (Part(n, 0, product.width),)
            return graph.pop(chain[-1])
        return None

    def into_elementwise(self, operation: Operation) -> Operation:
        def fused(op: str, merged: Sequence[Value], *rest: Value) -> Operation:
            args = [arg for [part] in merged for arg in self.graph.pop(part.node).args]
            return operation._replace(op=op, args=(*args, *rest))

        match operation.op, operation.args:
            case "tanh_grad" | "logistic_grad", (g, y) if self._is_private(g, "mul"):
                return fused(f"mul_{operation.op}", [g], y)
            case "add", (a, b) if self._is_private(a, "mul") and self._is_private(b, "mul"):
                return fused("mul_mul_add", [a, b])
            case "add", (a, b):
                for inner in "mul", "add":
                    for this, other in (a, b), (b, a):
                        if self._is_private(this, inner):
                            return fused(f"{inner}_add", [this], other)
        return operation

    def _chain(self, value: Value) -> tuple[list[int], Value | None]:
        """The products whose sum this is, and the one other term if there is one."""
        if not self._is_private(value, *PRODUCTS):
            return [], value
        _, *addend = self.graph[value[0].node].args
        chain, base = self._chain(*addend) if addend else ([], None)
        return [*chain, value[0].node], base

    def _is_private(self, value: Value, *ops: str) -> bool:
        [part] = value
        graph = self.graph
        return graph[part.node].op in ops and graph.is_whole(part) and self._readers[part.node] == 1
