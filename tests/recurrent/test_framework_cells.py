"""Equinox's and Haiku's own cells. tests/flax_modules has Flax's."""

import equinox as eqx
import haiku as hk
import jax
import pytest

from tests.support.cells import EVERY_RULE, assert_matches_scan, case_of
from tests.support.matrix_cases import normal

pytestmark = pytest.mark.version_independent(except_for="simd")

X, STATE = normal(5, 6, 3), normal(5, 4)


def test_equinox_gru(implementation):
    cell = eqx.nn.GRUCell(3, 4, key=jax.random.key(0))
    case = case_of(lambda cell, h, x: (cell(x, h),) * 2, cell, STATE, X, **EVERY_RULE)
    assert_matches_scan(case, implementation)


def test_equinox_lstm(implementation):
    def step(cell, carry, x):
        h, c = cell(x, carry)
        return (h, c), h

    cell = eqx.nn.LSTMCell(3, 4, key=jax.random.key(0))
    case = case_of(step, cell, (STATE, STATE[::-1]), X, reverse=True, **EVERY_RULE)
    assert_matches_scan(case, implementation)


@pytest.mark.parametrize(
    "make_core",
    [hk.GRU, hk.LSTM, hk.VanillaRNN, lambda n: hk.DeepRNN([hk.GRU(n), jax.nn.relu, hk.LSTM(n)])],
    ids=["GRU", "LSTM", "VanillaRNN", "DeepRNN"],
)
def test_haiku(make_core, implementation):
    carry = hk.transform(lambda: make_core(4).initial_state(5)).apply({}, None)
    carry = jax.tree.map(lambda _: STATE, carry)
    core = hk.without_apply_rng(hk.transform(lambda carry, x: make_core(4)(x, carry)[::-1]))
    weights = jax.eval_shape(core.init, jax.random.key(0), carry, X[:, 0])
    weights = jax.tree.map(lambda like: normal(*like.shape) / 2, weights)
    assert_matches_scan(case_of(core.apply, weights, carry, X, **EVERY_RULE), implementation)
