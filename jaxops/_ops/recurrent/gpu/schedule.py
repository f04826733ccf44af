"""Which tiles each loop of a blocked step reads, keeps and writes. A `Part` names a tile."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxops._cell import passes
from jaxops._cell.evaluate import COMPARISONS
from jaxops._cell.graph import Node, Part, Step, Value, Wanted, ancestors, descendants, whole
from jaxops._cell.passes import Backward
from jaxops._ops.recurrent import around
from jaxops._ops.recurrent.gpu.blocks import Blocked, depends_on

_JUMPS = *COMPARISONS, "sign", "round"
# These do not saturate, so the rounding of a large argument would show in full.
_SENSITIVE = "exp", "exp2", "expm1", "sin", "cos"


class Stream(NamedTuple):
    """An array that a loop writes at each step."""

    value: Value
    dtype: Any
    is_multiplied: bool = False  # Whether it is there only for matrix products.


class ForwardSchedule(NamedTuple):
    """The lists of integers are nodes."""

    vectors: list[int]
    inputs: list[int]  # And their products.
    ahead: list[int]  # Those that the recurrent product's operand needs.
    product: int
    early: list[Part]  # What the product's readers need besides.
    rounded: Mapping[Part, Any]  # To these types, as soon as they are computed.
    tiles: int  # In registers at once.


class BackwardSchedule(NamedTuple):
    """The pairs are for what comes before the recurrent product's transpose, and after it."""

    graph: Backward
    vectors: list[int]
    inputs: list[int]  # And what was saved, and the outputs' gradients.
    product: int
    slopes: list[Part]  # What the product's operand needs beside the carry's gradient.
    pending: list[Part]  # What the second half needs of the first.
    stacks: tuple[list[Stream], list[Stream]]
    totals: tuple[list[Value], list[Value]]
    tiles: int


def everything(step: Step) -> Wanted:
    counts = len(step.d_products), len(step.d_vectors), max(len(step.d_inputs), 1)
    return Wanted(*((True,) * count for count in counts))


def tiles_of(values: Iterable[Value], hidden: int) -> list[Part]:
    parts = (part for value in values for part in value)
    return [Part(p.node, first, hidden) for p in parts for first in range(p.start, p.stop, hidden)]


def forward(blocked: Blocked, saved: Value) -> ForwardSchedule:
    step, hidden, matrix, _ = blocked
    nodes, product = step.nodes, step.product(matrix)
    results, operand = [*step.carry, *step.outputs, saved], nodes[product].args
    hoisted = [n for n, node in enumerate(nodes) if node.op == "product" and n != product]

    def streams(values: list[Value], known: list[int]) -> list[int]:
        computed = ancestors(nodes, values, known=[*hoisted, *known])
        read = {p.node for value in [*values, *(nodes[n].args for n in computed)] for p in value}
        return sorted(n for n in read if n in hoisted or nodes[n].op == "input")

    vectors = _with_ops(nodes, ancestors(nodes, [*results, operand]), "vector")
    inputs, ahead = streams(results, [product]), streams([operand], [])
    late = descendants(nodes, of=[product])
    early = _frontier(nodes, [*step.carry, *step.outputs], late, [product])
    held = [*step.carry, *(whole(nodes, n) for n in (*vectors, *ahead))]
    early = [part for part in early if nodes[part.node].op != "carry"]
    tiles = len(tiles_of(held, hidden)) + len(early)
    return ForwardSchedule(vectors, inputs, ahead, product, early, _rounded(blocked) or {}, tiles)


@functools.lru_cache(maxsize=64)
def backward(blocked: Blocked, wanted: Wanted) -> BackwardSchedule:
    step, hidden, matrix, _ = blocked
    graph = _graph(step, wanted)
    nodes, product = graph.nodes, transposed_product(graph.nodes, graph.d_carry, matrix)
    assert product is not None
    closing, operand = descendants(nodes, of=[product]), nodes[product].args
    multiplied = {*graph.operands, *(n.args for n in nodes if n.op == "transposed_product")}
    types = [(operand, step.matrix_dtypes[matrix]), *around.to_stack(step, graph).items()]
    streams = [Stream(value, dtype, value in multiplied) for value, dtype in dict.fromkeys(types)]
    summed = [value for value in dict.fromkeys(graph.d_vectors) if value]

    def is_late(value: Value) -> bool:
        return any(part.node in closing for part in value)

    stacks = tuple([s for s in streams if is_late(s.value) == late] for late in (False, True))
    totals = tuple([value for value in summed if is_late(value) == late] for late in (False, True))
    results = [*graph.d_carry, *(stream.value for stream in streams), *summed]
    needed, waiting = ancestors(nodes, results), descendants(nodes, ["d_carry"])
    vectors = _with_ops(nodes, needed, "vector")
    late = [*graph.d_carry, *(stream.value for stream in stacks[1]), *totals[1]]
    pending = _frontier(nodes, late, closing, [product])
    held = [*graph.d_carry, *summed, *(whole(nodes, n) for n in vectors)]
    early = _frontier(nodes, results, waiting)
    return BackwardSchedule(
        graph,
        vectors,
        inputs=_with_ops(nodes, needed, "saved", "input", "d_output"),
        product=product,
        slopes=_frontier(nodes, [operand], waiting),
        pending=pending,
        stacks=(stacks[0], stacks[1]),
        totals=(totals[0], totals[1]),
        tiles=len(tiles_of(held, hidden)) + len(pending) + len(early),
    )


def saved_streams(
    blocked: Blocked, schedule: BackwardSchedule, carry_dtypes: Sequence[Any]
) -> list[Stream]:
    """What the forward loop keeps for this backward loop."""
    step, graph = blocked.step, schedule.graph
    rounded = _rounded(blocked)

    def stream(k: int, part: Part) -> Stream:
        node, dtype = step.nodes[part.node], _narrow_type(blocked, part.node)
        if node.op == "carry":
            dtype = carry_dtypes[node.param]
        elif rounded is not None and not set(tiles_of([(part,)], blocked.hidden)) <= set(rounded):
            dtype = step.dtype
        return Stream((part,), dtype, k not in schedule.inputs)

    return [stream(k, part) for k, part in enumerate(graph.saved)]


def transposed_product(nodes: Sequence[Node], d_carry: Sequence[Value], matrix: int) -> int | None:
    found = _with_ops(nodes, ancestors(nodes, d_carry), "transposed_product")
    return next((n for n in found if nodes[n].param == matrix), None)


def _graph(step: Step, wanted: Wanted) -> Backward:
    """With a lag, XLA would have to shift the operand in another pass over memory."""
    return passes.backward(step, wanted, lag=False, early=True)


def _rounded(blocked: Blocked) -> dict[Part, Any] | None:
    """The backward pass starts from rounded values, and must take the same side of every jump.

    So if the step has any jump, the forward pass goes on from those values too, even in inference.
    """
    step = blocked.step
    if not any(node.op in _JUMPS for node in step.nodes):
        return None
    saved = tiles_of([_graph(step, everything(step)).saved], blocked.hidden)
    return {part: _narrow_type(blocked, part.node) for part in saved}


def _narrow_type(blocked: Blocked, n: int) -> Any:
    """A product may be kept in its matrix's type, also with terms added that lack the carry."""
    step, node = blocked.step, blocked.step.nodes[n]
    if any(other.op in _SENSITIVE for other in step.nodes):
        return step.dtype
    if node.op == "product":
        return step.matrix_dtypes[node.param]
    others = tuple(part for part in node.args if part.node != step.product(blocked.matrix))
    is_gate = node.op == "add" and len(others) == 1 and not depends_on(step.nodes, others, "carry")
    return step.matrix_dtypes[blocked.matrix] if is_gate else step.dtype


def _with_ops(nodes: Sequence[Node], among: Iterable[int], *ops: str) -> list[int]:
    return [n for n in among if nodes[n].op in ops]


def _frontier(
    nodes: Sequence[Node], values: Sequence[Value], late: Collection[int], given: Sequence[int] = ()
) -> list[Part]:
    """The tiles, but for constants, that `values` need of the nodes that are not `late`."""
    known = [n for n in range(len(nodes)) if n not in late or n in given]
    reads = [*values, *(nodes[n].args for n in ancestors(nodes, values, known=known))]
    parts = (p for value in reads for p in value if p.node not in late)
    return list(dict.fromkeys(p for p in parts if nodes[p.node].op not in ("literal", "vector")))
