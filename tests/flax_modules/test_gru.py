"""The `GRU` modules, and what they gained together with the `LSTM` modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.support.cases import assert_identical, assert_same
from tests.support.matrix_cases import normal

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

X, KEY = normal(2, 5, 3), jax.random.key(0)
SIZES = {"bidirectional": [True, False], "reset_after": [True, False]}


def test_the_parameter_tree_does_not_change():
    after = {"kernel": (3, 12), "recurrent_kernel": (4, 12), "bias": (12,), "recurrent_bias": (4,)}
    before = {"kernel": (8, 18), "recurrent_kernel": (6, 18), "bias": (18,)}
    trees = [
        nnx.to_pure_dict(nnx.state(jaxops.nnx.GRU(3, [4, 6], **SIZES, rngs=nnx.Rngs(0)))),
        jaxops.linen.GRU([4, 6], **SIZES).init(KEY, X)["params"],
    ]
    for tree in trees:
        expected = {"forward_0": after, "backward_0": after, "forward_1": before}
        assert jax.tree.map(jnp.shape, tree) == expected
        gate = tree["forward_0"]["recurrent_kernel"][:, 4:8]
        np.testing.assert_allclose(gate.T @ gate, np.eye(4), atol=1e-5)


def test_both_modules_run_the_stack_on_the_weights_that_they_are_given():
    layers = jaxops.nnx.GRU(3, [4, 6], **SIZES, rngs=nnx.Rngs(0)).to_weights()
    layers = jax.tree.map(lambda a: normal(*a.shape) / 2, layers)
    expected = jaxops.stacked_gru(layers, X, seq_lengths=[5, 2])
    model, (twin, variables) = (m.GRU.from_weights(layers) for m in (jaxops.nnx, jaxops.linen))
    assert_same(model(X, seq_lengths=[5, 2]), expected)
    assert_same(twin.apply(variables, X, seq_lengths=[5, 2]), expected)
    assert_identical(twin.bind(variables).to_weights(), layers)
    with pytest.raises(TypeError, match="must be an LSTMWeights, got GRUWeights"):
        jaxops.nnx.LSTM.from_weights(layers)


def bound(framework, kind, **options):
    if framework == "nnx":
        return getattr(jaxops.nnx, kind)(3, 4, **options, rngs=nnx.Rngs(0))
    model = getattr(jaxops.linen, kind)(4, **options)
    return model.bind(model.init(KEY, X, deterministic=True), rngs={"dropout": KEY})


@pytest.mark.parametrize(
    ("framework", "kind", "options"),
    [
        ("nnx", "GRU", {"time_major": True}),
        ("nnx", "LSTM", {}),
        ("linen", "GRU", {"dtype": jnp.bfloat16}),
        ("linen", "LSTM", {"time_major": True}),
    ],
)
def test_steps_in_a_scan_replay_the_sequence(framework, kind, options):
    model, resets = bound(framework, kind, num_layers=2, **options), X[..., 0] > 0.5
    steps = X.swapaxes(0, 1), resets.T
    last, ys = jax.lax.scan(
        lambda c, s: model.step(c, s[0], reset=s[1]), model.zero_carry(2), steps
    )
    x, resets, ys = (*steps, ys) if model.time_major else (X, resets, ys.swapaxes(0, 1))
    assert_same((last, ys), model(x, resets=resets))


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_recurrent_dropout_acts_in_training_from_the_second_step(framework, kind):
    model = bound(framework, kind, recurrent_dropout=0.5)
    trained, evaluated = (model(X, deterministic=flag)[1] for flag in (False, True))
    assert_same(evaluated, bound(framework, kind)(X)[1])
    assert_same(trained[:, 0], evaluated[:, 0])
    assert not np.allclose(trained[:, 1], evaluated[:, 1], atol=1e-3)
    with pytest.raises(ValueError, match="step cannot keep the mask of recurrent_dropout"):
        model.step(None, X[:, 0], deterministic=False)


@pytest.mark.parametrize("option", ["bidirectional", "reverse"])
def test_step_refuses_a_backward_direction(option):
    with pytest.raises(ValueError, match="step cannot run a direction that starts from the end"):
        bound("nnx", "GRU", **{option: True}).step(None, X[:, 0])
