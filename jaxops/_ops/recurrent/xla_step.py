"""One step of a batch on XLA, with one `tanh` for all the gates. On a CPU that is much faster."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._cell.evaluate import evaluate, read
from jaxops._cell.graph import Node, Operands, Step, Value, ancestors, leaves, whole
from jaxops._ops.recurrent import around

# Each of these functions is s * tanh(s * x) + (1 - s), for this s.
_TANH_SCALES = {"logistic": 0.5, "tanh": 1.0}


def evaluate_step(
    step: Step,
    nodes: Sequence[Node],
    values: Sequence[Value],
    operands: Operands,
    known: dict[int, Array],
    like: Array,
) -> dict[int, Array]:
    """`known`, with the nodes that `values` need. All have the rows of `like`."""
    vectors = [lax.broadcast(vector, like.shape[:1]) for vector in operands.vectors]
    known = {n: a.astype(step.dtype) for n, a in (known | leaves(nodes, "vector", vectors)).items()}
    multiply = functools.partial(around.multiply, step, operands.matrices)

    def compute(value: Value) -> Array:
        evaluate(nodes, [value], known, multiply=multiply, like=like.astype(step.dtype))
        return read(value, known)

    order = ancestors(nodes, values, known=known)
    grad_of = {(nodes[n].op, nodes[n].args[1:]): n for n in order}
    for source, cuts in gates(step, nodes, order).items():
        scales = np.array([[_TANH_SCALES[nodes[n].op] for n in cuts]], step.dtype)
        scale = np.repeat(scales, [nodes[n].width for n in cuts], axis=1)
        tanh = jnp.tanh(scale * compute(whole(nodes, source)))
        activated = {source: scale * tanh + (1 - scale)}
        known |= {n: read(nodes[n].args, activated) for n in cuts}

        keys = [(f"{nodes[n].op}_grad", whole(nodes, n)) for n in cuts]
        if all(key in grad_of for key in keys):
            cotangent = compute(tuple(nodes[grad_of[key]].args[0] for key in keys))
            joined = {source: cotangent * (scale**2 * (1 - tanh) * (1 + tanh))}
            for key, n in zip(keys, cuts, strict=True):
                known[grad_of[key]] = read(nodes[n].args, joined)
    evaluate(nodes, values, known, multiply=multiply, like=like.astype(step.dtype))
    return known


def gates(step: Step, nodes: Sequence[Node], order: Sequence[int]) -> dict[int, list[int]]:
    """Each node that is cut into parts for `tanh` and `logistic`, with those nodes in order."""
    activations = sorted((nodes[n].args[0], n) for n in order if nodes[n].op in _TANH_SCALES)
    found = {}
    for source in sorted({part.node for part, _ in activations}) if step.rough_logistic else ():
        parts, cuts = zip(*(pair for pair in activations if pair[0].node == source), strict=True)
        edges = [0, *(part.stop for part in parts)]
        if len(parts) > 1 and edges == [*(part.start for part in parts), nodes[source].width]:
            found[source] = list(cuts)
    return found
