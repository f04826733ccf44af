"""The LSTM kernel's gradients of the weights, over very many steps."""

import jax
import numpy as np
import pytest

import jaxops

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.version_independent]


@jax.jit
@jax.grad
def gradients(weights, x):
    return 0.1 * jaxops.lstm(weights, x, implementation="simd")[1].sum()


@pytest.mark.parametrize(("batch", "steps"), [(1, 10**6), (10**6, 1)])
def test_a_million_equal_steps_have_a_million_times_the_gradient(batch, steps):
    """The forget gate is shut and h is not fed back, so each step is like the first."""
    zeros, bias = np.zeros((3, 4), np.float32), np.float32([0, -100, 1, 0])
    weights = jaxops.LSTMWeights(zeros[:1], zeros[:1], bias, zeros[:, :1])
    many, one = (gradients(weights, np.ones((*n, 1), "f4")) for n in [(batch, steps), (1, 1)])
    for pick in lambda d: d.kernel[0, 2:], lambda d: d.bias[2:], lambda d: d.peephole[2]:
        np.testing.assert_allclose(pick(many), 10**6 * pick(one), rtol=1e-4)
