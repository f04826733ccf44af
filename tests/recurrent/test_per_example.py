"""Derivatives under a `vmap` that shares the weights, and outputs that nobody uses."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.support import transforms
from tests.support.cases import assert_close, make_case
from tests.support.programs import BOTH_PASSES, quick_jit, simd_passes

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.optimize(False)]

WEIGHTS, BATCH = transforms.example(batch=3)
XS = np.stack([BATCH.x, BATCH.x[::-1]])


def of_x(lstm):
    return lambda x: lstm(WEIGHTS, BATCH._replace(x=x))


@pytest.mark.parametrize(
    ("transform", "requested", "is_one_call"),
    [
        (lambda f: jax.vmap(jax.grad(transforms.loss(f))), None, True),
        (lambda f: lambda xs: jax.jacrev(f)(xs[0]), "simd", True),
        (lambda f: lambda xs: jax.jacrev(f)(xs[0]), None, False),
        (lambda f: jax.vmap(jax.jacrev(f)), None, False),
    ],
    ids=["vmap of grad", "jacrev on request", "jacrev", "vmap of jacrev"],
)
def test_gradients_of_the_inputs(transform, requested, is_one_call):
    ours = quick_jit(transform(of_x(transforms.lstm_on(requested))))
    assert_close(ours(XS), quick_jit(transform(of_x(transforms.plain_lstm)))(XS))
    text = ours.lower(XS).compile().as_text()
    assert ("backward" in simd_passes(text)) == is_one_call
    assert (" while(" not in text) == is_one_call


def test_no_examples():
    gradient = jax.grad(transforms.loss(of_x(transforms.lstm_on(None))))
    assert quick_jit(jax.vmap(gradient))(XS[:0]).shape == XS[:0].shape


def test_a_pullback_may_leave_the_vmap():
    def gradient(lstm, xs):
        results, pullbacks = jax.vmap(functools.partial(jax.vjp, of_x(lstm)))(xs)
        result, pullback = jax.tree.map(lambda a: a[1], (results, pullbacks))
        return pullback(result)

    functions = transforms.lstm_on(None), transforms.plain_lstm
    assert_close(*(quick_jit(functools.partial(gradient, f))(XS) for f in functions))


def test_a_requested_kernel_gives_each_examples_weight_gradients_itself():
    ours, plain = (
        transforms.transformed("vmap of grad, over data", lstm)
        for lstm in (transforms.lstm_on("simd"), transforms.plain_lstm)
    )
    assert_close(ours(WEIGHTS, BATCH), plain(WEIGHTS, BATCH))
    assert simd_passes(ours.lower(WEIGHTS, BATCH).compile().as_text()) == BOTH_PASSES


@pytest.mark.parametrize("how", ["simd", "xla", "vmap", "Auto", "Explicit", "shard_map"])
def test_unused_outputs_are_not_stored(how):
    weights, x, *_ = make_case(steps=256, batch=8, hidden=64)
    expected = jaxops.lstm(weights, x)[0]

    def last(weights, x):
        return jaxops.lstm(weights, x, implementation="xla" if how == "xla" else None)[0]

    if how in ("Auto", "Explicit"):
        axis_types = (getattr(jax.sharding.AxisType, how),)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",), axis_types)
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    wrap = {"vmap": lambda f: jax.vmap(f, (None, 0)), "shard_map": transforms.shard_map}
    compiled = jax.jit(wrap[how](last) if how in wrap else last).lower(weights, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 8 * 64
    assert_close(compiled(weights, x), expected)
