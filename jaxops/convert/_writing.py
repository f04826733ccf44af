"""Copies for another framework's layers, and refusals of what it cannot hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.recurrent.kinds import Weights, kind_of
from jaxops._ops.recurrent.stack import LayersLike
from jaxops._ops.recurrent.weights import GRUWeights, LSTMWeights
from jaxops.convert._reading import check_form


def copied(arrays: Any) -> Any:
    """Finished copies: JAX may still be reading a NumPy array that the caller then overwrites."""
    return jax.block_until_ready(jax.tree.map(jnp.copy, arrays))


def only_layer(layers: LayersLike, target: str) -> Sequence[Any]:
    """The directions of the one layer that `target` can hold."""
    if len(layers) != 1:
        raise ValueError(
            f"layers must be one layer for {target}, got {len(layers)}; "
            "convert each layers[n : n + 1] by itself"
        )
    return layers[0]


def refuse_peepholes(layers: LayersLike, target: str) -> None:
    """`target` has nowhere to keep them."""
    for name, weights in named_weights(layers):
        if isinstance(weights, LSTMWeights) and weights.peephole is not None:
            raise ValueError(f"{name} has peepholes, which {target} does not have")


def refuse_reset_before(layers: LayersLike, target: str) -> None:
    """`target` has only the other form, and no weights make the two agree."""
    for name, weights in named_weights(layers):
        if isinstance(weights, GRUWeights) and weights.recurrent_bias is None:
            raise ValueError(
                f"{name} resets before the recurrent product (its recurrent_bias is None), which "
                f"{target} cannot do"
            )


def refuse_other_form(layers: LayersLike, reset_after: Any, setting: str) -> None:
    """Check the caller's `reset_after`, if given. `setting` is the other side's name for it."""
    reset_after = check_form(reset_after, kind_of(layers[0][0]))
    for name, weights in named_weights(layers):
        if reset_after is not None and reset_after == (weights[3] is None):
            form = "before" if reset_after else "after"
            raise ValueError(
                f"reset_after={reset_after}, but {name} resets {form} the recurrent product: "
                f"it needs {setting.format(not reset_after)}"
            )


def refuse_biases(
    layers: LayersLike, reason: str, fields: Sequence[str] = ("bias", "recurrent_bias")
) -> None:
    """These are left out, so they must be zero."""
    for name, weights in named_weights(layers):
        for field in fields:
            if (bias := getattr(weights, field, None)) is not None and np.asarray(bias).any():
                raise ValueError(f"{name}.{field} is not zero, and {reason} would drop it")


def two_biases(weights: Weights) -> tuple[Array, Array]:
    """The input bias and the recurrent bias. The second is zero but for `recurrent_bias`."""
    bias = weights.bias
    if isinstance(weights, GRUWeights) and (inside := weights.recurrent_bias) is not None:
        return bias, jnp.pad(inside, (2 * len(inside), 0))
    return bias, jnp.zeros_like(bias)


def named_weights(layers: LayersLike) -> Iterator[tuple[str, Weights]]:
    """Each direction of each layer, with its name in errors."""
    for n, layer in enumerate(layers):
        for direction, weights in enumerate(layer):
            yield f"layers[{n}][{direction}]", weights
