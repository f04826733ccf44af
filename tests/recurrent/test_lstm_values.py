"""The LSTM's values and gradients, against an oracle and finite differences."""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._dispatch import target
from tests.support import oracle, transforms
from tests.support.cases import (
    EVERYTHING,
    OPTION_CASES,
    assert_close,
    assert_matches_oracle,
    make_case,
)
from tests.support.programs import quick_jit


@pytest.mark.parametrize("name", OPTION_CASES)
@pytest.mark.version_independent(except_for="simd-everything]|xla-defaults")
def test_each_option(name, implementation):
    jit = jax.jit if name in ("defaults", "everything") else quick_jit
    assert_matches_oracle(make_case(**OPTION_CASES[name]), implementation, jit=jit)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent(except_for="simd-bfloat16")
def test_16_bit_types(dtype, implementation):
    # Rounding could move a cell across the clip, which changes its gradient by a step.
    case = make_case(dtype=dtype, **EVERYTHING | {"cell_clip": None})
    assert_matches_oracle(case, implementation)


def test_a_bfloat16_size_that_xla_fails_to_fuse(implementation):
    sizes = {"steps": 3, "batch": 2, "in_features": 8, "hidden": 8, "dtype": jnp.bfloat16}
    assert_matches_oracle(make_case(**sizes, carry=True, time_major=True), implementation)


@pytest.mark.version_independent
def test_float64(cpu):
    with jax.enable_x64():
        assert_matches_oracle(make_case(dtype=np.float64, **EVERYTHING), None, jit=quick_jit)


@pytest.mark.parametrize(
    ("steps", "batch", "in_features", "hidden"), [(1, 1, 1, 1), (37, 13, 19, 67), (3, 2, 199, 130)]
)
@pytest.mark.version_independent
def test_awkward_sizes(steps, batch, in_features, hidden, implementation):
    sizes = {"steps": steps, "batch": batch, "in_features": in_features, "hidden": hidden}
    case = make_case(**sizes, carry=True, peephole=True)
    assert_matches_oracle(case, implementation, jit=quick_jit)


ANY_CASE = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "steps": st.integers(1, 9),
        "batch": st.integers(1, 14),
        "in_features": st.integers(1, 20),
        "hidden": st.integers(1, 35),
        "forget_bias": st.sampled_from([0.0, 1.0, -0.5]),
        "cell_clip": st.sampled_from([None, 0.6]),
        "gate_fn": st.sampled_from(["sigmoid", "tanh"]),
        "activation_fn": st.sampled_from(["tanh", "relu", "sigmoid", "linear"]),
        "checkpoint_every": st.none() | st.integers(1, 5),
    }
    | dict.fromkeys(
        ["peephole", "carry", "lengths", "mask", "resets", "reverse", "time_major"],
        st.booleans(),
    )
)


@pytest.mark.version_independent
def test_random_sizes_and_options(implementation):
    # Only the kernel has paths that depend on sizes, and XLA's loops take longer to compile.
    @hypothesis.settings(max_examples=15 if implementation == "simd" else 6)
    @hypothesis.given(ANY_CASE)
    def check(arguments):
        assert_matches_oracle(make_case(**arguments), implementation, jit=quick_jit)

    check()


@pytest.mark.optimize(False)
@pytest.mark.version_independent
def test_inference_gives_the_values_of_training(implementation):
    """With no gradient wanted, a kernel saves nothing and may take another path."""
    case = make_case(**EVERYTHING)
    assert_close(case.run(implementation), case.expected_vjp(case.random_cotangents())[0])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.version_independent
def test_gradients_match_finite_differences(reverse, implementation):
    """The differences are taken in float64 from the oracle's values, not from its gradients."""
    case = make_case(reverse=reverse, **EVERYTHING)
    cotangents = jax.tree.map(np.nan_to_num, case.random_cotangents())
    grads = jax.tree.leaves(case.run_vjp(implementation, cotangents, quick_jit)[1])
    leaves, tree = jax.tree.flatten(jax.tree.map(oracle.float64, case[:3]))

    def loss(index, change):
        weights, x, carry = tree.unflatten(
            a + change if i == index else a for i, a in enumerate(leaves)
        )
        results = oracle.lstm(weights, x, initial_carry=carry, **case.flags, **case.options)
        return sum(map(np.vdot, jax.tree.leaves(results), jax.tree.leaves(cotangents)))

    for index, grad in enumerate(grads):
        direction = np.random.default_rng(index).normal(size=grad.shape)
        slope = (loss(index, 1e-6 * direction) - loss(index, -1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(np.vdot(np.asarray(grad), direction), slope, rtol=1e-4)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch_shape", [(), (2, 3)])
@pytest.mark.optimize(False)
@pytest.mark.version_independent
def test_any_number_of_batch_axes(batch_shape, time_major, implementation):
    case = make_case(steps=4, batch=int(np.prod(batch_shape)), seed=3, **EVERYTHING)
    expected_carry, expected_ys = case.expected_vjp(case.random_cotangents())[0]

    def rows(a):
        return a.reshape((*batch_shape, *a.shape[1:]))

    def sequences(a):
        return np.moveaxis(rows(a), len(batch_shape), 0) if time_major else rows(a)

    results = jaxops.lstm(
        case.weights,
        sequences(case.x),
        initial_carry=jax.tree.map(rows, case.carry),
        seq_lengths=rows(case.flags["seq_lengths"]),
        mask=sequences(case.flags["mask"]),
        resets=sequences(case.flags["resets"]),
        time_major=time_major,
        implementation=implementation,
        **case.options,
    )
    assert_close(results, (jax.tree.map(rows, expected_carry), sequences(expected_ys)))


@pytest.mark.version_independent
def test_a_custom_activation_has_the_right_gradients(cpu):
    case = make_case(activation_fn="sigmoid", **EVERYTHING)
    custom = case._replace(
        options=case.options | {"activation_fn": lambda x: 1 / (1 + jnp.exp(-x))}
    )
    cotangents = case.random_cotangents()
    assert_close(custom.run_vjp(None, cotangents, quick_jit), case.expected_vjp(cotangents))


def test_a_custom_activation_may_hold_a_parameter_that_is_being_learned(cpu):
    case = make_case(steps=3)

    @quick_jit
    @jax.value_and_grad
    def loss(slope):
        _, ys = jaxops.lstm(case.weights, case.x, activation_fn=lambda x: jnp.tanh(slope * x))
        return jnp.sum(ys**2)

    numerical = (loss(1.01)[0] - loss(0.99)[0]) / 0.02
    np.testing.assert_allclose(loss(1.0)[1], numerical, rtol=1e-3)


@pytest.mark.parametrize("kind", [float, np.array, jnp.array, lambda s: jnp.full(4, s)])
@pytest.mark.optimize(False)
def test_a_custom_activation_is_read_afresh_at_each_call(kind, cpu):
    weights, x = jaxops.lstm_init(jax.random.key(0), 3, 4), jnp.ones((2, 1, 3))

    def activation(a):
        return slope * a

    slope = kind(1.0)
    _, before = jaxops.lstm(weights, x, activation_fn=activation)
    slope = kind(2.0)
    _, after = jaxops.lstm(weights, x, activation_fn=activation)
    # From a zero carry, one step applies the slope twice.
    assert before.all()
    np.testing.assert_allclose(after, 4 * before, rtol=1e-6)


def is_unrolled(function, *args):
    return bool(re.search(r"unroll=[2-9]", str(jax.make_jaxpr(function)(*args))))


@pytest.mark.parametrize(
    "arguments",
    [
        {"steps": 13, "carry": True, "reverse": True, "peephole": True, "time_major": True},
        {"steps": 11, **EVERYTHING},
        {"steps": 17, **EVERYTHING, "reverse": True, "checkpoint_every": 7},
        {"steps": 10, "lengths": True, "dtype": jnp.bfloat16},
    ],
)
@pytest.mark.version_independent(except_for="arguments3")
def test_the_loops_for_a_gpu(arguments, as_for_a_gpu):
    case = make_case(**arguments)
    assert is_unrolled(lambda: case.run("xla"))
    assert_matches_oracle(case, "xla", jit=quick_jit)


@pytest.mark.parametrize("name", ["grad of vmap, over weights", "grad of shard_map"])
@pytest.mark.optimize(False)
@pytest.mark.version_independent
def test_the_loops_for_a_gpu_under_transforms(name, monkeypatch, cpu):
    # Inside shard_map the platform comes from the mesh, which `as_for_a_gpu` does not change.
    real = target.Target
    monkeypatch.setattr(target, "Target", lambda *fields: real(*fields)._replace(platform="gpu"))

    def lstm(weights, batch):
        return jaxops.lstm(weights, batch.x, initial_carry=batch.carry, implementation="xla")

    weights, batch = transforms.example(steps=7)
    args = weights, batch._replace(lengths=np.full_like(batch.lengths, 7))
    ours, plain = (transforms.transformed(name, f) for f in (lstm, transforms.plain_lstm))
    assert is_unrolled(ours, *args)
    assert_close(ours(*args), plain(*args))


@pytest.mark.version_independent
def test_the_steps_that_pad_a_gpus_loops_reach_no_gradient(as_for_a_gpu):
    """With no bias they activate zeros, where this function's slope is infinite."""
    case = make_case(steps=7, peephole=True, carry=True)
    weights = case.weights._replace(bias=0 * case.weights.bias)
    case = case._replace(weights=weights, options={"gate_fn": jnp.cbrt})
    _, grads = case.run_vjp("xla", case.random_cotangents(), quick_jit)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


@pytest.mark.parametrize(("x", "gain"), [(300.0, 1e-3), (1e-4, 6e4)], ids=["over", "under"])
@pytest.mark.version_independent
def test_float16_streams_as_in_one_call_when_h_leaves_its_range(x, gain, implementation):
    """The first h is x^2, and the second step's candidate is `gain` times that."""
    kernel, recurrent_kernel, bias = np.float16([[[1, 0, 1, 0]], [[0, 0, gain, 0]], [[0, 0, 0, 1]]])
    weights = jaxops.LSTMWeights(kernel, recurrent_kernel, bias[0])
    xs = np.float16([[[x], [1e-4]]])

    def run(xs, carry=None):
        options = {"gate_fn": "relu", "activation_fn": "relu", "implementation": implementation}
        return jaxops.lstm(weights, xs, initial_carry=carry, **options)

    carry, first = run(xs[:, :1])
    assert first.item() in (0, np.inf)
    jax.tree.map(np.testing.assert_array_equal, run(xs)[0], run(xs[:, 1:], carry)[0])


@pytest.mark.version_independent
def test_the_peephole_gradient_of_a_long_sequence_does_not_drift(implementation):
    """The forget gate is shut, so every step adds the same term to the output gate's peephole."""
    zeros, bias = np.zeros((1, 4), np.float32), np.float32([0, -100, 1, 0])

    def mean_gradient(steps):
        def total(peephole):
            weights, x = jaxops.LSTMWeights(zeros, zeros, bias, peephole), jnp.zeros((steps, 1))
            return jaxops.lstm(weights, x, implementation=implementation)[1].sum()

        return jax.jit(jax.grad(total))(np.zeros((3, 1), np.float32))[2] / steps

    np.testing.assert_allclose(mean_gradient(300_000), mean_gradient(2), rtol=1e-4)
