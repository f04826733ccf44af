"""Cells as people write them: plain functions of `(weights, carry, x)` for one sequence."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import sigmoid

Weights = Mapping[str, Array]
Shapes = dict[str, tuple[int, ...]]


class Cell(NamedTuple):
    step: Callable[[Weights, Any, Array], tuple[Any, Array]]
    weight_shapes: Callable[[int, int], Shapes]  # Given I and H.
    carry_widths: Callable[[int], Any] = lambda hidden: hidden

    def random_weights(self, rng: np.random.Generator, features: int, hidden: int) -> dict:
        def draw(shape: tuple[int, ...]) -> np.ndarray:
            scale = shape[0] ** -0.5 if len(shape) == 2 else 0.5
            return rng.normal(size=shape, scale=scale).astype(np.float32)

        return {name: draw(shape) for name, shape in self.weight_shapes(features, hidden).items()}

    def random_carry(self, rng: np.random.Generator, batch: tuple[int, ...], hidden: int) -> Any:
        """Positive, as an sLSTM's normaliser must be."""
        widths = self.carry_widths(hidden)
        return jax.tree.map(lambda n: rng.uniform(0.1, 1, (*batch, n)).astype(np.float32), widths)


def elman(w: Weights, h: Array, x: Array) -> tuple[Array, Array]:
    h = jnp.tanh(x @ w["W"] + h @ w["U"] + w["b"])
    return h, h


def gru(w: Weights, h: Array, x: Array) -> tuple[Array, Array]:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w["W"] + w["b"], 3), jnp.split(h @ w["U"], 3)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    h = z * h + (1 - z) * jnp.tanh(xn + r * (hn + w["c"]))
    return h, h


def gru_reset_before(w: Weights, h: Array, x: Array) -> tuple[Array, Array]:
    gates, candidate = jnp.split(x @ w["W"] + w["b"], [2 * len(h)])
    r, z = jnp.split(sigmoid(gates + h @ w["U"]), 2)
    h = z * h + (1 - z) * jnp.tanh(candidate + (r * h) @ w["V"])
    return h, h


def mgu(w: Weights, h: Array, x: Array) -> tuple[Array, Array]:
    gate, candidate = jnp.split(x @ w["W"] + w["b"], 2)
    f = sigmoid(gate + h @ w["U"])
    h = (1 - f) * h + f * jnp.tanh(candidate + (f * h) @ w["V"])
    return h, h


def _lstm_state(sums: Array, c: Array, activate: Callable = jnp.tanh) -> tuple[Array, Array]:
    """The new c, and the output gate."""
    i, f, g, o = jnp.split(sums, 4)
    return sigmoid(f) * c + sigmoid(i) * activate(g), sigmoid(o)


def lstm(w: Weights, carry: Any, x: Array, activate: Callable = jnp.tanh) -> tuple[Any, Array]:
    c, h = carry
    c, o = _lstm_state(x @ w["W"] + h @ w["U"] + w["b"], c, activate)
    h = o * activate(c)
    return (c, h), h


def softsign_lstm(w: Weights, carry: Any, x: Array) -> tuple[Any, Array]:
    return lstm(w, carry, x, jax.nn.soft_sign)


def layer_norm_lstm(w: Weights, carry: Any, x: Array) -> tuple[Any, Array]:
    def normalize(a: Array) -> Array:
        return (a - a.mean()) * jax.lax.rsqrt(a.var() + 1e-5)

    c, h = carry
    sums = normalize(x @ w["W"]) * w["gW"] + normalize(h @ w["U"]) * w["gU"] + w["b"]
    c, o = _lstm_state(sums, c)
    h = o * jnp.tanh(normalize(c) * w["gc"] + w["bc"])
    return (c, h), h


def projected_lstm(w: Weights, carry: Any, x: Array) -> tuple[Any, Array]:
    c, h = carry
    c, o = _lstm_state(x @ w["W"] + h @ w["U"] + w["b"], c)
    h = (o * jnp.tanh(c)) @ w["P"]
    return (c, h), h


def slstm(w: Weights, carry: Any, x: Array) -> tuple[Any, Array]:
    """Exponential gates, kept in range by the running maximum m (Beck and others, 2024)."""
    c, n, m, h = carry
    i, f, z, o = jnp.split(x @ w["W"] + h @ w["U"] + w["b"], 4)
    f = jax.nn.log_sigmoid(f) + m
    m = jnp.maximum(f, i)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return (c, n, m, h), h


def _gates(count: int, i: int, h: int) -> Shapes:
    return {"W": (i, count * h), "U": (h, count * h), "b": (count * h,)}


def _norms(h: int) -> Shapes:
    return {"gW": (4 * h,), "gU": (4 * h,), "gc": (h,), "bc": (h,)}


CELLS = {
    "Elman": Cell(elman, lambda i, h: _gates(1, i, h)),
    "GRU": Cell(gru, lambda i, h: _gates(3, i, h) | {"c": (h,)}),
    "GRU, reset before": Cell(
        gru_reset_before, lambda i, h: _gates(3, i, h) | {"U": (h, 2 * h), "V": (h, h)}
    ),
    "MGU": Cell(mgu, lambda i, h: _gates(2, i, h) | {"U": (h, h), "V": (h, h)}),
    "LSTM": Cell(lstm, lambda i, h: _gates(4, i, h), lambda h: (h, h)),
    "softsign LSTM": Cell(softsign_lstm, lambda i, h: _gates(4, i, h), lambda h: (h, h)),
    "layer-norm LSTM": Cell(
        layer_norm_lstm, lambda i, h: _gates(4, i, h) | _norms(h), lambda h: (h, h)
    ),
    "projected LSTM": Cell(
        projected_lstm,
        lambda i, h: _gates(4, i, h) | {"U": ((h + 1) // 2, 4 * h), "P": (h, (h + 1) // 2)},
        lambda h: (h, (h + 1) // 2),
    ),
    "sLSTM": Cell(slstm, lambda i, h: _gates(4, i, h), lambda h: (h,) * 4),
}
