"""The manual's recipes for PyTorch's Elman and projected layers, against PyTorch."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jaxops
from tests.docs.test_documented_examples import python_blocks
from tests.support.cases import assert_close
from tests.support.matrix_cases import normal

X, LENGTHS = normal(3, 6, 4), [6, 2, 5]


@pytest.mark.parametrize(
    ("recipe", "make_module", "options"),
    [
        ("elman", torch.nn.RNN, {}),
        (
            "elman",
            functools.partial(torch.nn.RNN, nonlinearity="relu", bias=False),
            {"nonlinearity": jax.nn.relu},
        ),
        ("projected_lstm", functools.partial(torch.nn.LSTM, proj_size=5), {}),
    ],
    ids=["tanh", "relu with no bias", "projected"],
)
def test_a_recipe_in_both_directions(recipe, make_module, options, implementation):
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    exec(python_blocks("docs/cells.md")[-1], names)
    torch.manual_seed(0)
    module = make_module(4, 7, batch_first=True, bidirectional=True)
    start = normal(2, 3, 7) if recipe == "elman" else (normal(2, 3, 5), normal(2, 3, 7))

    packed = pack_padded_sequence(torch.tensor(X), LENGTHS, batch_first=True, enforce_sorted=False)
    packed, last = module(packed, jax.tree.map(torch.tensor, start))
    outputs, _ = pad_packed_sequence(packed, batch_first=True)
    outputs.square().sum().backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}

    def loss(state_dict):
        run = functools.partial(names[recipe], state_dict, x=X, seq_lengths=LENGTHS, **options)
        run = functools.partial(run, implementation=implementation)
        forward, ys = run(jax.tree.map(lambda a: a[0], start))
        backward, reversed_ys = run(
            jax.tree.map(lambda a: a[1], start), layer="l0_reverse", reverse=True
        )
        ys = jnp.concatenate([ys, reversed_ys], axis=-1)
        return jnp.sum(ys**2), (jax.tree.map(lambda *a: jnp.stack(a), forward, backward), ys)

    state_dict = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    expected = jax.tree.map(lambda tensor: tensor.detach().numpy(), (gradients, (last, outputs)))
    assert_close(jax.grad(loss, has_aux=True)(state_dict), expected)
