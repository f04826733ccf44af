"""The PPO example learns its task, which a policy with no memory cannot."""

import functools
import re
import sys

import flax.linen as nn
import jax
import pytest

from examples import recurrent_ppo


@pytest.mark.long
def test_it_learns_to_remember(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["recurrent_ppo.py", "--seeds", "2"])
    recurrent_ppo.main()
    returns = re.findall(r"return ([\d.]+), .* Chance is 0.25", capsys.readouterr().out)
    assert len(returns) == 2
    assert min(map(float, returns)) > 0.9


def test_with_no_memory_it_stays_at_chance():
    class Forgetful(nn.Module):
        def __call__(self, carry, steps):
            return carry, steps[0]

    agent = recurrent_ppo.Agent(Forgetful())
    train = functools.partial(recurrent_ppo.train, agent, recurrent_ppo.UPDATES, lambda: None)
    assert abs(jax.jit(train)(jax.random.key(0))[-10:].mean() - 0.25) < 0.05
