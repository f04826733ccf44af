"""The activation functions, and their table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.cases import assert_close
from tests.support.matrix_cases import normal

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.optimize(False),
    pytest.mark.version_independent,
]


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
