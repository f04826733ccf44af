"""The graph's elementwise operations that Mosaic GPU can lower, on tiles."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell.evaluate import COMPARISONS, ELEMENTWISE

_AS_THEY_ARE = (
    *("neg", "abs", "sqrt", "rsqrt", "exp", "exp2", "log", "tanh", "erf", "sin", "cos", "round"),
    *("add", "sub", "mul", "div", "atan2", "max", "min", "select", "logistic_grad"),
    *("to_bfloat16", "to_float16", "to_float32", *COMPARISONS),
)
_SMALL = 2**-5  # Below this, three terms of a series are closer than the hardware's exp and log.


def rough_logistic(x: Array) -> Array:
    """One special-function instruction, where an exponential and a reciprocal take two."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _logistic(x: Array) -> Array:
    """Mosaic's own has an exact division, which takes a dozen instructions."""
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root


def _sign(x: Array) -> Array:
    """Mosaic's own does not keep NaN."""
    return jnp.where(x > 0, 1.0, jnp.where(x < 0, -1.0, x))


def _log1p(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < _SMALL, x * (1 + x * (x * (1 / 3) - 0.5)), jnp.log(1 + x))


def _expm1(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < _SMALL, x * (1 + x * (x * (1 / 6) + 0.5)), jnp.exp(x) - 1)


FUNCTIONS: Mapping[str, Callable[..., Array]] = {
    **{name: ELEMENTWISE[name] for name in _AS_THEY_ARE},
    "logistic": _logistic,
    "sign": _sign,
    "log1p": _log1p,
    "expm1": _expm1,
    "tanh_grad": lambda g, y: g * (1 - y * y),
}
