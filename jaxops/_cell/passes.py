"""Cut a step into a forward and a backward pass, with as few numbers saved between them as can be.

The backward pass may recompute anything but a product, so what to save is a minimum cut between the
products and the old carry on one side, and what the gradients read on the other.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxops._cell.graph import Node, Part, Step, Value, Wanted, ancestors, descendants, width
from jaxops._cell.min_cut import min_cut


class Backward(NamedTuple):
    """A backward step, from `saved` nodes, inputs, vectors and cotangents. None is not wanted.

    The gradient of matrix k sums the outer products of `operands[k]` and `d_products[k]`. If
    `lags[k]` is not None, the product's operand is that leaf of the old carry, which was not saved.
    `operands[k]` is then the leaf's *new* value, and belongs with the next live step.
    """

    saved: Value  # What the forward step must keep of its nodes. Part k is the `saved` node k here.
    nodes: tuple[Node, ...]  # Some are unused: see `graph.ancestors`.
    d_carry: tuple[Value, ...]
    d_inputs: tuple[Value | None, ...]
    d_vectors: tuple[Value | None, ...]
    d_products: tuple[Value | None, ...]
    operands: tuple[Value | None, ...]
    lags: tuple[int | None, ...]


@functools.lru_cache(maxsize=256)
def backward(step: Step, wanted: Wanted, *, lag: bool = True, early: bool = False) -> Backward:
    """The backward pass for the `wanted` gradients.

    Args:
        step: The whole step.
        wanted: The gradients to give.
        lag: Whether `lags` may be used, if that saves fewer numbers.
        early: Among equal cuts, take the one that recomputes the most instead of the least.
    """
    d_inputs = _where(wanted.inputs, step.d_inputs) if step.d_inputs else (None,)
    d_vectors = _where(wanted.vectors, step.d_vectors)
    d_products = _where(wanted.matrices, step.d_products)
    gradients = step.d_carry, d_inputs, d_vectors, d_products
    operands = [step.nodes[step.product(k)].args for k in range(len(d_products))]
    operands = _where(wanted.matrices, operands)

    def cut(lags: tuple[int | None, ...]) -> Backward:
        lagged = (v if n is None else step.carry[n] for v, n in zip(operands, lags, strict=True))
        results = *gradients, tuple(lagged)
        saved = _choose_saved(step.nodes, [v for values in results for v in values if v], early)
        nodes, results = _read_saved(step.nodes, results, saved)
        return Backward(saved, nodes, *results, lags=lags)

    choices: list[tuple[int | None, ...]] = [(None,) * len(operands)]
    if lag:
        choices.append(tuple(_carry_leaf(step.nodes, v) if v else None for v in operands))
    return min(map(cut, dict.fromkeys(choices)), key=lambda result: width(result.saved))


def _where(flags: Iterable[bool], values: Iterable[Value]) -> tuple[Value | None, ...]:
    return tuple(value if flag else None for flag, value in zip(flags, values, strict=True))


def _carry_leaf(nodes: Sequence[Node], value: Value) -> int | None:
    """Which leaf of the old carry `value` is, if it is a whole one."""
    node = nodes[value[0].node]
    return node.param if node.op == "carry" and value == ((value[0].node, 0, node.width),) else None


def _choose_saved(nodes: Sequence[Node], results: list[Value], early: bool) -> Value:
    needed = ancestors(nodes, results)
    after_cotangents = descendants(nodes, ("d_carry", "d_output"))
    lost = descendants(nodes, ("carry", "product")) - after_cotangents
    reads = [part for n in needed if n in after_cotangents for part in nodes[n].args]
    reads += [part for value in results for part in value]
    searched = _searched(nodes, needed)
    reads += searched

    # The cut may pass through a node, wherever a reader starts or stops.
    edges_of = {n: {0, nodes[n].width} for n in needed if n in lost}
    for part in reads + [part for n in edges_of for part in nodes[n].args]:
        edges_of.get(part.node, set()).update((part.start, part.stop))
    pieces = {
        n: [Part(n, a, b - a) for a, b in itertools.pairwise(sorted(edges))]
        for n, edges in edges_of.items()
    }

    def within(parts: Iterable[Part]) -> list[Part]:
        return [p for a in parts for p in pieces.get(a.node, ()) if a.start <= p.start < a.stop]

    sources = [p for n in pieces if nodes[n].op in ("carry", "product") for p in pieces[n]]
    sources += within(searched)
    edges = [(a, b) for n in pieces for a in within(nodes[n].args) for b in pieces[n]]
    edges = [(a, b) for a, b in edges if b not in sources]
    costs = {piece: piece.width for n in pieces for piece in pieces[n]}
    saved: list[Part] = []
    for part in sorted(min_cut(costs, edges, sources, within(reads), near_sources=early)):
        if saved and (saved[-1].node, saved[-1].stop) == (part.node, part.start):
            part = Part(part.node, saved[-1].start, saved.pop().width + part.width)
        saved.append(part)
    return tuple(saved)


def _searched(nodes: Sequence[Node], needed: list[int]) -> list[Part]:
    """What an `eq` searches for its own extreme. Recomputed twice, it might round in two ways."""
    compared = [nodes[part.node] for n in needed if nodes[n].op == "eq" for part in nodes[n].args]
    compared = [nodes[node.args[0].node] if node.op == "broadcast" else node for node in compared]
    found = []
    while compared:  # The extreme of several parts is the `max` or `min` of each one's.
        node = compared.pop()
        if node.op in ("reduce_max", "reduce_min"):
            found += node.args
        elif node.op in ("max", "min") and node.width == 1:
            compared += [nodes[part.node] for part in node.args]
    return found


def _read_saved(
    nodes: Sequence[Node], results: Sequence[Sequence[Value | None]], saved: Value
) -> tuple[tuple[Node, ...], list[tuple]]:
    """The graph with the `saved` nodes in front, and read wherever they serve."""

    def move(part: Part) -> Part:
        for k, kept in enumerate(saved):
            if kept.node == part.node and kept.start <= part.start and part.stop <= kept.stop:
                return Part(k, part.start - kept.start, part.width)
        return part._replace(node=part.node + len(saved))

    leaves = [Node("saved", part.width, param=k) for k, part in enumerate(saved)]
    moved = [node._replace(args=tuple(map(move, node.args))) for node in nodes]
    return (*leaves, *moved), [tuple(v and tuple(map(move, v)) for v in vs) for vs in results]
