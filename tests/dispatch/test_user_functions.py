"""A caller's own function gives what it computes now, although our `jit`s cache by identity."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.support.programs import compilations

pytestmark = pytest.mark.optimize(False)

WEIGHTS = jaxops.LSTMWeights(*(np.full(shape, 0.5, "f") for shape in [(1, 4), (1, 4), 4]))
X, TABLE = np.ones((1, 2, 1), "f"), np.ones((3, 1), "f")


def with_activation(read):
    def activation(x):
        return jnp.tanh(read() * x)

    return lambda: jaxops.lstm(WEIGHTS, X, activation_fn=activation)[1]


def with_schedule(read):
    tx = optax.sgd(lambda step: read())
    return lambda: jaxops.update_rows(tx, TABLE, tx.init(TABLE), [1], TABLE[:1])[0]


@pytest.mark.parametrize("make", [with_activation, with_schedule])
@pytest.mark.parametrize("kind", [float, lambda x: jnp.full(1, x)], ids=["number", "array"])
def test_a_changed_setting_is_seen_and_an_unchanged_one_compiles_nothing(make, kind):
    settings = [kind(0.25)]
    call = make(lambda: settings[-1])
    before = call()
    with compilations() as events:
        np.testing.assert_array_equal(call(), before)
    assert not events
    settings.append(kind(0.5))
    expected = make(lambda: kind(0.5))()
    assert not np.array_equal(expected, before)
    np.testing.assert_array_equal(call(), expected)


@pytest.mark.parametrize("make", [with_activation, with_schedule])
def test_a_traced_setting_has_its_gradient_and_does_not_leak(make):
    def total(setting):
        return make(lambda: setting)().sum()

    with jax.checking_leaks():
        slope = jax.jit(jax.grad(total))(0.5)
    np.testing.assert_allclose(slope, (total(0.51) - total(0.49)) / 0.02, rtol=1e-3)


def test_a_constant_in_a_nested_jit_is_seen():
    rates = [jnp.full(1, 0.25)]
    call = with_schedule(lambda: jax.jit(lambda: rates[-1] * 1)())
    assert call()[1] == 0.75
    rates.append(jnp.full(1, 0.5))
    assert call()[1] == 0.5


def test_a_traced_rate_works_with_a_state_restored_as_numpy():
    state = jax.device_get(optax.sgd(1.0, momentum=0.5).init(TABLE))

    def step(rate):
        tx = optax.sgd(rate, momentum=0.5)
        return jaxops.update_rows(tx, TABLE, state, [1], TABLE[:1], implementation="xla")[0]

    assert jax.jit(step)(0.25).tolist() == [[1], [0.75], [1]]
