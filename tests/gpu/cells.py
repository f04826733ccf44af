"""Cells that reach the branches of the time loop which an LSTM leaves out."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.cells import CELLS, Cell
from jaxops._ops.recurrent.cells import gru
from jaxops._ops.recurrent.options import check_cell
from tests.support.cells import case_of


def _elman(inputs, hidden, **others):
    return {"W": (inputs, hidden), "U": (hidden, hidden), "b": (hidden,), **others}


def our_gru(w, h, x):
    return gru.cell(check_cell(0.0, None), (w["W"], w["U"], w["b"], w["c"]), h, x)


def leaky(w, v, x):
    """A learned scalar, a product of a function of the carry, and a result that is NaN at 0."""
    v = v + w["rate"] * (x @ w["W"] + (jnp.tanh(v) * w["gain"]) @ w["U"] + w["b"] - v)
    return v * (w["gain"] / w["gain"]), (v, v > w["b"] + 50)


def gated_operand(w, h, x):
    """The recurrent product reads this step's input, which also passes by the cell."""
    h = jnp.tanh(x @ w["W"] + (h * jax.nn.sigmoid(x @ w["V"]) * x) @ w["U"] + w["b"])
    return h, h + x


def autonomous(w, h, x):
    """No input and no output, and one leaf of the carry that holds two."""
    a, b = jnp.split(h, 2)
    return jnp.concatenate([jnp.sin(b @ w["U"] + a), a]), None


def functions(w, h, x):
    """All that the kernel computes in its own way, and the rest of what it takes."""
    s = x @ w["W"] + h @ w["U"] + w["b"]
    terms = jnp.expm1(-s * s), jnp.log1p(s * s), jnp.sign(w["b"] + h / 99), jax.nn.sigmoid(s)
    terms += jnp.cos(s), jnp.log(2 + h * h), jnp.exp2(h / 4), jnp.round(h / 99)
    terms += jax.lax.stop_gradient(jax.lax.erf(s)), jnp.arctan2(s, 2 + h * h)
    h = jnp.tanh(sum(terms) / 4 - jnp.sqrt(1 + h * h) * jax.lax.rsqrt(2 + s * s))
    return h, h


GPU_CELLS = CELLS | {
    "our GRU": CELLS["GRU"]._replace(step=our_gru),
    "leaky": Cell(leaky, lambda i, h: _elman(i, h, rate=(), gain=(h,))),
    "gated operand": Cell(gated_operand, lambda i, h: _elman(i, h, V=(i, h))),
    "autonomous": Cell(autonomous, lambda i, h: {"U": (h, h)}, lambda h: 2 * h),
    "functions": Cell(functions, _elman),
}


def gpu_case(name, *, steps=4, batch=3, hidden=7, dtype=np.float32, **options):
    """x is as wide as the hidden units. Only the weights and x have the type `dtype`."""
    cell, rng = GPU_CELLS[name], np.random.default_rng(0)
    weights = cell.random_weights(rng, hidden, hidden)
    x = rng.normal(size=(batch, steps, hidden))
    weights, x = jax.tree.map(lambda a: np.asarray(a).astype(dtype), (weights, x))
    return case_of(cell.step, weights, cell.random_carry(rng, (batch,), hidden), x, **options)
