"""NNX is the first part of Flax to break on a new JAX, and Linen must not need it."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys

sys.modules["flax.nnx"] = None  # Importing it now raises.

import jax, jax.numpy as jnp
from flax import linen as nn
from jaxops import linen

x, key = jnp.ones((2, 5, 3)), jax.random.key(0)
for module, inputs in [
    (linen.LSTM(4), x),
    (linen.BatchFC(4), x),
    (linen.Embed(9, 4), jnp.array([1])),
    (linen.PReLU(), x),
]:
    assert jax.eval_shape(module.init, key, inputs)["params"]

cell = nn.LSTMCell(4, parent=None)
shapes = jax.eval_shape(nn.RNN(cell).init, key, x)
variables = jax.tree.map(lambda p: jnp.full(p.shape, 0.1), shapes)
theirs, ours = (rnn(cell, reverse=True) for rnn in (nn.RNN, linen.RNN))
assert jax.jit(lambda: jnp.allclose(ours.apply(variables, x), theirs.apply(variables, x), 1e-4))()
"""


def test_linen_runs_where_nnx_does_not_import():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], check=True)
