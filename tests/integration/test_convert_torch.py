"""`jaxops.convert` against PyTorch's own modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, parametrize, prune

import jaxops
from jaxops import convert
from tests.convert.stacks import FEATURES, HIDDEN, X, outputs, random_layers
from tests.support.cases import assert_close, assert_identical

pytestmark = pytest.mark.optimize(False)


def module(kind=torch.nn.LSTM, **options):
    torch.manual_seed(0)
    return kind(FEATURES, HIDDEN, **options)


def load(model, state_dict):
    model.load_state_dict({key: torch.from_numpy(array) for key, array in state_dict.items()})


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_in_a_larger_model(kind, bias, bidirectional):
    rnn = module(kind, num_layers=2, bias=bias, bidirectional=bidirectional, batch_first=True)
    model = torch.nn.ModuleDict({"rnn": rnn, "rnn2": module(), "head": torch.nn.Linear(2, 2)})
    expected = rnn(torch.from_numpy(X))[0].detach()
    layers = convert.from_torch(dict(model.named_parameters()), "rnn.")  # These require grad.
    assert_close(outputs(layers), expected.numpy())

    rnn.reset_parameters()
    load(rnn, convert.to_torch(layers, bias=bias))
    assert_close(rnn(torch.from_numpy(X))[0].detach().numpy(), expected.numpy())


@pytest.mark.parametrize("bias", [True, False])
def test_cell(bias):
    cell, x = module(torch.nn.LSTMCell, bias=bias), X[:, 0]

    def two_steps():
        h, c = cell(torch.from_numpy(x), cell(torch.from_numpy(x)))
        return c.detach().numpy(), h.detach().numpy()

    expected = two_steps()
    ((weights,),) = layers = convert.from_torch(cell.state_dict())
    carry, _ = jaxops.lstm_cell(weights, None, x)
    assert_close(jaxops.lstm_cell(weights, carry, x)[0], expected)

    cell.reset_parameters()
    load(cell, convert.to_torch(layers, bias=bias, cell=True))
    assert_close(two_steps(), expected)


@pytest.mark.parametrize("bias", [True, False])
def test_gru_cell(bias):
    cell, x = module(torch.nn.GRUCell, bias=bias), X[:, 0]

    def two_steps():
        return cell(torch.from_numpy(x), cell(torch.from_numpy(x))).detach().numpy()

    expected = two_steps()
    ((weights,),) = layers = convert.from_torch(cell.state_dict())
    h, _ = jaxops.gru_cell(weights, None, x)
    assert_close(jaxops.gru_cell(weights, h, x)[0], expected)

    cell.reset_parameters()
    load(cell, convert.to_torch(layers, bias=bias, cell=True))
    assert_close(two_steps(), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_types_are_kept(dtype):
    with jax.enable_x64(dtype == "float64"):
        layers = random_layers(1, dtype=jnp.dtype(dtype))
        lstm = module(dtype=getattr(torch, dtype))
        load(lstm, convert.to_torch(layers))
        assert_identical(convert.from_torch(dict(lstm.named_parameters())), layers)


def test_the_weights_do_not_follow_the_tensors_they_came_from():
    tensors = [torch.ones(shape) for shape in [(3, 20), (5, 20), (20,)]]
    layers = convert.from_keras(tensors)  # Nothing is transposed or added, so nothing else copies.
    for tensor in tensors:
        tensor.zero_()
    assert all(np.all(array) for array in jax.tree.leaves(layers))


def test_other_recurrent_modules_are_refused():
    normalized = parametrizations.weight_norm(module(), "weight_hh_l0")
    for model, message in [
        (module(proj_size=2), "projection .* 'weight_hr_l0'.* docs/cells.md"),
        (module(torch.nn.RNN), "as in a plain RNN.* docs/cells.md"),
        (normalized, "'parametrizations.weight_hh_l0.original0'"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_torch(model.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    ("apply", "remove"),
    [
        (lambda *args: prune.l1_unstructured(*args, amount=0.5), prune.remove),
        (torch.nn.utils.weight_norm, torch.nn.utils.remove_weight_norm),
        (torch.nn.utils.spectral_norm, torch.nn.utils.remove_spectral_norm),
        (parametrizations.orthogonal, parametrize.remove_parametrizations),
    ],
)
def test_computed_weights_are_refused_until_they_are_permanent(apply, remove):
    lstm = module(batch_first=True).eval()
    apply(lstm, "weight_hh_l0")
    expected = lstm(torch.from_numpy(X))[0].detach().numpy()
    with pytest.raises(ValueError, match=r"raw weights, .*weight_hh_l0"):
        convert.from_torch(lstm.state_dict())
    remove(lstm, "weight_hh_l0")
    assert_close(outputs(convert.from_torch(lstm.state_dict())), expected)


@pytest.mark.parametrize("target", [torch.float8_e4m3fn, "meta"])
def test_a_tensor_that_cannot_be_read_is_named(target):
    state_dict = module().state_dict()
    state_dict["weight_ih_l0"] = state_dict["weight_ih_l0"].to(target)
    with pytest.raises(TypeError, match="weight_ih_l0 must be a dense array of 16- to 64-bit"):
        convert.from_torch(state_dict)
