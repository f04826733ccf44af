"""Stacked, bidirectional and ragged LSTMs give PyTorch's outputs, states and gradients."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops import convert
from tests.support.cases import assert_close

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

STEPS, FEATURES, HIDDEN = 11, 7, 19
LENGTHS = np.array([4, 11, 1, 7, 7])
PADDING = np.arange(STEPS)[:, None] >= LENGTHS


def make_module(num_layers, bidirectional, **options):
    torch.manual_seed(0)
    return torch.nn.LSTM(FEATURES, HIDDEN, num_layers, bidirectional=bidirectional, **options)


def run_packed(module, x, state=None):
    packed = pack_padded_sequence(x, torch.tensor(LENGTHS), enforce_sorted=False)
    ys, state = module(packed, state)
    return state, pad_packed_sequence(ys)[0]


def to_carries(module, h, c):
    """PyTorch stacks its states along one axis, by layer and then by direction."""
    shape = module.num_layers, -1, *h.shape[1:]
    h, c = (state.detach().numpy().reshape(shape) for state in (h, c))
    return [list(map(jaxops.LSTMCarry, *row)) for row in zip(c, h, strict=True)]


def with_nan_padding(x):
    return np.where(PADDING[..., None], np.nan, x.detach().numpy())


@pytest.mark.parametrize(
    ("num_layers", "bidirectional", "time_major"),
    [(3, True, True), (2, True, False), (2, False, False)],
)
def test_outputs_states_and_gradients(num_layers, bidirectional, time_major, implementation):
    module, directions = make_module(num_layers, bidirectional), 1 + bidirectional
    x = torch.randn(STEPS, len(LENGTHS), FEATURES, requires_grad=True)
    shape = num_layers * directions, len(LENGTHS), HIDDEN
    h0, c0 = (torch.randn(shape, requires_grad=True) for _ in range(2))
    (h, c), ys = run_packed(module, x, (h0, c0))
    d_h, d_c, d_ys = map(torch.randn_like, (h, c, ys))
    torch.autograd.backward((h, c, ys), (d_h, d_c, d_ys))
    # The two biases have the same gradient as ours, and the converter adds them.
    grads = {name: p.grad * ("bias_hh" not in name) for name, p in module.named_parameters()}

    def lay_out(a):
        return a if time_major else a.swapaxes(0, 1)

    def function(layers, x, carries):
        options = {"time_major": time_major, "implementation": implementation}
        carries, ys = jaxops.stacked_lstm(
            layers, lay_out(x), initial_carry=carries, seq_lengths=LENGTHS, **options
        )
        return carries, lay_out(ys)

    @jax.jit
    def both(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback((to_carries(module, d_h, d_c), with_nan_padding(d_ys)))

    layers = convert.from_torch(module.state_dict())
    results, gradients = both(layers, with_nan_padding(x), to_carries(module, h0, c0))
    assert_close(results, (to_carries(module, h, c), ys.detach().numpy()))
    d_carries = to_carries(module, h0.grad, c0.grad)
    assert_close(gradients, (convert.from_torch(grads), x.grad.numpy(), d_carries))


@pytest.mark.parametrize("training", [False, True])
def test_the_modules_drop_what_pytorch_drops(training):
    """At a rate of 1 the masks are the same, whatever the keys."""
    module = make_module(2, True, dropout=1.0).train(training)
    x = torch.randn(STEPS, len(LENGTHS), FEATURES)
    state, ys = run_packed(module, x)
    expected = to_carries(module, *state), ys.detach().numpy()

    layers = convert.from_torch(module.state_dict())
    options = {"dropout": 1.0, "deterministic": not training, "time_major": True}
    model = jaxops.nnx.LSTM.from_weights(layers, **options, rngs=nnx.Rngs(0))
    assert_close(model(x.numpy(), seq_lengths=LENGTHS), expected)
    model, variables = jaxops.linen.LSTM.from_weights(layers, **options)
    rngs = {"dropout": jax.random.key(0)}
    assert_close(model.apply(variables, x.numpy(), seq_lengths=LENGTHS, rngs=rngs), expected)


def test_a_new_module_goes_to_pytorch():
    options = {"bidirectional": True, "time_major": True, "bias_init": nnx.initializers.normal(1)}
    model = jaxops.nnx.LSTM(FEATURES, HIDDEN, num_layers=2, **options, rngs=nnx.Rngs(0))
    module = make_module(2, True)
    module.load_state_dict(jax.tree.map(torch.from_numpy, convert.to_torch(model.to_weights())))
    x = torch.randn(STEPS, len(LENGTHS), FEATURES)
    assert_close(
        model(x.numpy(), seq_lengths=LENGTHS)[1], run_packed(module, x)[1].detach().numpy()
    )


def test_tensors_of_integers_serve_as_lengths_and_are_range_checked():
    weights = jaxops.lstm_init(jax.random.key(0), FEATURES, HIDDEN)
    x, lengths = torch.ones(len(LENGTHS), STEPS, FEATURES), torch.tensor(LENGTHS)
    _, outputs = jaxops.lstm(weights, x, seq_lengths=lengths)
    np.testing.assert_array_equal(outputs.any(axis=-1), ~PADDING.T)
    with pytest.raises(ValueError, match=r"x holds \d+, which does not fit int32"):
        jaxops.reduce_sum(lengths << 40)
