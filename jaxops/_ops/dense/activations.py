"""The activation table: each function, with its backward pass written in terms of its output."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`, with no clamp.

    >>> jaxops.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])).tolist()
    [0.0, 0.5, 1.0]
    """
    x = check.array("x", x)
    return lax.logistic(x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float))


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. Its derivative at 0 is 0, and NaN stays NaN.

    >>> jaxops.relu(jnp.array([-1.0, 2.0, jnp.nan])).tolist()
    [0.0, 2.0, nan]
    """
    x = check.array("x", x)
    return jnp.where(x <= 0, 0, x)


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent.

    >>> jaxops.tanh(jnp.array([-jnp.inf, 0.0, jnp.inf])).tolist()
    [-1.0, 0.0, 1.0]
    """
    return jnp.tanh(check.array("x", x))


def linear(x: ArrayLike) -> Array:
    """The identity.

    >>> jaxops.linear(jnp.array([-1.0, 2.0])).tolist()
    [-1.0, 2.0]
    """
    return check.array("x", x)


class Activation(NamedTuple):
    """An entry of `ACTIVATIONS`.

    Attributes:
        name: Its key in the table.
        forward: `forward(x)` is the function itself.
        backward: `backward(grad, y)` is the gradient at `x`, given the *output* `y = forward(x)`.

    >>> activation = jaxops.ACTIVATIONS["sigmoid"]
    >>> y = activation.forward(jnp.zeros(1))
    >>> activation.backward(jnp.ones(1), y).tolist()
    [0.25]
    """

    name: str
    forward: Callable[..., Array]
    backward: Callable[..., Array]


ACTIVATIONS: Mapping[str, Activation] = MappingProxyType(
    {
        "sigmoid": Activation("sigmoid", sigmoid, lambda grad, y: grad * y * (1 - y)),
        "relu": Activation("relu", relu, lambda grad, y: jnp.where(y <= 0, 0, grad)),
        "tanh": Activation("tanh", tanh, lambda grad, y: grad * (1 - y * y)),
        "linear": Activation("linear", linear, lambda grad, y: jnp.asarray(grad)),
    }
)
"""A read-only mapping from "sigmoid", "relu", "tanh" and "linear" to their `Activation`."""

IN_KERNELS = tuple(ACTIVATIONS.values())  # In the order that the GPU kernels' probes take them.

# Flax's cells hold JAX's own functions, and should reach the kernels too.
_JAX_EQUIVALENTS = {
    "sigmoid": (jax.nn.sigmoid, lax.logistic),
    "relu": (jax.nn.relu,),
    "tanh": (jnp.tanh, lax.tanh),
    "linear": (jax.nn.identity,),
}

ActivationLike = str | Activation | Callable[[Array], Array]


class CustomActivation(NamedTuple):
    """A caller's own function. It has no name, so no kernel takes it."""

    forward: Callable[[Array], Array]
    name: None = None


def resolve(name: str, value: ActivationLike) -> Activation | CustomActivation:
    """The activation that the argument called `name` stands for."""
    if isinstance(value, str):
        if value not in ACTIVATIONS:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, ACTIVATIONS))}, got {value!r}. For "
                "any other, pass a function, such as jax.nn.hard_sigmoid"
            )
        return ACTIVATIONS[value]
    function = value.forward if isinstance(value, Activation) else value
    if not callable(function):
        raise TypeError(f"{name} must be an activation's name or a function, got {value!r}")
    for activation in ACTIVATIONS.values():
        known = (activation.forward, *_JAX_EQUIVALENTS[activation.name])
        if any(function is other for other in known):
            return activation
    try:
        hash(function)  # It becomes a static argument of jit.
    except TypeError:
        function = functools.partial(function)  # A partial is hashable whatever it wraps.
    return CustomActivation(function)
