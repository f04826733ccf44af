"""Flax's `RNN` and ours side by side, and the inputs that the tests give them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx

BATCH, STEPS, FEATURES, HIDDEN = 4, 6, 3, 5
LENGTHS = np.array([6, 1, 4, 3])
REAL = np.arange(STEPS) < LENGTHS[:, None]
CELLS = ["nnx.LSTMCell", "nnx.OptimizedLSTMCell", "linen.LSTMCell", "linen.OptimizedLSTMCell"]

every_cell = pytest.mark.parametrize("cell", CELLS)
both_apis = pytest.mark.parametrize("cell", ["nnx.OptimizedLSTMCell", "linen.LSTMCell"])


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


X = normal(0, BATCH, STEPS, FEATURES)
CARRY = normal(1, BATCH, HIDDEN), normal(2, BATCH, HIDDEN)
KEY = jax.random.key(0)
RESETS, MASK = np.random.default_rng(0).random((2, BATCH, STEPS)) < [[[0.3]], [[0.8]]]
ZEROS = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nn.initializers.zeros)


def randomised(tree, seed):
    seeds = itertools.count(seed)
    return jax.tree.map(lambda a: normal(next(seeds), *a.shape, dtype=a.dtype) / 2, tree)


def with_gradients(function, *args):
    def both(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(randomised(results, 70))

    return jax.jit(both)(*args)


def modules(cell, *, bidirectional=False, **cell_options):
    """Returns random parameters, and Flax's module and ours as functions of those parameters."""
    api, name = cell.split(".")
    # The values are replaced below, and random initializers are slow to compile.
    cell_options |= ZEROS

    def build(rnn):
        def layer():
            if api == "nnx":
                return rnn(getattr(nnx, name)(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **cell_options))
            return rnn(getattr(nn, name)(HIDDEN, **cell_options))

        library = nnx if api == "nnx" else nn
        return library.Bidirectional(layer(), layer()) if bidirectional else layer()

    if api == "nnx":
        params = nnx.state(build(nnx.RNN), nnx.Param)
        theirs, ours = as_function(build(nnx.RNN)), as_function(build(jaxops.nnx.RNN))
    else:
        x = X.astype(cell_options.get("param_dtype", X.dtype))
        params = jax.eval_shape(build(nn.RNN).init, jax.random.key(0), x)
        theirs, ours = build(nn.RNN).apply, build(jaxops.linen.RNN).apply

    # Flax's biases start at zero, which would hide their order.
    return randomised(params, 100), theirs, ours


def as_function(module):
    graph, _, rest = nnx.split(module, nnx.Param, ...)
    return lambda params, *args, **kwargs: nnx.merge(graph, params, rest, copy=True)(
        *args, **kwargs
    )


def zero_padding(outputs, real=REAL):
    return jnp.where(real[..., None], outputs, 0)


def chosen(function, *args):
    return [choice.implementation for choice in jaxops.explain(function, *args)]


def nnx_cell(cell_type=nnx.OptimizedLSTMCell, **options):
    return cell_type(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **options)


class Elman(nn.RNNCellBase):
    """A cell around any function of [B, H]."""

    function: object
    num_feature_axes = 1

    @nn.compact
    def __call__(self, h, x):
        h = jnp.tanh(self.function(nn.Dense(HIDDEN)(jnp.concatenate([x, h], axis=-1))))
        return h, h

    def initialize_carry(self, key, shape):
        return jnp.zeros((*shape[:-1], HIDDEN))


def random_variables(module, x=X, **options):
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, **options))
    seeds = itertools.count(100)
    return jax.tree.map(lambda p: normal(next(seeds), *p.shape) / 2, shapes)
