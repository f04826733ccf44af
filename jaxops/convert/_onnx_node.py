"""An ONNX node's inputs and attributes as our weights and options. Importing this imports onnx."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import GRU, LSTM, Kind, hidden_size
from jaxops._ops.recurrent.stack import Layers
from jaxops._ops.recurrent.weights import LSTMCarry
from jaxops.convert._onnx import from_onnx
from jaxops.convert._onnx_activations import activation_options
from jaxops.convert._onnx_graph import Needs, Value, evaluate, load, nodes
from jaxops.convert._reading import OTHER_CELLS, kind_from_shape, listing, weight

_KINDS = {"LSTM": LSTM, "GRU": GRU}
_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
_STATES = {LSTM: ("initial_c", "initial_h"), GRU: ("initial_h",)}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_TRIAL_SIZES = 24, 48  # For axes that only a run would fix. A model may divide them.
_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "direction", "hidden_size"),
    *("input_forget", "layout", "linear_before_reset", "output_sequence"),
}


def read_nodes(model: Any) -> Iterator[tuple[Any, ...]]:
    """The fields of an `ONNXNode` for each LSTM and GRU."""
    proto, found = load(model), False
    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    for node, values in nodes(proto.graph, {}):
        operator = node.op_type
        if operator != "RNN" and not any(kind in operator for kind in _KINDS):
            continue
        name, found = node.name or next(filter(None, node.output), ""), True
        inputs = {key: values[n] for key, n in zip(_INPUTS, node.input, strict=False) if n}
        try:
            yield name, operator.lower(), *_read_node(node, inputs, opsets)
        except (TypeError, ValueError) as error:
            message = f"model has the {operator} node {name!r}, which cannot be converted: {error}"
            raise ValueError(message) from error
    if not found:
        raise ValueError(
            "model has no LSTM or GRU node. An exporter may write a cell as separate products and "
            "activations: give its stored weights to the converter for the original framework"
        )


def _read_node(
    node: onnx.NodeProto, inputs: dict[str, Value], opsets: dict[str, int]
) -> tuple[Layers, dict[str, Any]]:
    if node.op_type not in _KINDS or node.domain not in ("", "ai.onnx"):
        raise ValueError(f"it is not ONNX's own LSTM or GRU. {OTHER_CELLS}")
    kind = _KINDS[node.op_type]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if "clip" in attributes:
        raise ValueError("it has clip, which bounds the gates' inputs, and we have no such option")
    if attributes.get("input_forget"):
        raise ValueError("it has input_forget, which couples two gates, and we have no such option")
    if unknown := sorted(attributes.keys() - _ATTRIBUTES):
        raise ValueError(f"it has the unknown attributes {listing(unknown)}")
    direction = bytes(attributes.get("direction", b"forward")).decode()
    check.one_of("direction", direction, list(_DIRECTIONS))
    check.one_of("layout", layout := attributes.get("layout", 0), (0, 1))

    layers = _read_layers(kind, inputs, opsets, bool(attributes.get("linear_before_reset")))
    directions, hidden = len(layers[0]), hidden_size(layers[0][0])
    if directions != _DIRECTIONS[direction]:
        raise ValueError(f"direction is {direction!r}, but R has D = {directions}")
    if attributes.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size is {attributes['hidden_size']}, but R has H = {hidden}")

    options: dict[str, Any] = {"time_major": layout == 0}
    if direction == "reverse":
        options["reverse"] = True
    options |= activation_options(kind, attributes, directions)
    if (lengths := inputs.get("sequence_lens")) and lengths.needs is Needs.NOTHING:
        options["seq_lengths"] = check.integers(
            "sequence_lens", np.array(_trials(lengths, opsets)[0])
        )
    return layers, options | _state_options(kind, inputs, opsets, layout, (directions, hidden))


def _read_layers(
    kind: Kind, inputs: dict[str, Value], opsets: dict[str, int], reset_after: bool
) -> Layers:
    def stored(key: str) -> np.ndarray | None:
        if (value := inputs.get(key)) is None:
            return None
        if value.needs is not Needs.INPUTS:
            first, *others = _trials(value, opsets)
            if all(np.array_equal(first, other, equal_nan=True) for other in others):
                return first
        raise ValueError(
            f"its weight {key} ({value.name!r}) arrives at run time; give the arrays to from_onnx"
        )

    w, r, b, p = map(stored, "WRBP")
    if w is None or r is None:
        raise ValueError("it lacks the input W or R")
    if r.ndim == 3 and (shown := kind_from_shape("R", r.shape[1:], gates_first=True)) is not kind:
        raise ValueError(f"R has the shape {r.shape}, which is for the operator {shown.name}")
    return from_onnx(w, r, b, p, reset_after=reset_after if kind is GRU else None)


def _trials(value: Value, opsets: dict[str, int]) -> list[np.ndarray]:
    """The value, or if it needs the inputs' shapes, what it is for two sizes of those."""
    sizes = _TRIAL_SIZES if value.needs is Needs.SHAPES else _TRIAL_SIZES[:1]
    return [evaluate(value, opsets, size) for size in sizes]


def _state_options(
    kind: Kind,
    inputs: dict[str, Value],
    opsets: dict[str, int],
    layout: int,
    sizes: tuple[int, int],
) -> dict[str, Any]:
    """The stored initial state, unless it is all zeros."""
    states = [_read_state(key, inputs.get(key), opsets, layout, sizes) for key in _STATES[kind]]
    stored = [state for state in states if state is not None]
    if not stored:
        return {}
    like = max(stored, key=np.ndim)

    def carry(d: int) -> Any:
        parts = [jnp.zeros_like(like[d]) + (0 if state is None else state[d]) for state in states]
        return LSTMCarry(*parts) if kind is LSTM else parts[0]

    key = "initial_carry" if like.ndim == 3 else "reset_carry"
    return {key: (tuple(map(carry, range(len(like)))),)}


def _read_state(
    key: str, value: Value | None, opsets: dict[str, int], layout: int, sizes: tuple[int, int]
) -> Any:
    """[D, B, H], or [D, H] if it is repeated to fit the batch. None if there is nothing to keep."""
    if value is None or value.needs is Needs.INPUTS:
        return None
    trials = _trials(value, opsets)
    if all(trial.size and not trial.any() for trial in trials):
        return None
    axes = ("B", "D", "H") if layout else ("D", "B", "H")
    states = [weight(key, trial, axes).swapaxes(0, layout) for trial in trials]
    if any(state.shape[::2] != sizes or not state.size for state in states):
        expected = f"[{', '.join(axes)}] with (D, H) = {sizes}"
        raise ValueError(f"{key} must have shape {expected}, got {trials[0].shape}")
    first = states[0]
    if value.needs is Needs.SHAPES and all((state == first[:, :1]).all() for state in states):
        return first[:, 0]
    if not np.array_equal(trials[0], trials[-1], equal_nan=True):
        raise ValueError(f"its {key} ({value.name!r}) changes with the shape of the inputs")
    return first
