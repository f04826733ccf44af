"""The inputs of ONNX's `LSTM` operator: directions first, two biases, and other orders."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import hidden_size
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import LSTMWeights, reorder_gates
from jaxops.convert._reading import lstm_weights, weight
from jaxops.convert._writing import only_layer

_GATES, _PEEPHOLES = "iofg", "iof"


def from_onnx(w: Any, r: Any, b: Any = None, p: Any = None) -> Layers:
    """The one layer of an ONNX `LSTM` node, which has D = 1 or 2 directions.

    The node's attributes are not weights: run `direction="reverse"` with `reverse=True`.

    Args:
        w: The input W [D, 4H, I].
        r: The input R [D, 4H, H].
        b: The input B [D, 8H], whose halves are added, or None for zeros.
        p: The peepholes P [D, 3H], or None.

    >>> ((forward, backward),) = jaxops.convert.from_onnx(jnp.ones((2, 8, 3)), jnp.ones((2, 8, 2)))
    >>> backward.kernel.shape
    (3, 8)
    """
    w, r = weight("w", w, ["D", "4H", "I"]), weight("r", r, ["D", "4H", "H"])
    directions, _, hidden = r.shape
    if directions not in (1, 2) or len(w) != directions:
        raise ValueError(
            f"w and r must both have 1 direction or both 2, got shapes {w.shape} and {r.shape}"
        )
    layer = [
        lstm_weights((f"w[{d}]", w[d]), (f"r[{d}]", r[d]), gates_first=True)
        for d in range(directions)
    ]
    if b is not None:
        b = check.shaped("b", weight("b", b, ["D", "8H"]), (directions, 8 * hidden), "[D, 8H]")
    if p is not None:
        p = check.shaped("p", weight("p", p, ["D", "3H"]), (directions, 3 * hidden), "[D, 3H]")

    def complete(d: int) -> LSTMWeights:
        kernel, recurrent_kernel, bias, _ = layer[d]
        if b is not None:
            bias = jnp.add(*jnp.split(b[d], 2))
        ordered = (reorder_gates(a, _GATES, "ifgo") for a in (kernel, recurrent_kernel, bias))
        peephole = None if p is None else reorder_gates(p[d], _PEEPHOLES, "ifo").reshape(3, hidden)
        return LSTMWeights(*ordered, peephole=peephole)

    return check_layers([[complete(d) for d in range(directions)]])


def to_onnx(layers: LayersLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The inputs `(W, R, B, P)` of an ONNX `LSTM` node. P is None if there are no peepholes.

    Args:
        layers: One layer, as for `stacked_lstm`. A stack is a node for each.

    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2, peephole=True),)]
    >>> [array.shape for array in jaxops.convert.to_onnx(layers)]
    [(1, 8, 3), (1, 8, 2), (1, 16), (1, 6)]
    """
    layer = only_layer(check_layers(layers), "an ONNX node")
    sizes = [hidden_size(weights) for weights in layer]
    if sizes[0] != sizes[-1]:
        raise ValueError(f"both directions must have one hidden size for ONNX, got {sizes}")

    def stacked(*arrays: Array) -> np.ndarray:
        return np.array([reorder_gates(array, "ifgo", _GATES).T for array in arrays])

    w, r, b = map(stacked, *(weights[:3] for weights in layer))
    b = np.concatenate([b, np.zeros_like(b)], axis=1)
    if all(weights.peephole is None for weights in layer):
        return w, r, b, None
    p = np.zeros((len(layer), 3 * sizes[0]), w.dtype)
    for d, weights in enumerate(layer):
        if weights.peephole is not None:
            p[d] = reorder_gates(weights.peephole.ravel(), "ifo", _PEEPHOLES)
    return w, r, b, p
