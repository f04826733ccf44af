"""Every transform gives what it gives for a plain scan, and keeps the kernel where it should."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.support import transforms
from tests.support.cases import assert_close, make_case
from tests.support.programs import BOTH_PASSES, QUICK, quick_jit, simd_passes

pytestmark = pytest.mark.optimize(False)

FORWARD_MODE = [
    name
    for name, steps in transforms.MATRIX.items()
    if {transforms.jvp, jax.jacfwd, jax.hessian} & {*steps}
]


def expected(name):
    """The transforms that change no value are left out, so that cases share a program."""
    neutral = jax.checkpoint, transforms.shard_map, transforms.unchecked_shard_map
    return plain_under(*(t for t in transforms.MATRIX[name] if t not in neutral))


@functools.cache
def plain_under(*outermost_first):
    function = transforms.plain_lstm
    for transform in reversed(outermost_first):
        function = transform(function)
    return quick_jit(function)(*transforms.example())


@pytest.mark.parametrize("name", transforms.MATRIX)
@pytest.mark.version_independent(except_for="simd|xla-grad]|xla-grad.of.shard_map")
def test_transform(name, implementation):
    # The kernel is left to be chosen, so that the guard around it is transformed too.
    lstm = transforms.lstm_on(None if implementation == "simd" else implementation)
    function, args = transforms.transformed(name, lstm), transforms.example()
    compiled = function.lower(*args).compile(QUICK)
    assert_close(compiled(*args), expected(name))
    listed = {choice.implementation for choice in jaxops.explain(function, *args)}
    passes = simd_passes(compiled.as_text())
    if implementation == "xla" or name in FORWARD_MODE:
        assert (listed, passes) == ({"xla"}, set())
    elif name in ("vmap of grad, over data", "linearize"):
        assert (listed, passes) == ({"simd", "xla"}, set() if name == "linearize" else {"forward"})
    else:
        assert listed == {"simd"}
        assert passes == ({"forward"} if name in transforms.VALUES else BOTH_PASSES)


def test_forward_mode_runs_one_loop(implementation):
    function = transforms.transformed("jvp", transforms.lstm_on(implementation))
    text = function.lower(*transforms.example()).as_text()
    assert (text.count("stablehlo.while"), simd_passes(text)) == (1, set())
    assert len(jaxops.explain(function, *transforms.example())) == 1


def test_vmap_over_data_becomes_a_larger_batch(simd):
    case = make_case()

    def loss(weights):
        row = functools.partial(jaxops.lstm, weights)
        return jax.vmap(jax.vmap(row))(np.stack([case.x, case.x]))[1].sum()

    text = jax.jit(jax.grad(loss)).lower(case.weights).as_text()
    assert simd_passes(text) == BOTH_PASSES
    assert "stablehlo.while" not in text  # The kernel would be called in a loop over the examples.


@pytest.mark.version_independent
def test_second_derivatives_ignore_nan_in_the_padding(implementation):
    case = make_case(steps=3, lengths=True, checkpoint_every=2)

    @quick_jit
    def hessian_product(weights, x):
        def loss(weights):
            return jnp.sum(case._replace(weights=weights, x=x).run(implementation)[1] ** 2)

        return jax.jvp(jax.grad(loss), (weights,), (weights,))[1]

    clean = np.nan_to_num(case.x)
    assert_close(hessian_product(case.weights, case.x), hessian_product(case.weights, clean))


@pytest.mark.version_independent(except_for="simd")
def test_acting_step_by_step_equals_replaying(implementation):
    """As in recurrent PPO: one agent for each seed acts, then learns from its whole rollout."""
    seeds, steps, environments, features, hidden = 3, 9, 4, 2, 5
    options = {"forget_bias": 1.0, "implementation": implementation}

    def act(weights, carry, key):
        def step(state, key):
            carry, observation, done = state
            carry, h = jaxops.lstm_cell(weights, carry, observation, reset=done, **options)
            ends = jax.random.bernoulli(key, 0.3, done.shape)
            following = jnp.where(ends[:, None], 1.0, observation - 2 * h[:, :features])
            return (carry, lax.stop_gradient(following), ends), (observation, done, h)

        start = carry, jnp.ones((environments, features)), jnp.arange(environments) == 0
        (carry, _, _), (observations, dones, hs) = lax.scan(
            step, start, jax.random.split(key, steps)
        )
        return jnp.sum(jnp.sin(hs)), ((carry, hs), observations, dones)

    def replay(weights, carry, observations, dones):
        carry, hs = jaxops.lstm(
            weights, observations, initial_carry=carry, resets=dones, time_major=True, **options
        )
        return jnp.sum(jnp.sin(hs)), (carry, hs)

    def agent(weights, carry, key):
        acting_grads, (acted, *rollout) = jax.grad(act, has_aux=True)(weights, carry, key)
        replaying_grads, replayed = jax.grad(replay, has_aux=True)(weights, carry, *rollout)
        return (acted, acting_grads), (replayed, replaying_grads), rollout[1]

    sizes = {"batch": environments, "in_features": features, "hidden": hidden}
    cases = [make_case(seed=seed, carry=True, **sizes) for seed in range(seeds)]
    agents = [(case.weights, jaxops.LSTMCarry(*case.carry)) for case in cases]
    weights, carry = jax.tree.map(lambda *arrays: np.stack(arrays), *agents)
    keys = jax.random.split(jax.random.key(0), seeds)
    acted, replayed, dones = quick_jit(jax.vmap(agent))(weights, carry, keys)
    assert 0 < np.asarray(dones)[:, 1:].mean() < 1
    assert_close(acted, replayed)


def test_one_step_matches_the_oracle(implementation):
    case = make_case(steps=1, peephole=True, carry=True, resets=True, cell_clip=0.8, forget_bias=1)
    reset = case.flags["resets"][:, 0]
    assert 0 < reset.mean() < 1
    carry, h = jaxops.lstm_cell(
        case.weights,
        case.carry,
        case.x[:, 0],
        reset=reset,
        implementation=implementation,
        **case.options,
    )
    assert_close((carry, h[:, None]), case.expected_vjp(case.random_cotangents())[0])
