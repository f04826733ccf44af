"""Name a cell's equations, for the tuning table."""

import collections
import hashlib
from collections.abc import Sequence

from jaxops._cell.graph import Value
from jaxops._ops.recurrent.gpu.blocks import Blocked
from jaxops._ops.recurrent.gpu.schedule import tiles_of

_ORDERED = "carry", "d_carry", "d_output"  # Leaves whose place matters.


def fingerprint(blocked: Blocked) -> str:
    """A hash of the step and its gradients, which is the same however they are written.

    It ignores sizes, the values of literals, roundings, the order within sums and products, and how
    the gates' weights are arranged in arrays. So Flax's LSTM has the fingerprint of ours.
    """
    step, hidden, matrix, _ = blocked
    names: list[str] = []
    terms: dict[tuple[int, str], collections.Counter[str]] = {}  # Of each sum and product.

    def tiles(values: Sequence[Value]) -> list[str]:
        return [
            _digest(names[n], start // hidden) if step.nodes[n].op in _ORDERED else names[n]
            for n, start, _ in tiles_of(values, hidden)
        ]

    for n, (op, _, args, param) in enumerate(step.nodes):
        if op.startswith("to_"):
            names.append(tiles([args])[0])
        elif op in ("add", "mul"):
            own = terms[n, op] = collections.Counter()
            for part in args:
                own.update(terms.get((part.node, op)) or tiles([(part,)])[:1])
            names.append(_digest(op, sorted(own.items())))
        elif op.endswith("product"):
            names.append(_digest(op, sorted(tiles([args])) if param == matrix else None))
        else:
            names.append(_digest(op, param if op in _ORDERED else None, tiles([args])))
    in_order = map(tiles, (step.carry, step.outputs, step.d_carry))
    any_order = (sorted(tiles(values)) for values in (step.d_products, step.d_vectors))
    d_inputs = sorted({names[part.node] for value in step.d_inputs for part in value})
    return _digest(*in_order, *any_order, d_inputs, sorted(map(str, step.matrix_dtypes)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
