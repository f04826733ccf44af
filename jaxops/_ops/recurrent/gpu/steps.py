"""A schedule as the Python functions on tiles that the kernels call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax import Array

from jaxops._cell.graph import Node, Part, Value, ancestors, whole, width
from jaxops._ops.recurrent.gpu.blocks import Blocked
from jaxops._ops.recurrent.gpu.functions import FUNCTIONS, rough_logistic
from jaxops._ops.recurrent.gpu.schedule import BackwardSchedule, ForwardSchedule, Stream, tiles_of
from pallas_kernels.recurrent.steps import BackwardStep, ForwardStep, Full, Stack, Tiles


def forward_step(
    blocked: Blocked, schedule: ForwardSchedule, saved: Sequence[Stream]
) -> ForwardStep:
    step, nodes = blocked.step, blocked.step.nodes

    def begin(full: Full, vectors: Tiles, carry: Tiles) -> _Evaluator:
        tiles = _Evaluator(blocked, nodes, full, schedule.rounded)
        tiles.set_nodes(schedule.vectors, vectors)
        tiles.set_leaves("carry", step.carry, carry)
        return tiles

    def operand(full: Full, vectors: Tiles, carry: Tiles, ahead: Tiles) -> Array:
        tiles = begin(full, vectors, carry)
        tiles.set_nodes(schedule.ahead, ahead)
        return tiles.get([nodes[schedule.product].args])[0]

    def start(full: Full, vectors: Tiles, carry: Tiles, inputs: Tiles) -> Any:
        tiles = begin(full, vectors, carry)
        tiles.set_nodes(schedule.inputs, inputs)

        def finish(product: Tiles) -> list[Tiles]:
            tiles.set_nodes([schedule.product], product)
            return list(map(tiles.get, (step.carry, step.outputs, [s.value for s in saved])))

        return tiles.get([tuple(schedule.early)]), finish

    outputs = _stacks(blocked, map(Stream, step.outputs, step.output_dtypes))
    return ForwardStep(operand, start, outputs, _stacks(blocked, saved), schedule.tiles)


def backward_step(blocked: Blocked, schedule: BackwardSchedule) -> BackwardStep:
    graph, pending = schedule.graph, tuple(schedule.pending)
    first, second = ([stream.value for stream in half] for half in schedule.stacks)

    def start(full: Full, vectors: Tiles, inputs: Tiles) -> Any:
        tiles = _Evaluator(blocked, graph.nodes, full, {})
        tiles.set_nodes([*schedule.vectors, *schedule.inputs], [*vectors, *inputs])

        def finish(d_carry: Tiles) -> list[Tiles]:
            tiles.set_leaves("d_carry", graph.d_carry, d_carry)
            return list(map(tiles.get, (first, schedule.totals[0], [pending])))

        return tiles.get([tuple(schedule.slopes)]), finish

    def close(full: Full, vectors: Tiles, kept: Tiles, product: Array) -> list[Tiles]:
        tiles = _Evaluator(blocked, graph.nodes, full, {})
        tiles.set_nodes([*schedule.vectors, schedule.product], [*vectors, product])
        tiles.known.update(zip(pending, kept, strict=True))
        return list(map(tiles.get, (graph.d_carry, second, schedule.totals[1])))

    stacks = [_stacks(blocked, half) for half in schedule.stacks]
    totals = [[width(value) // blocked.hidden for value in half] for half in schedule.totals]
    return BackwardStep(start, close, stacks, totals, len(pending), schedule.tiles)


def _stacks(blocked: Blocked, streams: Iterable[Stream]) -> list[Stack]:
    return [Stack(width(s.value) // blocked.hidden, s.dtype, s.is_multiplied) for s in streams]


class _Evaluator:
    """`evaluate.evaluate`, where a node is a few tiles, which cannot be sliced or joined."""

    def __init__(
        self, blocked: Blocked, nodes: Sequence[Node], full: Full, rounded: Mapping[Part, Any]
    ) -> None:
        self.nodes, self.hidden, self.full, self.rounded = nodes, blocked.hidden, full, rounded
        rough = {"logistic": rough_logistic} if blocked.step.rough_logistic else {}
        self.functions = {**FUNCTIONS, **rough}
        self.known: dict[Part, Array] = {}

    def set_nodes(self, numbers: Iterable[int], tiles: Tiles) -> None:
        """Tiles beyond the nodes' own are the kernel's padding."""
        parts = tiles_of((whole(self.nodes, n) for n in numbers), self.hidden)
        for part, tile in zip(parts, tiles[: len(parts)], strict=True):
            dtype = self.rounded.get(part, tile.dtype)
            self.known[part] = tile.astype(dtype).astype(tile.dtype)

    def set_leaves(self, op: str, like: Sequence[Value], tiles: Tiles) -> None:
        """There are tiles for every value of `like`, even if the graph has no node for it."""
        for n, node in enumerate(self.nodes):
            if node.op == op:
                self.set_nodes([n], tiles[sum(map(width, like[: node.param])) // self.hidden :])

    def get(self, values: Sequence[Value]) -> list[Array]:
        for n in ancestors(self.nodes, values, known={part.node for part in self.known}):
            op, _, args, number = self.nodes[n]
            operands = [self.known[part] for part in args]
            tile = self.full(number) if op == "literal" else self.functions[op](*operands)
            self.set_nodes([n], [tile])
        return [self.known[part] for part in tiles_of(values, self.hidden)]
