"""The `activations` of an ONNX `LSTM` or `GRU` node, as `gate_fn` and `activation_fn`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.recurrent.kinds import LSTM, Kind

_OURS = ("sigmoid", "tanh", "relu")

# Each function, and the defaults of its alpha and beta. None is where runtimes agree on none.
_OTHERS: dict[str, tuple[Callable[..., Array], tuple[float | None, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (None, None)),
    "elu": (jax.nn.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (None, None)),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (None,)),
}


@dataclasses.dataclass(frozen=True)
class _Function:
    """Unlike closures, equal ones compare equal, and so share a compilation."""

    name: str
    parameters: tuple[float, ...]

    def __call__(self, x: Array) -> Array:
        return _OTHERS[self.name][0](x, *self.parameters)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{value:g}' for value in self.parameters)})"


def activation_options(kind: Kind, attributes: Mapping[str, Any], directions: int) -> dict:
    """Those that differ from our defaults, which are ONNX's too."""
    names = [name.decode() for name in attributes.get("activations", ())]
    if not names:
        return {}
    count = 3 if kind is LSTM else 2
    if len(names) != count * directions:
        raise ValueError(f"activations must name {count} for each direction, got {names}")
    # A function takes the next alpha or beta only if it has one.
    lists = {key: iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta")}

    def read(name: str) -> str | _Function:
        if (key := name.lower()) in _OURS:
            return key
        if key not in _OTHERS:
            raise ValueError(f"activations has {name!r}, which ONNX does not define")
        parameters = []
        for (attribute, values), default in zip(lists.items(), _OTHERS[key][1], strict=False):
            if (value := next(values, default)) is None:
                raise ValueError(f"activations has {name!r}, but no {attribute} for it")
            parameters.append(float(np.float32(value)))  # As an attribute would be rounded.
        return _Function(key, tuple(parameters))

    functions = [read(name) for name in names]
    if functions[:count] != functions[-count:]:
        raise ValueError(
            f"activations differ between the directions, which share ours: {functions}"
        )
    gate, activation, *last = functions[:count]
    if last not in ([], [activation]):
        raise ValueError(
            f"activations has g = {activation} and h = {last[0]}, but activation_fn is both"
        )
    options = {"gate_fn": (gate, "sigmoid"), "activation_fn": (activation, "tanh")}
    return {key: function for key, (function, default) in options.items() if function != default}
