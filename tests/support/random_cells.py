"""A Hypothesis strategy for cells made of the operations that the CPU kernel takes.

Each operation keeps moderate values moderate, and has its jumps where no value is likely to lie.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax, nn

from tests.support.cells import case_of


@jax.custom_vjp
def _spike(a):
    return (a > 0.37).astype(a.dtype)


_spike.defvjp(lambda a: (_spike(a), a), lambda a, g: (g / (1 + jnp.abs(a)) ** 2,))


@jax.custom_jvp
def _steep_sine(a):
    return jnp.sin(a)


_steep_sine.defjvp(lambda a, da: (_steep_sine(*a), 1.5 * jnp.cos(*a) * da[0]))

UNARY = {
    **{f.__name__: f for f in (jnp.tanh, jnp.sin, jnp.arctan, jnp.arcsinh, jnp.negative, lax.erf)},
    **{f.__name__: f for f in (nn.sigmoid, nn.softplus, nn.silu, nn.gelu, nn.elu, nn.softmax)},
    **{f.__name__: f for f in (nn.log_sigmoid, nn.hard_sigmoid, nn.soft_sign, nn.log_softmax)},
    "relu": lambda a: nn.relu(a - 0.11),
    "abs": lambda a: jnp.abs(a - 0.13),
    "exp": lambda a: jnp.exp(-a * a),
    "log": lambda a: jnp.log(1.5 + jnp.cos(a)),
    "sqrt": lambda a: jnp.sqrt(1 + a**2),
    "power": lambda a: (2 + jnp.tanh(a)) ** -1.5,
    "floor": lambda a: jnp.floor(2.3 * jnp.tanh(a) + 0.17),
    "clip": lambda a: jnp.clip(a, -0.43, 0.61),
    "spike": _spike,
    "steep sine": _steep_sine,
    "stop gradient": lax.stop_gradient,
    "normalize": lambda a: (a - a.mean()) * lax.rsqrt(a.var() + 0.3),
    "over the maximum": lambda a, largest=jnp.max: a / (1 + largest(jnp.abs(a - 0.13))),
    "mean": lambda a: a.mean(keepdims=True),
    "minimum": lambda a: a.min(keepdims=True),
    "front": lambda a: a[: (len(a) + 1) // 2],
    "back": lambda a: a[len(a) // 3 :],
    "rotate": lambda a: jnp.roll(a, 2),
}
BY_INDEX = UNARY | {
    "over the maximum": lambda a: UNARY["over the maximum"](a, lambda b: b[b.argmax()]),
    "minimum": lambda a: a[a.argmin()][None],
}
# The second operand is first fitted to the width of the first.
BINARY = {
    "add": lambda a, b: 0.7 * (a + b),
    "subtract": lambda a, b: a - 0.6 * b,
    "multiply": lambda a, b: a * jnp.tanh(b),
    "divide": lambda a, b: a / (1 + b * b),
    "maximum": lambda a, b: jnp.maximum(a, b + 0.07),
    "where": lambda a, b: jnp.where((a > b + 0.07) | ~(b < 0.53), a, -b),
    "gate": lambda a, b: nn.sigmoid(b) * a + (1 - nn.sigmoid(b)) * b,
    "dot": lambda a, b: jnp.tanh(a @ b / len(a))[None],
}
_LARGEST = 80


def _fit(a, width):
    """`a`, cut or repeated to this width."""
    return jnp.broadcast_to(a, width) if len(a) == 1 else jnp.tile(a, -(-width // len(a)))[:width]


def _step(unary, program, results, weights, carry, x):
    values = [*x, *carry]
    for n, (name, first, second, width) in enumerate(program):
        a, b = values[~first % len(values)], values[second % len(values)]
        matrix, vector = weights[n % 3]
        if name in unary:
            values.append(unary[name](a))
        elif name in BINARY:
            values.append(BINARY[name](a, _fit(b, len(a))))
        elif name == "join":
            values.append(jnp.concatenate([a, b])[:_LARGEST])
        elif name == "scale":
            values.append(a * vector[: len(a)])
        else:
            values.append(a @ matrix[: len(a), :width] / len(a) ** 0.5 + vector[:width])
    chosen = [values[~k % len(values)] for k in results]
    # Everything reaches an output, or most of a program would be dead code.
    everything = sum(_fit(value, 3) for value in values)
    new = [_fit(a, len(old)) for a, old in zip(chosen, carry, strict=False)]
    return [jnp.tanh(a) if n % 2 == 0 else a for n, a in enumerate(new)], (chosen[-1], everything)


@st.composite
def cell_cases(draw):
    widths, places = st.sampled_from([1, 5, 8, 16, 19, 37]), st.integers(0, 5)
    names = st.sampled_from(list(UNARY)) | st.sampled_from(list(BINARY))
    names |= st.sampled_from(["product", "product", "product", "scale", "join"])
    program = draw(st.lists(st.tuples(names, places, places, widths), min_size=4, max_size=12))
    batch, steps = draw(st.sampled_from([(3, 5), (1, 4), (7, 3), (18, 2), (2, 1)]))
    carry = draw(st.lists(widths, min_size=1, max_size=3))
    inputs = draw(st.lists(widths, min_size=1, max_size=2))
    results = [draw(places) for _ in range(len(carry) + 1)]
    options = "mask", "resets", "reset_carry", "reverse", "time_major"
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    case = case_of(
        functools.partial(_step, UNARY, program, results),
        [(normal(_LARGEST, _LARGEST), normal(_LARGEST)) for _ in range(3)],
        [normal(batch, width) for width in carry],
        [normal(batch, steps, width) for width in inputs],
        **{name: draw(st.booleans()) for name in options},
    )
    return case._replace(by_index=functools.partial(_step, BY_INDEX, program, results))
