"""Trains a GRU policy with PPO on a memory task, for several seeds at once, in one jitted program.

An episode shows one of four cues at its first step, then random distractors, and after a random
delay asks for the cue. A policy with no memory is right one time in four.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from rich.progress import Progress

import jaxops.linen

CUES = 4
SHORTEST, LONGEST = 4, 12  # Steps from the cue to the question.

HIDDEN = 128
ENVIRONMENTS = 32
ROLLOUT = 64
UPDATES = 40
EPOCHS = 4
MINIBATCHES = 2
LEARNING_RATE = 3e-3
DISCOUNT, TRACE_DECAY = 0.99, 0.95
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.5, 0.01


class Episode(NamedTuple):
    cue: Array
    steps_left: Array
    is_first: Array


def new_episode(key: Array) -> Episode:
    cue_key, delay_key = jax.random.split(key)
    delay = jax.random.randint(delay_key, (), SHORTEST, LONGEST + 1)
    return Episode(jax.random.randint(cue_key, (), 0, CUES), delay, jnp.array(True))


def observe(key: Array, episode: Episode) -> Array:
    """A symbol, whether it is the cue, and whether the answer is due."""
    symbol = jnp.where(episode.is_first, episode.cue, jax.random.randint(key, (), 0, CUES))
    flags = jnp.array([episode.is_first, episode.steps_left == 0], jnp.float32)
    return jnp.concatenate([jax.nn.one_hot(symbol, CUES), flags])


def env_step(key: Array, episode: Episode, action: Array) -> tuple[Episode, Array, Array]:
    """The next state, the reward, and whether the episode is done. A new one then begins."""
    done = episode.steps_left == 0
    going_on = Episode(episode.cue, episode.steps_left - 1, jnp.array(False))
    following = jax.tree.map(functools.partial(jnp.where, done), new_episode(key), going_on)
    return following, jnp.float32(done & (action == episode.cue)), done


class ScannedRNN(nn.Module):
    """With Flax alone, this is an `nn.scan` that zeroes the carry wherever an episode begins."""

    @nn.compact
    def __call__(self, carry: Array, steps: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs, resets = steps
        rnn = jaxops.linen.RNN(nn.GRUCell(HIDDEN), time_major=True, return_carry=True)
        return rnn(inputs, initial_carry=carry, resets=resets)


class Agent(nn.Module):
    memory: nn.Module

    @nn.compact
    def __call__(self, carry: Array, observations: Array, resets: Array) -> tuple[Array, ...]:
        """From [time, environments, ...] to the last carry, log-probabilities and values."""
        carry, features = self.memory(carry, (nn.relu(nn.Dense(HIDDEN)(observations)), resets))
        heads = nn.Dense(CUES + 1, kernel_init=nn.initializers.orthogonal(0.01))(features)
        return carry, nn.log_softmax(heads[..., :CUES]), heads[..., CUES]


class Rollout(NamedTuple):
    """Each is [time, environments, ...]."""

    observations: Array
    resets: Array
    actions: Array
    log_probs: Array
    values: Array
    rewards: Array
    dones: Array


def act(apply: Callable, state: tuple[Array, Episode], key: Array) -> tuple[Any, Rollout]:
    carry, episodes = state
    observe_key, action_key, env_key = jax.random.split(key, 3)
    observations = jax.vmap(observe)(jax.random.split(observe_key, ENVIRONMENTS), episodes)
    carry, (log_probs,), (values,) = apply(carry, observations[None], episodes.is_first[None])
    actions = jax.random.categorical(action_key, log_probs)
    keys = jax.random.split(env_key, ENVIRONMENTS)
    following, rewards, dones = jax.vmap(env_step)(keys, episodes, actions)
    taken = chosen(log_probs, actions)
    step = Rollout(observations, episodes.is_first, actions, taken, values, rewards, dones)
    return (carry, following), step


def chosen(log_probs: Array, actions: Array) -> Array:
    return jnp.sum(log_probs * jax.nn.one_hot(actions, CUES), axis=-1)


def estimate_advantages(rollout: Rollout, last_values: Array) -> Array:
    def step(later: tuple[Array, Array], now: Rollout) -> tuple[Any, Array]:
        next_advantages, next_values = later
        future = DISCOUNT * (next_values + TRACE_DECAY * next_advantages)
        advantages = now.rewards + jnp.where(now.dones, 0, future) - now.values
        return (advantages, now.values), advantages

    return lax.scan(step, (jnp.zeros_like(last_values), last_values), rollout, reverse=True)[1]


def loss(apply: Callable, carry: Array, rollout: Rollout, advantages: Array) -> Array:
    _, log_probs, values = apply(carry, rollout.observations, rollout.resets)
    ratios = jnp.exp(chosen(log_probs, rollout.actions) - rollout.log_probs)
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gains = jnp.minimum(ratios * scaled, ratios.clip(1 - CLIP, 1 + CLIP) * scaled)
    errors = (values - rollout.values - advantages) ** 2
    entropies = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
    return jnp.mean(VALUE_WEIGHT * errors - gains - ENTROPY_WEIGHT * entropies)


def train(agent: Agent, updates: int, report: Callable[[], None], key: Array) -> Array:
    """One seed's whole run. Returns the mean return of the episodes in each rollout."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(LEARNING_RATE))

    def bound(params: Any) -> Callable:
        return functools.partial(agent.apply, params)

    def learn(data: tuple, learner: tuple, columns: Array) -> tuple[Any, None]:
        (params, optimizer_state), (carry, *sequences) = learner, data
        batch = carry[columns], *jax.tree.map(lambda a: a[:, columns], sequences)
        gradients = jax.grad(lambda params: loss(bound(params), *batch))(params)
        changes, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    def update(both: tuple, key: Array) -> tuple[Any, Array]:
        learner, before = both
        act_key, last_key, order_key = jax.random.split(key, 3)
        step = functools.partial(act, bound(learner[0]))
        after, rollout = lax.scan(step, before, jax.random.split(act_key, ROLLOUT))
        data = before[0], rollout, estimate_advantages(rollout, step(after, last_key)[1].values)
        columns = jnp.tile(jnp.arange(ENVIRONMENTS), (EPOCHS, 1))
        columns = jax.random.permutation(order_key, columns, axis=1, independent=True)
        minibatches = columns.reshape(EPOCHS * MINIBATCHES, -1)
        learner, _ = lax.scan(functools.partial(learn, data), learner, minibatches)
        jax.debug.callback(report)
        return (learner, after), rollout.rewards.sum() / rollout.dones.sum()

    init_key, episode_key, update_key = jax.random.split(key, 3)
    carry = jnp.zeros((ENVIRONMENTS, HIDDEN))
    episodes = jax.vmap(new_episode)(jax.random.split(episode_key, ENVIRONMENTS))
    blank = jnp.zeros((1, ENVIRONMENTS, CUES + 2))
    # Batched by vmap, the orthogonal initialisers' QRs can deadlock jaxlib on a CPU with few cores.
    params = sequential_vmap(agent.init)(init_key, carry, blank, episodes.is_first[None])
    start = (params, optimizer.init(params)), (carry, episodes)
    return lax.scan(update, start, jax.random.split(update_key, updates))[1]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=positive, default=4, help="agents to train at once")
    parser.add_argument("--updates", type=positive, default=UPDATES, help="rollouts for each")
    args = parser.parse_args()

    start = time.perf_counter()
    with Progress(transient=True) as progress:
        report = functools.partial(progress.advance, progress.add_task("PPO", total=args.updates))
        run = jax.vmap(functools.partial(train, Agent(ScannedRNN()), args.updates, report))
        returns = jax.jit(run)(jax.random.split(jax.random.key(0), args.seeds)).tolist()
    steps = args.updates * ROLLOUT * ENVIRONMENTS
    print(f"Trained on {steps:,} steps for each seed in {time.perf_counter() - start:.0f} s.")
    for seed, curve in enumerate(returns):
        print(
            f"Seed {seed}: return {curve[-1]:.2f}, from {curve[0]:.2f}. Chance is {1 / CUES:.2f}."
        )


if __name__ == "__main__":
    main()
