"""Hold any operation to its NumPy oracle, under each transform and by finite differences.

`function` and `oracle` take the same float arrays and return one array. Close over any others. The
oracle is called in float64, and must be smooth near the given values.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.programs import quick_jit

TOLERANCE = {"rtol": 2e-4, "atol": 2e-4}


def check_numerical_gradient(function, oracle, *floats):
    """The value, and the gradient of every element of every argument."""
    loss, oracle_loss = _loss(function), _loss(oracle)
    value, grads = quick_jit(lambda xs: (function(*xs), jax.grad(loss)(xs)))(floats)
    np.testing.assert_allclose(value, oracle(*_wide(floats)), **TOLERANCE)
    _assert_gradients(grads, oracle_loss, floats)


def check_transforms(function, oracle, *floats):
    """jvp, second derivatives both ways, and gradients of vmap, scan, checkpoint and shard_map."""
    loss, oracle_loss = _loss(function), _loss(oracle)
    random = np.random.default_rng(0)
    direction = tuple(random.normal(size=x.shape).astype(x.dtype) for x in floats)
    pair = tuple(np.stack([x, x * x.dtype.type(0.875)]) for x in floats)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))

    def slope(xs):
        return jax.jvp(loss, (xs,), (direction,))[1]

    def reverse_slope(xs):
        return sum(map(jnp.vdot, jax.grad(loss)(xs), direction))

    def in_a_scan(xs):
        return lax.map(jax.checkpoint(loss), xs).sum()

    def on_two_devices(xs):
        specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        return jax.shard_map(jax.vmap(loss), mesh=mesh, **specs)(xs).sum()

    def first_only(first, xs):
        return jax.vmap(lambda x: loss((x, *xs[1:])), 1)(first).sum()

    def derivatives(xs, pair):
        curvatures = [jax.jvp(f, (xs,), (direction,))[1] for f in (slope, reverse_slope)]
        curvatures.append(sum(map(jnp.vdot, jax.grad(reverse_slope)(xs), direction)))
        return slope(xs), curvatures, jax.grad(in_a_scan)(pair)

    def mapped(xs, pair):
        if xs[0].ndim == 0:
            return None
        return jax.grad(first_only, (0, 1))(jnp.moveaxis(pair[0], 0, 1), xs)

    (found_slope, curvatures, scanned), partly_mapped = quick_jit(
        lambda *args: (derivatives(*args), mapped(*args))
    )(floats, pair)
    sharded = quick_jit(jax.grad(on_two_devices))(pair)

    def along(step):
        return oracle_loss(
            [x + step * d for x, d in zip(*map(_wide, (floats, direction)), strict=True)]
        )

    np.testing.assert_allclose(found_slope, (along(1e-6) - along(-1e-6)) / 2e-6, **TOLERANCE)
    curvature = (along(1e-4) - 2 * along(0) + along(-1e-4)) / 1e-8
    np.testing.assert_allclose(curvatures, [curvature] * 3, rtol=2e-3, atol=2e-3)
    for grads in scanned, sharded:
        _assert_gradients(grads, lambda xs: sum(map(oracle_loss, zip(*xs, strict=True))), pair)
    if partly_mapped is not None:
        _assert_gradients(
            (np.moveaxis(partly_mapped[0], 1, 0), *partly_mapped[1][1:]),
            lambda xs: sum(oracle_loss((x, *xs[1:])) for x in xs[0]),
            (pair[0], *floats[1:]),
        )


def _loss(function):
    """Each position has its own weight: a plain sum of squares cannot see axes being mixed up."""

    def loss(xs):
        y = function(*xs)
        return (y * y * np.linspace(0.5, 1.5, y.size, dtype=np.float32).reshape(y.shape)).sum()

    return loss


def _wide(floats):
    return [np.array(x, np.float64) for x in floats]


def _assert_gradients(grads, oracle_loss, floats, step=1e-6):
    floats = _wide(floats)
    for grad, x in zip(grads, floats, strict=True):
        expected = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            for sign in 1, -1:
                x[index] += sign * step
                expected[index] += sign * oracle_loss(floats) / (2 * step)
                x[index] -= sign * step
        np.testing.assert_allclose(grad, expected, **TOLERANCE, equal_nan=False)
