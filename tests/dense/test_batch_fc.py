"""The activation table and `batch_fc`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as numpy_strategies

import jaxops
from tests.support import oracle
from tests.support.cases import TOLERANCES, assert_close, assert_identical
from tests.support.checking import check_transforms
from tests.support.programs import compilations

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("name", ["sigmoid", "relu", "tanh", "linear"])
class TestActivation:
    def test_forward_backward_and_autodiff_agree_with_the_oracle(self, name):
        function, slope = oracle.ACTIVATIONS[name]
        activation = jaxops.ACTIVATIONS[name]
        assert activation.forward is getattr(jaxops, name)
        x, grad = np.float32([-50, -3, -0.5, 0, 0.1, 2, 50]), normal(7)
        y, pullback = jax.vjp(activation.forward, x)
        assert_close(y, function(x))
        assert_close(
            [activation.backward(grad, y), *pullback(grad)], [grad * slope(function(x))] * 2
        )

    def test_nan_propagates_and_the_type_is_kept(self, name):
        y = getattr(jaxops, name)(np.full(7, np.nan, jnp.bfloat16))
        assert y.dtype == jnp.bfloat16
        assert np.isnan(oracle.float64(y)).all()

    def test_backward_agrees_with_autodiff_at_nan(self, name):
        activation, grad = jaxops.ACTIVATIONS[name], normal(1)
        y, pullback = jax.vjp(activation.forward, np.float32([np.nan]))
        np.testing.assert_array_equal(activation.backward(grad, y), *pullback(grad))

    def test_integers(self, name):
        x = np.arange(-3, 4)
        assert_close(getattr(jaxops, name)(x), oracle.ACTIVATIONS[name][0](x))


@pytest.mark.parametrize("function", [jaxops.sigmoid, jaxops.tanh])
def test_integers_give_a_float32_that_bfloat16_does_not_narrow(function):
    assert (function(np.arange(3)) * jnp.ones(3, jnp.bfloat16)).dtype == jnp.float32


def test_sigmoid_has_no_clamp_and_tanh_is_accurate_near_zero():
    np.testing.assert_allclose(jaxops.sigmoid(np.float32([-60, 20])), [np.exp(-60), 1], rtol=1e-6)
    np.testing.assert_allclose(jaxops.tanh(1e-8), 1e-8, rtol=1e-6)


@pytest.mark.parametrize(
    ("slot_axis", "activation", "bias", "dtype"),
    [
        (0, "linear", True, "float32"),
        (1, "relu", True, "float32"),
        (1, "tanh", False, "bfloat16"),
        (0, "sigmoid", True, "float16"),
    ],
)
def test_batch_fc_and_its_gradients(slot_axis, activation, bias, dtype):
    arrays = [normal(*shape, dtype=dtype) for shape in [(2, 3, 5), (2, 5, 7), (2, 7), (2, 3, 7)]]
    x, w, b, grad = map(oracle.float64, arrays)
    function, slope = oracle.ACTIVATIONS[activation]
    y = function(x @ w + b[:, None] * bias)
    d = grad * slope(y)
    expected = y, (d @ w.swapaxes(1, 2), x.swapaxes(1, 2) @ d, d.sum(1) * bias)

    def layer(x, w, b):
        x = x.swapaxes(0, slot_axis)
        y = jaxops.batch_fc(x, w, b if bias else None, activation=activation, slot_axis=slot_axis)
        return y.swapaxes(0, slot_axis)

    @jax.jit
    def run(x, w, b, grad):
        y, pullback = jax.vjp(layer, x, w, b)
        return y, pullback(grad)

    results = run(*arrays)
    assert results[0].dtype == dtype
    assert_close(results, expected, TOLERANCES[dtype])


def test_batch_fc_takes_any_function_and_promotes():
    x, w = normal(2, 3, 5, dtype=jnp.bfloat16), normal(2, 5, 7)
    y = jaxops.batch_fc(x, w, activation=jnp.sin)
    assert y.dtype == np.float32
    assert_close(y, np.sin(oracle.float64(x) @ w))


def test_batch_fc_sums_in_float32_forwards_and_backwards():
    x, w, b = (np.ones(shape, jnp.bfloat16) for shape in [(2, 1000, 1000), (2, 1000, 1), (2, 1)])
    y, pullback = jax.vjp(jaxops.batch_fc, x, w, 0 * b)
    _, dw, db = pullback(jnp.ones_like(y))
    assert {float(v) for a in (y, dw, db) for v in np.unique(a)} == {1000}


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
def test_batch_fc_with_an_empty_axis(sizes):
    s, n, i, o = sizes
    x, w, b = normal(s, n, i), normal(s, i, o), normal(s, o)
    assert_close(jaxops.batch_fc(x, w, b), x @ w + b[:, None])


def test_batch_fc_under_transforms():
    def ours(x, w, b):
        return jaxops.batch_fc(x, w, b, activation="tanh", slot_axis=1)

    def plain(x, w, b):
        return np.tanh(np.einsum("nsi,sio->nso", x, w) + b)

    check_transforms(ours, plain, normal(1, 2, 3), normal(2, 3, 4) / 2, normal(2, 4))


@settings(max_examples=25)
@given(*(numpy_strategies.arrays(np.int32, shape) for shape in [(2, 3, 4), (2, 4, 5), (2, 5)]))
def test_batch_fc_is_exact_for_integers(x, w, b):
    assert_identical(jaxops.batch_fc(x, w, b), x @ w + b[:, None])


def test_the_simple_layers_take_second_derivatives_under_vmap():
    def ours(x, w):
        return jaxops.reduce_sum(jaxops.reduce_max(jaxops.batch_fc(x, w, activation="tanh"), 2))

    def plain(x, w):
        return jnp.tanh(x @ w).max(2).sum()

    args = normal(2, 3, 2), normal(4, 2, 2, 5)
    assert_close(*(jax.jit(jax.vmap(jax.hessian(f), (None, 0)))(*args) for f in (ours, plain)))


def test_a_second_eager_call_does_not_compile():
    def call():
        y = jaxops.batch_fc(normal(2, 3, 5), normal(2, 5, 11), activation=lambda x: x * x)
        return jaxops.reduce_max(y, [0, 1])

    with compilations() as first:
        call()
    with compilations() as second:
        call()
    assert first
    assert not second
