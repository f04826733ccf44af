"""The matrix of transforms. Each maps a function of `(weights, batch)` to another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.support.cases import make_case


class Batch(NamedTuple):
    carry: jaxops.LSTMCarry
    x: jax.Array
    lengths: jax.Array


def example(**sizes):
    """Weights and a batch whose lengths run from empty to full."""
    sizes = {"steps": 3, "batch": 4, "in_features": 2, "hidden": 5, **sizes}
    case = make_case(carry=True, **sizes)
    lengths = np.arange(sizes["batch"], dtype=np.int32) % (sizes["steps"] + 1)
    return case.weights, Batch(jaxops.LSTMCarry(*case.carry), case.x, lengths)


def lstm_on(implementation):
    """`jaxops.lstm` as a function to transform."""
    return lambda weights, batch: jaxops.lstm(
        weights,
        batch.x,
        initial_carry=batch.carry,
        seq_lengths=batch.lengths,
        implementation=implementation,
    )


def plain_lstm(weights, batch):
    """The same function with no custom rule of any kind, for JAX's own transforms to judge by."""

    def step(carry, inputs):
        (c, h), (t, x) = carry, inputs
        sums = x @ weights.kernel + h @ weights.recurrent_kernel + weights.bias
        i, f, g, o = jnp.split(sums, 4, axis=-1)
        new_c = lax.logistic(f) * c + lax.logistic(i) * jnp.tanh(g)
        new_h = lax.logistic(o) * jnp.tanh(new_c)
        live = (t < batch.lengths)[:, None]
        return jaxops.LSTMCarry(jnp.where(live, new_c, c), jnp.where(live, new_h, h)), live * new_h

    x = batch.x.swapaxes(0, 1)
    carry, ys = lax.scan(step, batch.carry, (jnp.arange(len(x)), x))
    return carry, ys.swapaxes(0, 1)


def _on_floats(transform):
    """Apply `transform(function, floats)` to the arguments that can be differentiated."""

    def apply(function):
        def transformed(weights, batch):
            def restricted(floats):
                return function(floats[0], Batch(*floats[1:], batch.lengths))

            return transform(restricted, (weights, batch.carry, batch.x))

        return transformed

    return apply


def loss(function):
    """Each position has its own weight: a plain sum of squares cannot see axes being mixed up."""

    def weighted(x):
        return jnp.sum(x**2 * np.linspace(0.5, 1.5, x.size, dtype=np.float32).reshape(x.shape))

    return lambda *args: sum(map(weighted, jax.tree.leaves(function(*args))))


grad = _on_floats(lambda f, floats: jax.grad(loss(f))(floats))
jvp = _on_floats(lambda f, floats: jax.jvp(f, (floats,), (floats,)))
linearize = _on_floats(lambda f, floats: jax.linearize(f, floats)[1](floats))


def _with_reversed_copy(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), tree)


def vmap_data(function):
    return lambda weights, batch: jax.vmap(function, (None, 0))(weights, _with_reversed_copy(batch))


def vmap_weights(function):
    return lambda weights, batch: jax.vmap(function, (0, None))(_with_reversed_copy(weights), batch)


def vmap_lengths(function):
    def transformed(weights, batch):
        both = _with_reversed_copy(batch.lengths).T
        return jax.vmap(lambda n: function(weights, batch._replace(lengths=n)), 1)(both)

    return transformed


def scan(function):
    def transformed(weights, batch):
        def step(carry, _):
            return function(weights, batch._replace(carry=carry))

        return lax.scan(step, batch.carry, length=2)

    return transformed


def shard_map(function, **options):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    return jax.shard_map(function, mesh=mesh, **specs, **options)


def unchecked_shard_map(function):
    return shard_map(function, check_vma=False)


# Name -> transforms, outermost first. These must run the forward kernel,
VALUES = {
    "jit": [],
    "vmap over data": [vmap_data],
    "vmap over weights": [vmap_weights],
    "shard_map": [shard_map],
}
# these both kernels,
REVERSE_MODE = {
    "grad": [grad],
    "vmap of grad, over data": [vmap_data, grad],
    "vmap of grad, over weights": [vmap_weights, grad],
    "grad of vmap, over data": [grad, vmap_data],
    "grad of vmap, over weights": [grad, vmap_weights],
    "grad of vmap, over lengths": [grad, vmap_lengths],
    "grad of checkpoint": [grad, jax.checkpoint],
    "grad of scan": [grad, scan],
    "grad of shard_map": [grad, shard_map],
    "grad of unchecked shard_map": [grad, unchecked_shard_map],
}
# and these take forward mode or a second derivative.
OTHER_MODES = {
    "jvp": [jvp],
    "jacfwd": [jax.jacfwd],
    "linearize": [linearize],
    "grad of jvp": [grad, jvp],
    "hessian": [jax.hessian, loss],
    "jvp of grad of checkpoint": [jvp, grad, jax.checkpoint],
    "jvp of grad of shard_map": [jvp, grad, shard_map],
    "grad of grad": [grad, grad],
    "grad of grad of scan": [grad, grad, scan],
}
MATRIX = VALUES | REVERSE_MODE | OTHER_MODES


def transformed(name, function):
    """`function` under the transforms of this name, and under jit."""
    for transform in reversed(MATRIX[name]):
        function = transform(function)
    return jax.jit(function)
