"""The GRU against its equations under `lax.scan`, and recurrent dropout for both kinds."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.common import cells
from tests.support.cases import TOLERANCES, assert_close, assert_same, make_case
from tests.support.cells import EVERY_RULE, CellCase, assert_matches_scan, case_of
from tests.support.matrix_cases import normal
from tests.support.programs import quick_jit
from tests.support.transforms import loss

pytestmark = [pytest.mark.optimize(False), pytest.mark.version_independent(except_for="simd")]

X, STATE = normal(5, 6, 3), normal(5, 7)
AFTER = jaxops.GRUWeights(normal(3, 21), normal(7, 21) / 3, normal(21), normal(7))
BEFORE = AFTER._replace(recurrent_bias=None)
FORMS = pytest.mark.parametrize("weights", [AFTER, BEFORE], ids=["after", "before"])


def plain_step(weights, h, x):
    kernel, recurrent, bias, c = weights
    if c is not None:
        return cells.gru({"W": kernel, "U": recurrent, "b": bias, "c": c}, h, x)
    w = {"W": kernel, "U": recurrent[:, :14], "V": recurrent[:, 14:], "b": bias}
    return cells.gru_reset_before(w, h, x)


class GRUCase(CellCase):
    def run(self, implementation, weights, h, reset_carry, x):
        def lay_out(tree):
            swap = self.options.get("time_major")
            return jax.tree.map(lambda a: a.swapaxes(0, 1), tree) if swap else tree

        options = {"implementation": implementation, **lay_out(self.flags), **self.options}
        h, ys = jaxops.gru(weights, lay_out(x), initial_carry=h, reset_carry=reset_carry, **options)
        return h, lay_out(ys)


@FORMS
@pytest.mark.parametrize(
    "options",
    [{}, EVERY_RULE, {"reverse": True, "time_major": True, "checkpoint_every": 4, **EVERY_RULE}],
    ids=["defaults", "every rule", "reversed chunks"],
)
def test_values_and_gradients(weights, options, implementation):
    assert_matches_scan(GRUCase(*case_of(plain_step, weights, STATE, X, **options)), implementation)


@FORMS
def test_the_cell_replays_the_sequence(weights, implementation):
    resets, options = X[..., 0] > 0.5, {"reset_carry": STATE[0], "implementation": implementation}
    h, ys = None, []
    for t in range(6):
        h, y = jaxops.gru_cell(weights, h, X[:, t], reset=resets[:, t], **options)
        ys.append(y)
    assert_same((h, jnp.stack(ys, 1)), jaxops.gru(weights, X, resets=resets, **options))


@FORMS
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_gru_keeps_its_carry_in_float32(weights, dtype, implementation):
    narrow = jax.tree.map(lambda a: a.astype(jnp.dtype(dtype)), (weights, X))
    run = functools.partial(jaxops.gru, initial_carry=STATE, implementation=implementation)
    h, ys = run(*narrow)
    assert (h.dtype, ys.dtype) == (jnp.float32, dtype)
    assert [a.dtype for a in jaxops.gru_cell(narrow[0], h, narrow[1][:, 0])] == [h.dtype, dtype]
    wide = jax.tree.map(lambda a: a.astype(np.float32), narrow)
    assert_close((h, ys), run(*wide), TOLERANCES[dtype])


def test_a_nearly_closed_update_gate_still_moves_a_narrow_grus_carry(implementation):
    bias = np.repeat([0, 7, 20], 4)  # z = 0.9991, which is 1 in bfloat16, and n = 1.
    weights = jaxops.GRUWeights(np.zeros((1, 12)), np.zeros((4, 12)), bias, np.zeros(4))
    args = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (weights, np.zeros((2000, 1))))
    h, _ = jaxops.gru(*args, implementation=implementation)
    np.testing.assert_allclose(h, 1 - (1 / (1 + np.exp(-7))) ** 2000, rtol=1e-3)


def test_other_activations(implementation):
    options = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": "relu"}
    h, _ = jaxops.gru_cell(AFTER, STATE, X[:, 0], implementation=implementation, **options)
    xr, xz, xn = np.split(X[:, 0] @ AFTER.kernel + AFTER.bias, 3, axis=1)
    hr, hz, hn = np.split(STATE @ AFTER.recurrent_kernel, 3, axis=1)
    r, z = np.clip((xr + hr) / 6 + 0.5, 0, 1), np.clip((xz + hz) / 6 + 0.5, 0, 1)
    assert_close(h, z * STATE + (1 - z) * np.maximum(xn + r * (hn + AFTER.recurrent_bias), 0))


def test_new_weights():
    weights = jaxops.gru_init(jax.random.key(0), 300, 8)
    assert abs(weights.kernel.std() * 300**0.5 - 1) < 0.05
    for gate in np.split(weights.recurrent_kernel, 3, axis=1):
        np.testing.assert_allclose(gate.T @ gate, np.eye(8), atol=1e-5)
    assert not weights.bias.any()
    assert weights.recurrent_bias.tolist() == [0] * 8
    assert jaxops.gru_init(jax.random.key(0), 3, 8, reset_after=False).recurrent_bias is None


def test_a_stack_is_its_layers(cpu):
    top = BEFORE._replace(kernel=normal(14, 21) / 3)
    options = {"seq_lengths": [6, 2, 0, 5, 1]}
    carries, ys = jaxops.stacked_gru(
        [(AFTER, BEFORE), (top,)], X, initial_carry=[(STATE, None), (None,)], **options
    )
    forward, first = jaxops.gru(AFTER, X, initial_carry=STATE, **options)
    backward, second = jaxops.gru(BEFORE, X, reverse=True, **options)
    last, expected = jaxops.gru(top, jnp.concatenate([first, second], -1), **options)
    assert_same((carries, ys), ([(forward, backward), (last,)], expected))


@pytest.mark.parametrize(
    "weights", [AFTER, BEFORE, make_case().weights], ids=["after", "before", "LSTM"]
)
@pytest.mark.parametrize("time_major", [False, True])
def test_recurrent_dropout_drops_rows_of_the_recurrent_kernel(weights, time_major, implementation):
    is_gru = isinstance(weights, jaxops.GRUWeights)
    stacked, layer = (
        (jaxops.stacked_gru, jaxops.gru) if is_gru else (jaxops.stacked_lstm, jaxops.lstm)
    )
    resets, key = X[..., 0] > 1, jax.random.key(0)

    def dropped(weights, x, resets):
        x, resets = (x.swapaxes(0, 1), resets.T) if time_major else (x, resets)
        options = {"resets": resets, "time_major": time_major, "implementation": implementation}
        ys = stacked([(weights,)], x, recurrent_dropout=0.4, key=key, **options)[1]
        return ys.swapaxes(0, 1) if time_major else ys

    # A dropped unit's row of the kernel gets no gradient from that sequence, at any step.
    slopes = quick_jit(jax.jacrev(lambda w: dropped(w, X, resets).sum((1, 2))))(weights)
    keep = np.asarray(slopes.recurrent_kernel).any(axis=-1)
    assert 0.4 < keep.mean() < 0.8
    assert len(np.unique(keep, axis=0)) > 1

    def masked(weights, x, resets):
        def row(keep, x, resets):
            kernel = weights.recurrent_kernel * keep[:, None] / 0.6
            return layer(weights._replace(recurrent_kernel=kernel), x, resets=resets)[1]

        return jax.vmap(row)(keep, x, resets)

    actual, expected = (
        quick_jit(jax.value_and_grad(loss(f), (0, 1)))(weights, X, resets)
        for f in (dropped, masked)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [np.int32, bool])
def test_recurrent_dropout_on_inputs_that_are_not_floats(dtype, cpu):
    run = functools.partial(jaxops.stacked_gru, [(AFTER,)], recurrent_dropout=0.25)
    x, key = (2 * X).astype(dtype), jax.random.key(0)
    assert_same(run(x, key=key), run(x.astype(np.float32), key=key))


def test_each_layer_and_direction_has_its_own_recurrent_mask(cpu):
    layers = [[jaxops.gru_init(jax.random.key(0), i, 32)] * 2 for i in (3, 64)]

    def total(layers):
        return jaxops.stacked_gru(layers, X[0], recurrent_dropout=0.5, key=jax.random.key(1))[
            1
        ].sum()

    slopes = quick_jit(jax.grad(total))(layers)
    masks = [w.recurrent_kernel.any(axis=1) for layer in slopes for w in layer]
    assert len(np.unique(masks, axis=0)) == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jaxops.gru(make_case().weights, X),
            TypeError,
            "weights must be a GRUWeights, got LSTMWeights",
        ),
        (lambda: jaxops.gru(AFTER[:3], X), TypeError, "weights must be a GRUWeights"),
        (
            lambda: jaxops.lstm(AFTER, X),
            TypeError,
            "weights must be an LSTMWeights, got GRUWeights",
        ),
        (
            lambda: jaxops.stacked_lstm([(AFTER,)], X),
            TypeError,
            "layers[0][0] must be an LSTMWeights",
        ),
        (lambda: jaxops.stacked_gru([AFTER], X), TypeError, "layers[0] must be (forward,)"),
        (
            lambda: jaxops.gru(AFTER._replace(recurrent_bias=AFTER.bias), X),
            ValueError,
            "weights.recurrent_bias must have shape (7,)",
        ),
        (
            lambda: jaxops.gru(AFTER, X, initial_carry=(STATE, STATE)),
            ValueError,
            "initial_carry must have shape (5, 7)",
        ),
        (lambda: jaxops.gru_cell(AFTER, STATE[0], X[:, 0]), ValueError, "h must have shape (5, 7)"),
        (
            lambda: jaxops.gru(AFTER, X, reset_carry=STATE),
            ValueError,
            "reset_carry must have shape (7,)",
        ),
        (
            lambda: jaxops.stacked_gru([(AFTER,)], X, recurrent_dropout=0.1),
            ValueError,
            "recurrent_dropout=0.1 needs a key",
        ),
        (
            lambda: jaxops.stacked_gru([(AFTER,)], X, recurrent_dropout=2),
            ValueError,
            "recurrent_dropout must be between 0 and 1",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
