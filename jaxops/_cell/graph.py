"""One step of one sequence, with its gradients, as a graph of operations on vectors.

Every implementation of the time loop runs this graph, so none of them knows a cell. All values are
floats of one type, float32 or wider. A boolean is 0 or 1. Slices and joins cost nothing: they are
only ways to refer to the columns of other nodes.

| `op` | `args` | `param` |
|---|---|---|
| `carry`, `input`, `vector` | | Which one. The carry is the old one, after any reset. |
| `d_carry`, `d_output` | | Which one. They are the gradients of the new carry and outputs. |
| `saved` | | Which one. See `passes.py`. |
| `literal` | | The number in every column |
| A key of `evaluate.ELEMENTWISE` | As wide as the node | |
| `broadcast` | One, of width 1 | |
| `reduce_sum`, `reduce_max`, `reduce_min` | One. The node has width 1. | |
| `product` | Joined, they multiply a matrix | Which matrix. Each has just one such node. |
| `transposed_product` | Joined, they multiply its transpose | Which matrix |
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

PRODUCTS = "product", "transposed_product"


class Part(NamedTuple):
    """Consecutive columns of a node."""

    node: int
    start: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.width


Value = tuple[Part, ...]  # Joined along the features.


class Node(NamedTuple):
    """An operation. Its arguments are earlier nodes."""

    op: str
    width: int
    args: Value = ()
    param: Any = None


class Step(NamedTuple):
    """A step and its backward pass, in one graph.

    A product either reads only `input` nodes, and so can run for many steps at a time, or depends
    on the carry. The transpose of the first kind leads only to `d_inputs`.
    """

    nodes: tuple[Node, ...]
    carry: tuple[Value, ...]  # The new one, already rounded to its type.
    outputs: tuple[Value, ...]
    d_carry: tuple[Value, ...]  # The gradient of the old one.
    d_inputs: tuple[Value, ...]
    d_vectors: tuple[Value, ...]  # This step's term.
    d_products: tuple[Value, ...]  # The gradient of each product's result.
    precisions: tuple[Any, ...]  # Of each product.
    matrix_dtypes: tuple[Any, ...]
    output_dtypes: tuple[Any, ...]  # Floats, also for booleans.
    dtype: Any  # To compute in: float32, or float64 if the cell holds that.
    # Whether `logistic` may be computed from `tanh`, which loses the digits of a result near 0.
    rough_logistic: bool = False

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        products = (self.nodes[self.product(k)] for k in range(len(self.d_products)))
        return [(width(node.args), node.width) for node in products]

    def with_inputs(self, moved: Sequence[bool]) -> "Step":
        """The step in which these vectors differ between sequences, and are the last inputs."""
        kinds = {"input": list(self.d_inputs), "vector": []}
        places = []
        for is_moved, gradient in zip(moved, self.d_vectors, strict=True):
            op = "input" if is_moved else "vector"
            places.append({"op": op, "param": len(kinds[op])})
            kinds[op].append(gradient)
        nodes = (n._replace(**places[n.param]) if n.op == "vector" else n for n in self.nodes)
        d_inputs, d_vectors = map(tuple, kinds.values())
        return self._replace(nodes=tuple(nodes), d_inputs=d_inputs, d_vectors=d_vectors)

    def product(self, index: int) -> int:
        """The node that multiplies by this matrix."""
        nodes = enumerate(self.nodes)
        return next(n for n, node in nodes if (node.op, node.param) == ("product", index))

    def is_recurrent(self, index: int) -> bool:
        """Whether the product with this matrix depends on the carry."""
        operand = self.nodes[self.product(index)].args
        return any(self.nodes[part.node].op != "input" for part in operand)


class Operands(NamedTuple):
    """What a time loop reads, on one device. No axis is empty, and all but the flags are floats.

    A step that is not `live` leaves the carry alone and outputs zeros. Its inputs and cotangents
    may be NaN, and so may what the step would compute from zeros. Where `clear` is set, which is
    only at live steps, the step starts from `reset_carry`. The gradients have this record too.
    """

    matrices: Sequence[Any]  # [K, N]. A product first rounds its operand to the matrix's type.
    vectors: Sequence[Any]  # [W]
    carry: Sequence[Any]  # [B, W]
    reset_carry: Sequence[Any] | None  # [W]. None is zeros, and is all there is without `clear`.
    inputs: Sequence[Any]  # [T, B, W]. There is at least one, even if the step has none.
    live: Array | None  # [T, B]. None is all true.
    clear: Array | None  # [T, B]. None is all false.
    # The columns that each matrix was joined from, or None. If a loop reads these instead, XLA
    # drops the join, which it would repeat at every step of a caller's scan. They have no gradient.
    blocks: Sequence[Sequence[Any]] | None = None

    def as_gradients(self, gradients: "Operands") -> "Operands":
        """`gradients` in the types of these operands, with none for the flags."""
        floats = self._replace(live=None, clear=None)
        return jax.tree.map(
            lambda d, x: d if d is None else d.astype(x.dtype),
            gradients._replace(live=None, clear=None),
            floats,
            is_leaf=lambda d: d is None,
        )


@jax.tree_util.register_static
class Wanted(NamedTuple):
    """Which gradients a backward pass must give, beside those of `carry` and `reset_carry`."""

    matrices: tuple[bool, ...]
    vectors: tuple[bool, ...]
    inputs: tuple[bool, ...]


def width(value: Value) -> int:
    return sum(part.width for part in value)


def whole(nodes: Sequence[Node], n: int) -> Value:
    return (Part(n, 0, nodes[n].width),)


def leaves(nodes: Sequence[Node], op: str, arrays: Sequence[Any]) -> dict[int, Any]:
    """The arrays by their nodes, which have this operation."""
    return {n: arrays[node.param] for n, node in enumerate(nodes) if node.op == op}


def ancestors(
    nodes: Sequence[Node], values: Iterable[Value | None], *, known: Collection[int] = ()
) -> list[int]:
    """The nodes to compute for these values, in order, given the `known` ones."""
    needed = {part.node for value in values for part in value or ()}
    for n in reversed(range(len(nodes))):
        if n in needed and n not in known:
            needed.update(part.node for part in nodes[n].args)
    return sorted(needed.difference(known))


def descendants(
    nodes: Sequence[Node], ops: Collection[str] = (), *, of: Iterable[int] = ()
) -> set[int]:
    """The nodes with one of these `ops`, those in `of`, and all that depend on either."""
    found = set(of)
    for n, node in enumerate(nodes):
        if node.op in ops or any(part.node in found for part in node.args):
            found.add(n)
    return found
