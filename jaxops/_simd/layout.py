"""Schedules each operation and gives it columns to write, with as few copies as possible."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from jaxops._cell.graph import Part, Value, width
from jaxops._simd.fusion import Graph, Operation
from jaxops._simd.program import PRODUCTS, Buffer, Instruction, Operand, Phase, Program, Space

_CARRY = "carry", "d_carry"
_LOADED = "input", "d_output"
# These take no instruction. A `join` is where its arguments have been written side by side.
_PASSIVE = *_CARRY, "vector", "literal", "saved", "join"

_Time = tuple[Phase, int, bool]  # (phase, depth in products, whether it is not a product)


class Layout:
    """Declare the program's arrays in order, say what goes into them, and call `finish`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.one = (graph.add(Operation("literal", 1, param=1.0, phase=Phase.BEFORE)),)
        self._buffers = [Buffer(Space.VECTOR, 0)]
        self._leaves: dict[tuple[str, int], Operand] = {}
        self._matrices: list[list[int]] = []  # The buffers of each one's blocks.
        self._places: dict[int, Operand] = {}  # Of the operations that write to an array.
        self._members: dict[int, tuple[int, int]] = {}  # Of a join: which, and at what column.
        self._joins: dict[Value, Value] = {}

    def declare(self, space: Space, columns: int) -> int:
        self._buffers.append(Buffer(space, columns))
        return len(self._buffers) - 1

    def declare_leaf(self, op: str, index: int, space: Space, columns: int) -> None:
        self._leaves[op, index] = Operand(self.declare(space, columns))

    def declare_matrix(self, widths: Sequence[int]) -> None:
        self._matrices.append([self.declare(Space.MATRIX, columns) for columns in widths])

    def declare_saved(self, widths: Sequence[int]) -> None:
        buffer = self.declare(Space.SAVED, sum(widths))
        for k, column in enumerate(itertools.accumulate(widths[:-1], initial=0)):
            self._leaves["saved", k] = Operand(buffer, column)

    def join_arguments(self) -> None:
        """Make each argument of the graph's own operations a single part."""
        for n, operation in sorted(self.graph.items(), key=lambda item: item[1].phase):
            args = tuple(self._join(value, operation.phase) for value in operation.args)
            self.graph[n] = operation._replace(args=args)

    def store(self, value: Value) -> None:
        """Declare an output."""
        buffer = self.declare(Space.OUTPUT, width(value))
        for part, column in _with_columns(value):
            self._places[self._add("store", part, Phase.ROUND).node] = Operand(buffer, column)

    def sum_outer(self, left: Value, right: Value, *, is_lagged: bool = False) -> None:
        """Declare a sum, and for a lagged one the carry that it starts from."""
        args = self._join(left, Phase.AFTER), self._join(right, Phase.AFTER, writable=is_lagged)
        operation = Operation("sum_outer", width(right), args, phase=Phase.AFTER)
        if is_lagged:
            start = Operand(self.declare(Space.START, width(left)))
            operation = operation._replace(op="sum_lagged", param=start)
        self._places[self.graph.add(operation).node] = Operand(
            self.declare(Space.SUM, width(right))
        )

    def write(self, value: Value, buffer: int) -> None:
        """Fill what is saved, or a new carry. Call this last, when all the readers are known."""
        barred = set()
        if self._buffers[buffer].space == Space.NEW_CARRY:  # It has rows only in a round.
            for n, (_, _, args, _, phase) in self.graph.items():
                barred.update([n, *_nodes(args)] if phase != Phase.ROUND else ())
        for part, column in _with_columns(value):
            if part.node in barred or not self._is_unplaced(part):
                part = self._add("copy", part, Phase.ROUND)
            self._places[part.node] = Operand(buffer, column)

    def finish(self) -> Program:
        literals = self._place_leaves()
        times = _schedule(self.graph)
        order = sorted(
            (n for n in times if self.graph[n].op not in _PASSIVE), key=times.__getitem__
        )
        self._add_in_place(order)
        self._place_scratch(order, times)
        instructions = tuple(i for n in order for i in self._instructions(n))
        return Program(tuple(self._buffers), instructions, literals)

    def _add(self, op: str, part: Part, earliest: Phase) -> Part:
        phase = self.graph.phase_of([(part,)], earliest)
        return self.graph.add(Operation(op, part.width, ((part,),), phase=phase))

    def _is_unplaced(self, part: Part) -> bool:
        is_placed = part.node in self._places or part.node in self._members
        is_computed = self.graph[part.node].op not in _PASSIVE
        return is_computed and self.graph.is_whole(part) and not is_placed

    def _join(self, value: Value, phase: Phase, *, writable: bool = False) -> Value:
        """`value` as a single part, which an instruction in this phase can read."""
        graph = self.graph
        op = graph[value[0].node].op
        must_copy = op in _PASSIVE and (writable or (phase == Phase.AFTER and op in _CARRY))
        if len(value) == 1 and not must_copy:
            return value
        if value not in self._joins:
            join = graph.add(Operation("join", width(value)))
            members = []
            for part, column in _with_columns(value):
                if not self._is_unplaced(part):
                    is_early = graph[part.node].phase == Phase.BEFORE
                    part = self._add("copy", part, phase if is_early else Phase.ROUND)
                self._members[part.node] = join.node, column
                members.append((part,))
            graph[join.node] = Operation(
                "join", join.width, (*members,), phase=graph.phase_of(members)
            )
            self._joins[value] = (join,)
        return self._joins[value]

    def _place_leaves(self) -> np.ndarray:
        """Returns the literals."""
        numbers: list[float] = []
        for n, (op, columns, _, param, _) in self.graph.items():
            if op == "literal":
                self._places[n] = Operand(0, len(numbers))
                numbers += [param] * columns
            elif op in _PASSIVE and op != "join":
                self._places[n] = self._leaves[op, param]
        self._buffers[0] = Buffer(Space.VECTOR, len(numbers))
        with np.errstate(over="ignore"):
            return np.array(numbers, np.float32)

    def _add_in_place(self, order: list[int]) -> None:
        """Let a product overwrite its addend, if nothing else reads that."""
        graph = self.graph
        readers = collections.Counter(arg for n in order for arg in _nodes(graph[n].args))
        for n in order:
            op, columns, args, _, _ = graph[n]
            if (
                op in ("product", "transposed_product")
                and len(args) == 2
                and self._is_unplaced(Part(n, 0, columns))
            ):
                [addend] = args[1]
                if self._is_unplaced(addend) and readers[addend.node] == 1:
                    self._members[n] = addend.node, 0

    def _place_scratch(self, order: list[int], times: dict[int, _Time]) -> None:
        """Give each remaining value the shortest-lived space that will do, and reuse buffers."""
        users = collections.defaultdict(list)
        for n in order:
            for used in n, *_nodes(self.graph[n].args):
                if (owner := self._members.get(used, [used])[0]) not in self._places:
                    users[owner].append(n)
        ranks = {n: rank for rank, n in enumerate(order)}
        in_use: dict[Buffer, dict[int, int]] = collections.defaultdict(dict)  # Until which rank.
        for owner, [first, *_, last] in ((n, [each[0], *each]) for n, each in users.items()):
            space = Space.CHUNK
            if times[first] == times[last] and self.graph[first].op not in PRODUCTS:
                space = Space.BLOCK
            elif times[first][0] == times[last][0] == Phase.ROUND:
                space = Space.ROUND
            kind = Buffer(space, self.graph[owner].width)
            # A chunk's buffer is read in every round, so it is not free after its last reader.
            free = (b for b, end in in_use[kind].items() if end < ranks[first])
            buffer = next(free, None) if space != Space.CHUNK else None
            buffer = self.declare(*kind) if buffer is None else buffer
            in_use[kind][buffer] = ranks[last]
            self._places[owner] = Operand(buffer)

    def _operand(self, part: Part) -> Operand:
        owner, offset = self._members.get(part.node, (part.node, 0))
        buffer, column = self._places[owner]
        return Operand(buffer, column + offset + part.start)

    def _instructions(self, n: int) -> list[Instruction]:
        op, columns, args, param, phase = self.graph[n]
        sources = [self._operand(part) for [part] in args]
        result = self._operand(Part(n, 0, 0))
        if op == "product":
            return self._products(phase, self._matrices[param], result, *sources)
        if op in _LOADED:
            op, sources = "load", [self._leaves[op, param]]
        elif op == "sum_lagged":
            sources.append(param)
        elif op == "transposed_product":
            [matrix] = self._matrices[param]
            sources.insert(1, Operand(matrix))
        elif op.startswith("reduce_"):
            columns = width(args[0])
        return [Instruction(phase, op, columns, result, tuple(sources))]

    def _products(
        self, phase: Phase, blocks: list[int], result: Operand, left: Operand, *addend: Operand
    ) -> list[Instruction]:
        """One for each block of a matrix."""
        instructions, start = [], 0
        for block in blocks:
            to, *terms = (Operand(buffer, column + start) for buffer, column in (result, *addend))
            columns, sources = self._buffers[block].width, (left, Operand(block), *terms)
            instructions.append(Instruction(phase, "product", columns, to, sources))
            start += columns
        return instructions


def _schedule(graph: Graph) -> dict[int, _Time]:
    """Each operation as early as can be, after its arguments. Equal times are one stretch."""
    times: dict[int, _Time] = {}
    for root in graph:
        pending = [root]  # Joins and copies were added after the operations that read them.
        while pending:
            op, _, args, _, phase = graph[pending[-1]]
            if missing := [arg for arg in _nodes(args) if arg not in times]:
                pending += missing
                continue
            level = max([0, *(times[arg][1] for arg in _nodes(args) if times[arg][0] == phase)])
            times.setdefault(pending.pop(), (phase, level + (op in PRODUCTS), op not in PRODUCTS))

    # Each stretch ends in a barrier. So do without one before a round's first product, if possible.
    first: _Time = Phase.ROUND, 0, True
    early = {n for n in times if times[n] == first and graph[n].op not in _PASSIVE}
    joins = {
        n for n in graph if graph[n].op == "join" and not early.isdisjoint(_nodes(graph[n].args))
    }
    products = (o for o in graph.values() if o.op in PRODUCTS and o.phase == Phase.ROUND)
    if (early | joins).isdisjoint(arg for product in products for arg in _nodes(product.args)):
        later = (time for time in times.values() if time[0::2] == first[0::2] and time > first)
        times |= dict.fromkeys(early, min(later, default=first))
    return times


def _nodes(args: Sequence[Value]) -> list[int]:
    return [part.node for value in args for part in value]


def _with_columns(value: Value) -> list[tuple[Part, int]]:
    columns = itertools.accumulate((part.width for part in value), initial=0)
    return list(zip(value, columns, strict=False))
