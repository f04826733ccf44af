"""Lazy Adam against PyTorch's `SparseAdam`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jaxops
from tests.support.matrix_cases import normal

pytestmark = pytest.mark.optimize(False)


def test_they_differ_only_in_where_epsilon_is_added():
    start, batches = normal(5, 2), [[0, 3, 3], [1, 3, 4], [0, 1, 2]]
    grads = 1e-7 * normal(3, 3, 2, seed=1)
    embed = torch.nn.Embedding.from_pretrained(torch.tensor(start), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(embed.parameters(), lr=0.1)
    for ids, row_grads in zip(batches, grads, strict=True):
        optimizer.zero_grad()
        embed(torch.tensor(ids)).backward(torch.tensor(row_grads))
        optimizer.step()

    def error(eps):
        tx = optax.inject_hyperparams(optax.adam)(0.1, eps=eps)
        both = start, tx.init(start)
        for ids, row_grads in zip(batches, grads, strict=True):
            both = jaxops.update_rows(tx, *both, ids, row_grads)
        return np.abs(both[0] - embed.weight.detach().numpy()).max()

    assert error(lambda count: 1e-8 / jnp.sqrt(1 - 0.999 ** (count + 1))) < 1e-5
    assert error(1e-8) > 0.01
