"""The inputs of ONNX's `LSTM` and `GRU`: directions first, two biases, and other orders."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import GRU, LSTM, Weights, hidden_size, kind_of
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import reorder_gates
from jaxops.convert._reading import check_form, kind_from_shape, read_weights, reordered, weight
from jaxops.convert._writing import only_layer, refuse_other_form, two_biases

_GATES, _OUR_GATES = {LSTM: "iofg", GRU: "zrn"}, {LSTM: "ifgo", GRU: "rzn"}
_PEEPHOLES = "iof"


def from_onnx(
    w: Any, r: Any, b: Any = None, p: Any = None, *, reset_after: bool | None = None
) -> Layers:
    """The one layer of an ONNX `LSTM` or `GRU` node, which has D = 1 or 2 directions.

    The node's attributes are not weights: run `direction="reverse"` with `reverse=True`.
    `from_onnx_model` reads those too. Below, G is 4H for an LSTM and 3H for a GRU.

    Args:
        w: The input W `[D, G, I]`.
        r: The input R `[D, G, H]`.
        b: The input B `[D, 2G]`, or None for zeros.
        p: An LSTM's peepholes P `[D, 3H]`, or None.
        reset_after: Required for a GRU: True if the node has `linear_before_reset=1`, and False
            if that is 0 or absent.

    >>> ((forward, backward),) = jaxops.convert.from_onnx(jnp.ones((2, 8, 3)), jnp.ones((2, 8, 2)))
    >>> backward.kernel.shape
    (3, 8)
    """
    w, r = weight("w", w, ["D", "G", "I"]), weight("r", r, ["D", "G", "H"])
    directions, gates, hidden = r.shape
    if directions not in (1, 2) or len(w) != directions:
        raise ValueError(
            f"w and r must both have 1 direction or both 2, got shapes {w.shape} and {r.shape}"
        )
    kind = kind_from_shape("r[0]", r.shape[1:], gates_first=True)
    if check_form(reset_after, kind) is None and kind is GRU:
        raise ValueError(
            "w and r are a GRU's, and do not show its form: pass reset_after=True if the node has "
            "linear_before_reset=1, and reset_after=False if that is 0 or absent"
        )
    if b is not None:
        b = check.shaped("b", weight("b", b, ["D", "2G"]), (directions, 2 * gates), "[D, 2G]")
    if p is not None:
        if kind is GRU:
            raise ValueError("p must be None: w and r are a GRU's, which has no peepholes")
        p = check.shaped("p", weight("p", p, ["D", "3H"]), (directions, 3 * hidden), "[D, 3H]")

    def read(d: int) -> Weights:
        named = [(f"w[{d}]", w[d]), (f"r[{d}]", r[d])]
        named += [] if b is None else [(f"b[{d}]", half) for half in jnp.split(b[d], 2)]
        weights = read_weights(*named, gates_first=True, reset_after=bool(reset_after))
        if p is not None:
            peephole = reorder_gates(p[d], _PEEPHOLES, "ifo").reshape(3, hidden)
            weights = weights._replace(peephole=peephole)
        return reordered(weights, _GATES[kind], _OUR_GATES[kind])

    return check_layers([[read(d) for d in range(directions)]])


def to_onnx(
    layers: LayersLike, *, reset_after: bool | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The inputs `(W, R, B, P)` of an ONNX `LSTM` or `GRU` node. P is None without peepholes.

    Give a `GRU` node `linear_before_reset=1`, which is not its default, unless `recurrent_bias` is
    None: that needs 0. The arrays fit either, and the wrong one gives wrong outputs.

    Args:
        layers: One layer, as for `stacked_lstm` or `stacked_gru`. A stack is a node for each.
        reset_after: Whether the node has `linear_before_reset=1`. If given, it is checked
            against the weights.

    >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 2, peephole=True),)]
    >>> [array.shape for array in jaxops.convert.to_onnx(layers)]
    [(1, 8, 3), (1, 8, 2), (1, 16), (1, 6)]
    """
    layers = check_layers(layers)
    layer, kind = only_layer(layers, "an ONNX node"), kind_of(layers[0][0])
    sizes = [hidden_size(weights) for weights in layer]
    if sizes[0] != sizes[-1]:
        raise ValueError(f"both directions must have one hidden size for ONNX, got {sizes}")
    if kind is GRU and len({weights.recurrent_bias is None for weights in layer}) > 1:
        raise ValueError(
            "both directions must have one form for ONNX, but recurrent_bias is None in only one"
        )
    refuse_other_form(layers, reset_after, "a node with linear_before_reset={:d}")

    ordered = [reordered(weights, _OUR_GATES[kind], _GATES[kind]) for weights in layer]
    w = np.array([weights.kernel.T for weights in ordered])
    r = np.array([weights.recurrent_kernel.T for weights in ordered])
    b = np.array([jnp.concatenate(two_biases(weights)) for weights in ordered])
    if kind is GRU or all(weights.peephole is None for weights in layer):
        return w, r, b, None
    p = np.zeros((len(layer), 3 * sizes[0]), w.dtype)
    for d, weights in enumerate(layer):
        if weights.peephole is not None:
            p[d] = reorder_gates(weights.peephole.ravel(), "ifo", _PEEPHOLES)
    return w, r, b, p
