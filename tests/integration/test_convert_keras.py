"""`jaxops.convert` against Keras's own layers."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import pytest

import jaxops
from jaxops import convert
from tests.convert.stacks import HIDDEN, LENGTHS, STEPS, X, outputs, random_layers
from tests.support.cases import assert_close

pytestmark = pytest.mark.optimize(False)


def lstm(units=HIDDEN, **options):
    return keras.layers.LSTM(units, return_sequences=True, **options)


def randomize(model):
    """Keras's own biases are alike for three gates, which would hide their order."""
    model.build(X.shape)
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(size=w.shape, scale=0.5) for w in model.weights])
    return model


MODELS = {
    "one": lstm,
    "both directions": lambda **options: keras.layers.Bidirectional(lstm(**options)),
    "stack": lambda **options: keras.Sequential(
        [keras.layers.Bidirectional(lstm(**options)), keras.layers.Dropout(0.5), lstm(2, **options)]
    ),
}


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_from_and_to(name, use_bias):
    # Keras's orthogonal initializer is slow to compile, and its values are replaced.
    zeros = dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "zeros")
    model = randomize(MODELS[name](use_bias=use_bias, **zeros))
    weights = model.get_weights()
    layers = convert.from_keras(weights)
    assert_close(outputs(layers), model(X))

    model.set_weights([np.zeros_like(array) for array in weights])
    model.set_weights(convert.to_keras(layers, use_bias=use_bias))
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("reset_after", [True, False])
def test_grus_from_and_to(reset_after, use_bias):
    def gru(units):
        zeros = dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "zeros")
        options = {"reset_after": reset_after, "use_bias": use_bias, "return_sequences": True}
        return keras.layers.GRU(units, **options, **zeros)

    model = randomize(keras.Sequential([keras.layers.Bidirectional(gru(HIDDEN)), gru(2)]))
    weights, expected = model.get_weights(), model(X)
    layers = convert.from_keras(weights, reset_after=None if use_bias else reset_after)
    assert_close(outputs(layers), expected)

    model.set_weights([np.zeros_like(array) for array in weights])
    model.set_weights(convert.to_keras(layers, use_bias=use_bias, reset_after=reset_after))
    assert_close(model(X), expected)


# The mask is given to each layer, so none has to hand it on.
@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
def test_variables_by_layer_with_a_mask():
    model = randomize(keras.Sequential([lstm(), keras.layers.Bidirectional(lstm(use_bias=False))]))
    layers = convert.from_keras([layer.weights for layer in model.layers])
    mask = np.arange(STEPS) < LENGTHS[:, None]
    first, second = model.layers
    assert_close(outputs(layers, mask=mask), second(first(X, mask=mask), mask=mask))


def test_go_backwards_is_reverse_with_the_outputs_flipped():
    model = randomize(lstm(go_backwards=True))
    assert_close(outputs(convert.from_keras(model.weights), reverse=True)[:, ::-1], model(X))


def test_hard_sigmoid_is_jaxs():
    model = randomize(lstm(recurrent_activation="hard_sigmoid"))
    assert_close(outputs(convert.from_keras(model.weights), gate_fn=jax.nn.hard_sigmoid), model(X))


def test_a_folded_forget_bias_gives_keras_the_same_model():
    ours, model = jaxops.nnx.LSTM.from_weights(random_layers(1), forget_bias=1.0), randomize(lstm())
    model.set_weights(convert.to_keras(ours.to_weights(fold_forget_bias=True)))
    assert_close(ours(X)[1], model(X))
