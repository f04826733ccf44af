"""Builds the graph. A JAX array is an array of the same shape, of references to nodes' columns.

So NumPy does every reshape, slice, join and broadcast, on the references. Only arithmetic adds
nodes: one for each stretch in which all of its operands read consecutive columns, or a single one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxops._cell.graph import Node, Part, Value

Refs = NDArray[np.int64]  # The node in the high half, and the column in the low half.

_SHIFT = 32
_IDENTITIES = {"add": 0, "mul": 1}
MAX_STRETCHES = 64  # For one operation. More would be no faster than XLA.


class UnsupportedError(Exception):
    """The graph cannot express something. The message is a noun phrase."""


class Builder:
    """Equal nodes are added only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Any, int] = {}

    def add(self, op: str, width: int, args: Value = (), param: Any = None) -> int:
        key = op, width, args, repr(param)
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.nodes.append(Node(op, width, args, param))
        return self._numbers[key]

    def widen(self, node: int, columns: int) -> Refs:
        """More columns for a product."""
        width = self.nodes[node].width
        self.nodes[node] = self.nodes[node]._replace(width=width + columns)
        return self.refs(node)[width:]

    def refs(self, node: int) -> Refs:
        return (node << _SHIFT) + np.arange(self.nodes[node].width, dtype=np.int64)

    def leaf(self, op: str, index: int, shape: Sequence[int]) -> Refs:
        return self.refs(self.add(op, int(np.prod(shape)), param=index)).reshape(shape)

    def literal(self, number: Any, shape: Sequence[int] = ()) -> Refs:
        return np.broadcast_to(self.refs(self.add("literal", 1, param=float(number)))[0], shape)

    def is_from(self, op: str, refs: Refs) -> NDArray[np.bool_]:
        """For each reference, whether its node has this operation."""
        return np.isin(refs >> _SHIFT, [n for n, node in enumerate(self.nodes) if node.op == op])

    def numbers(self, literals: Refs) -> list[float]:
        return [self.nodes[node].param for node in literals.ravel() >> _SHIFT]

    def is_zero(self, refs: Refs) -> bool:
        return bool(np.all(refs == self.literal(0)))

    def value(self, refs: Refs) -> Value:
        """The flattened array."""
        return tuple(self._part(stretch) for [stretch] in _stretches([refs.ravel()]))

    def map(self, op: str, *operands: Refs) -> Refs:
        """An elementwise operation, which broadcasts."""
        arrays = np.broadcast_arrays(*operands)
        results = [self._map(op, args) for args in _stretches([a.ravel() for a in arrays])]
        return np.concatenate(results).reshape(arrays[0].shape)

    def reduce(self, op: str, refs: Refs, axes: Sequence[int]) -> Refs:
        """A reduction, named by its elementwise operation: `add`, `max` or `min`."""
        kept = [axis for axis in range(refs.ndim) if axis not in axes]
        shape = [refs.shape[axis] for axis in kept]
        rows = refs.transpose(*kept, *sorted(axes)).reshape(int(np.prod(shape)), -1)
        is_across_rows = refs.ndim - 1 in kept or rows.shape[1] == 1
        if rows.shape[is_across_rows] > MAX_STRETCHES:
            raise UnsupportedError(f"over more than {MAX_STRETCHES} rows")
        combine = functools.partial(self.map, op)
        if is_across_rows:
            return functools.reduce(combine, rows.T).reshape(shape)

        def reduce_part(part: Part) -> Refs:
            return self.refs(self.add("reduce_sum" if op == "add" else f"reduce_{op}", 1, (part,)))

        totals = [functools.reduce(combine, map(reduce_part, self.value(row))) for row in rows]
        return np.concatenate(totals).reshape(shape)

    def _map(self, op: str, args: Sequence[Refs]) -> Refs:
        width = len(args[0])
        if op in _IDENTITIES:
            for this, other in args, args[::-1]:
                if this[0] == self.literal(_IDENTITIES[op]):
                    return other
        if all(arg[0] == arg[-1] for arg in args):  # Broadcast the result instead.
            args = [arg[:1] for arg in args]
        parts = tuple(map(self._part, args))
        if op == "eq" and (order := self._as_order(*parts) or self._as_order(*parts[::-1])):
            op, parts = "le", order
        return np.broadcast_to(self.refs(self.add(op, len(args[0]), parts)), width)

    def _as_order(self, x: Part, extreme: Part) -> Value | None:
        """`x == max(x, y)` as `y <= x`, which still holds if a recomputed x rounds differently."""
        node = self.nodes[extreme.node]
        pair = [Part(arg.node, arg.start + extreme.start, x.width) for arg in node.args]
        if node.op not in ("max", "min") or x not in pair:
            return None
        y = pair[1 - pair.index(x)]
        return (y, x) if node.op == "max" else (x, y)

    def _part(self, stretch: Refs) -> Part:
        node, start = divmod(int(stretch[0]), 1 << _SHIFT)
        width = len(stretch)
        if width == 1 or stretch[0] != stretch[1]:
            return Part(node, start, width)
        if self.nodes[node].op == "literal":
            return Part(self.add("literal", width, param=self.nodes[node].param), 0, width)
        return Part(self.add("broadcast", width, (Part(node, start, 1),)), 0, width)


def _stretches(arrays: Sequence[Refs]) -> Iterator[list[Refs]]:
    """Cut the arrays alike, so that each stretch of each either counts up or repeats."""
    steps = np.diff(np.stack(arrays))
    jumps = ((steps < 0) | (steps > 1)).any(axis=0)
    turns = np.concatenate([[False], (steps[:, 1:] != steps[:, :-1]).any(axis=0)])[: len(jumps)]
    starts = [0]
    for link in np.flatnonzero(jumps | turns):
        if jumps[link] or starts[-1] != link:  # A stretch's first link sets its kind.
            starts.append(int(link) + 1)
    if len(starts) > MAX_STRETCHES:
        raise UnsupportedError(f"on features that are split into more than {MAX_STRETCHES} slices")
    for start, stop in itertools.pairwise([*starts, len(arrays[0])]):
        yield [array[start:stop] for array in arrays]
