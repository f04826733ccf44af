"""Copies for another framework's LSTM, and refusals of what it cannot hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._ops.recurrent.stack import LayersLike
from jaxops._ops.recurrent.weights import LSTMWeights


def copied(arrays: Any) -> Any:
    """Finished copies: JAX may still be reading a NumPy array that the caller then overwrites."""
    return jax.block_until_ready(jax.tree.map(jnp.copy, arrays))


def only_layer(layers: LayersLike, target: str) -> Sequence[LSTMWeights]:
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
        if weights.peephole is not None:
            raise ValueError(f"{name} has peepholes, which {target} does not have")


def refuse_biases(layers: LayersLike, option: str) -> None:
    """`option` leaves the biases out, so they must be zero."""
    for name, weights in named_weights(layers):
        if np.asarray(weights.bias).any():
            raise ValueError(f"{name}.bias is not zero, and {option}=False would drop it")


def named_weights(layers: LayersLike) -> Iterator[tuple[str, LSTMWeights]]:
    """Each direction of each layer, with its name in errors."""
    for n, layer in enumerate(layers):
        for direction, weights in enumerate(layer):
            yield f"layers[{n}][{direction}]", weights
