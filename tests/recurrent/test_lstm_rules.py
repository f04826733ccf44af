"""The rules for padding, resets, clipping, types and empty axes, each stated directly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxops
from tests.support.cases import (
    EVERYTHING,
    assert_close,
    assert_identical,
    assert_matches_oracle,
    make_case,
)
from tests.support.programs import compilations, quick_jit

pytestmark = pytest.mark.optimize(False)


def with_flags(case, **flags):
    return case._replace(flags=flags)


def flags_at(*steps):
    """Booleans for the default sizes, True at these steps of every row."""
    return np.tile(np.isin(np.arange(6), steps), (5, 1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.version_independent
class TestInBothDirections:
    def test_length_zero_returns_the_initial_carry(self, reverse, implementation):
        case = with_flags(make_case(carry=True, reverse=reverse), seq_lengths=np.zeros(5, np.int32))
        assert_identical(case.run(implementation), (case.carry, np.zeros((5, 6, 7), np.float32)))

    def test_a_padded_row_equals_the_short_one(self, reverse, implementation):
        case = make_case(carry=True, reverse=reverse)
        carry, ys = with_flags(case, seq_lengths=np.full(5, 4, np.int32)).run(implementation)
        assert_close((carry, ys[:, :4]), case._replace(x=case.x[:, :4]).run(implementation))

    def test_nan_does_not_cross_a_reset(self, reverse, implementation):
        case = with_flags(make_case(carry=True, reverse=reverse), resets=flags_at(3))
        first, second = (slice(3, 6), slice(0, 3)) if reverse else (slice(0, 3), slice(3, 6))
        cotangents = case.random_cotangents()
        (carry, ys), (_, dx, dcarry) = case.expected_vjp(cotangents)

        # Row 0 has NaN in the segment that runs first, and row 1 in the gradient of the other.
        case.x[0, first] = cotangents[1][1, second] = np.nan
        (got_carry, got_ys), (_, got_dx, got_dcarry) = jax.device_get(
            case.run_vjp(implementation, cotangents, quick_jit)
        )
        assert np.isnan(got_ys[0, first]).all()
        assert np.isnan(got_dx[1, second]).all()
        assert_close((got_carry, got_ys[0, second]), (carry, ys[0, second]))
        assert_close((got_dx[0, second], got_dx[1, first]), (dx[0, second], dx[1, first]))
        assert_close([d[1:] for d in got_dcarry], [d[1:] for d in dcarry])

    def test_a_reset_at_step_0_drops_the_carry_going_forward_only(self, reverse, implementation):
        case = make_case(carry=True, reverse=reverse)
        equivalent = case if reverse else case._replace(carry=None)
        expected, _ = equivalent.expected_vjp(case.random_cotangents())
        assert_close(with_flags(case, resets=flags_at(0)).run(implementation), expected)

    def test_a_reset_on_a_padded_step_is_ignored(self, reverse, implementation):
        case = with_flags(make_case(carry=True, reverse=reverse), mask=flags_at(1, 3, 4))
        expected, _ = case.expected_vjp(case.random_cotangents())
        case = with_flags(case, mask=flags_at(1, 3, 4), resets=flags_at(0, 2, 5))
        assert_close(case.run(implementation), expected)


@pytest.mark.version_independent
def test_a_nan_carry_that_waits_through_padding_for_a_reset_harms_nothing(implementation):
    case = with_flags(make_case(carry=True, peephole=True), mask=~flags_at(0), resets=flags_at(1))
    case = case._replace(carry=tuple(np.full_like(state, np.nan) for state in case.carry))
    assert_matches_oracle(case, implementation, jit=quick_jit)


@pytest.mark.version_independent
def test_array_lengths_clamp(implementation):
    case = make_case(carry=True, reverse=False)
    wild = with_flags(case, seq_lengths=jnp.array([-1, 7, 2**31 - 1, -(2**31), 3], jnp.int32))
    tame = with_flags(case, seq_lengths=np.array([0, 6, 6, 0, 3], np.int32))
    assert_identical(wild.run(implementation), tame.run(implementation))


@pytest.mark.parametrize(
    ("dtype", "length"), [(np.int8, 100), (np.uint8, 200), (np.uint32, 2**32 - 1)]
)
@pytest.mark.version_independent
def test_lengths_of_any_integer_type(dtype, length, cpu):
    case = make_case(steps=300, batch=1)
    _, ys = with_flags(case, seq_lengths=jnp.array(np.array([length], dtype))).run(None)
    assert np.asarray(ys).any(axis=-1).sum() == min(length, 300)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad], ids=["jit", "grad"])
@pytest.mark.version_independent(except_for="simd")
def test_checkify_reports_lengths_out_of_range(transform, implementation):
    case = make_case()

    def loss(x, lengths):
        def row(x, n):
            return jaxops.lstm(case.weights, x, seq_lengths=n, implementation=implementation)[1]

        return jax.vmap(row)(x, lengths).sum()

    checked = quick_jit(checkify.checkify(transform(loss)))
    assert checked(case.x, np.array([0, 6, 1, 2, 3]))[0].get() is None
    for wrong in -1, 7:
        error, _ = checked(case.x, np.array([0, 6, wrong, 2, 3]))
        assert "seq_lengths must be between 0 and 6" in error.get()


def test_the_check_of_lengths_leaves_no_effect_to_slow_the_callers_jit():
    case = make_case(lengths=True)
    traced = jax.make_jaxpr(lambda flags: case._replace(flags=flags).run("xla"))(case.flags)
    assert not traced.effects


@pytest.mark.parametrize("cell_clip", [0, -1.0, float("inf")])
@pytest.mark.version_independent
def test_these_clips_are_off(cell_clip, implementation):
    results = make_case(cell_clip=cell_clip).run(implementation)
    assert_identical(results, make_case().run(implementation))


@pytest.mark.optimize(True)
@pytest.mark.version_independent
def test_a_cell_at_or_past_the_clip_gets_no_gradient(implementation):
    """With linear functions, f = 1 and i = 0, each step only clips c."""
    zeros = np.zeros((4, 16), np.float32)
    weights = jaxops.LSTMWeights(zeros, zeros, zeros[0])
    options = {"gate_fn": "linear", "forget_bias": 1.0, "cell_clip": 2.0}

    def clipped(c):
        carry, x = (c, np.zeros(4, np.float32)), np.zeros((2, 4), np.float32)
        last, _ = jaxops.lstm(
            weights, x, initial_carry=carry, implementation=implementation, **options
        )
        return last.c

    c, pullback = jax.vjp(clipped, jnp.array([-3.0, -2.0, 1.5, 2.0]))
    assert c.tolist() == [-2, -2, 1.5, 2]
    assert pullback(jnp.ones(4))[0].tolist() == [0, 0, 1, 0]


@pytest.mark.optimize(True)
@pytest.mark.version_independent
def test_relu_does_not_hide_a_nan_from_the_gradient(implementation):
    case = make_case(steps=2, batch=1, gate_fn="relu", activation_fn="relu")
    case.x[0, 0, 0] = np.nan
    _, (_, dx, _) = case.run_vjp(implementation, case.random_cotangents())
    assert np.isnan(dx).all()


@pytest.mark.version_independent
def test_nan_in_a_real_step_propagates_through_the_clip_and_stays_in_its_row(implementation):
    case = make_case(cell_clip=1.0, activation_fn="relu")
    case.x[2, 3, 0] = np.nan
    _, ys = case.run(implementation)
    expected = np.zeros(ys.shape, bool)
    expected[2, 3:] = True
    np.testing.assert_array_equal(np.isnan(ys), expected)


@pytest.mark.optimize(True)
@pytest.mark.version_independent
def test_huge_inputs_saturate(implementation):
    case = make_case()
    case = case._replace(x=1e30 * case.x)
    cotangents = case.random_cotangents()
    results, grads = case.run_vjp(implementation, cotangents)
    assert_close(results, case.expected_vjp(cotangents)[0])
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


@pytest.mark.parametrize("axis", ["steps", "batch", "in_features", "hidden"])
@pytest.mark.version_independent
def test_an_empty_axis(axis, implementation):
    case = make_case(**{axis: 0}, **EVERYTHING, reverse=True, checkpoint_every=4)
    assert_matches_oracle(case, implementation, jit=quick_jit)


@pytest.mark.parametrize(
    ("weights", "x", "c", "h", "expected"),
    [
        ("bfloat16", "bfloat16", "float32", "bfloat16", "bfloat16"),
        ("float16", "float16", "float16", "float16", "float16"),
        ("bfloat16", "float32", "float32", "bfloat16", "float32"),
        ("float32", "bfloat16", "float32", "bfloat16", "float32"),
        ("bfloat16", "bfloat16", "float32", "float32", "float32"),
        ("bfloat16", "float16", "bfloat16", "float16", "float32"),
        ("bfloat16", "int32", "float32", "bfloat16", "bfloat16"),
    ],
)
def test_types_promote_as_in_jnp_and_c_takes_no_part(weights, x, c, h, expected, implementation):
    case = make_case(dtype=jnp.dtype(weights), carry=True)
    carry = case.carry[0].astype(c), case.carry[1].astype(h)
    case = case._replace(x=case.x.astype(x), carry=carry)
    results = jax.eval_shape(lambda: case.run(implementation))
    assert [a.dtype.name for a in jax.tree.leaves(results)] == ["float32", expected, expected]


@pytest.mark.parametrize("checkpoint_every", [None, 2])
@pytest.mark.version_independent
def test_bfloat16_sums_do_not_stall_at_256(checkpoint_every, implementation):
    """With every gate at 1, c counts the steps, and so does the gradient of g's bias."""
    zeros = np.zeros((1, 4), jnp.bfloat16)
    options = {"gate_fn": "linear", "activation_fn": "linear", "checkpoint_every": checkpoint_every}

    def last_c(bias):
        weights, x = jaxops.LSTMWeights(zeros, zeros, bias), np.zeros((1000, 1), jnp.bfloat16)
        return jaxops.lstm(weights, x, implementation=implementation, **options)[0].c[0]

    c, grad = quick_jit(jax.value_and_grad(last_c))(np.ones(4, jnp.bfloat16))
    assert (float(c), float(grad[2])) == (1000, 1000)


@pytest.mark.parametrize(
    ("weights", "x"), [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("float16", "float32")]
)
def test_the_zero_carry_is_stable_under_scan(weights, x):
    case = make_case(dtype=jnp.dtype(weights))
    carry = jaxops.lstm_zero_carry(case.weights, (6,), x)

    def loop(carry, xs):
        return lax.scan(lambda carry, x: jaxops.lstm_cell(case.weights, carry, x), carry, xs)[0]

    last = jax.eval_shape(loop, carry, case.x.astype(x))
    assert_identical(carry, [np.zeros((6, 7), state.dtype) for state in last])


@pytest.mark.optimize(True)
@pytest.mark.version_independent
def test_the_same_input_gives_the_same_bits(implementation):
    case = make_case(steps=20, batch=24, in_features=48, hidden=64, lengths=True)
    function = jax.jit(lambda cotangents: case.run_vjp(implementation, cotangents))
    first = function(case.random_cotangents())
    for _ in range(5):
        assert_identical(function(case.random_cotangents()), first)


@pytest.mark.version_independent(except_for="simd")
def test_a_second_eager_call_does_not_compile(implementation):
    scaled = functools.partial(jnp.multiply, jnp.full(11, 0.5))

    def call(seed):
        case = make_case(hidden=11, seed=seed, lengths=True)
        case.run(implementation)
        jax.vjp(lambda w: case._replace(weights=w).run(implementation), case.weights)[1](
            case.random_cotangents()
        )
        jax.vmap(lambda x: jaxops.lstm(case.weights, x, implementation=implementation))(case.x)
        jaxops.lstm_cell(case.weights, None, case.x[:, 0], implementation=implementation)
        jaxops.lstm_cell(case.weights, None, case.x[:, 0], gate_fn=scaled)

    with compilations() as first:
        call(seed=0)
    with compilations() as second:
        call(seed=1)
    assert first
    assert not second


@pytest.mark.version_independent(except_for="simd")
def test_strict_jax_settings_raise_nothing(implementation):
    case = make_case(dtype=jnp.bfloat16, checkpoint_every=4, **EVERYTHING)
    cotangents = case.random_cotangents()
    with jax.numpy_rank_promotion("raise"), jax.enable_checks():
        (_, ys), _ = jax.eval_shape(lambda: case.run_vjp(implementation, cotangents))
    assert ys.shape == (5, 6, 7)


def test_init_draws_as_flax_does():
    kernel, recurrent_kernel, bias, peephole = jax.device_get(
        quick_jit(lambda key: jaxops.lstm_init(key, 200, 30, peephole=True))(jax.random.key(0))
    )
    np.testing.assert_allclose(kernel.std(), 200**-0.5, rtol=0.03)
    gates = np.split(recurrent_kernel, 4, axis=1)
    for gate in gates:
        np.testing.assert_allclose(gate.T @ gate, np.eye(30), atol=1e-5)
    assert len({gate.tobytes() for gate in gates}) == 4
    assert_identical((bias, peephole), (np.zeros(120, np.float32), np.zeros((3, 30), np.float32)))


@pytest.mark.parametrize(("in_features", "hidden"), [(2, 3), (0, 3), (2, 0)])
def test_init_takes_any_size_in_16_bits(in_features, hidden):
    weights = jax.eval_shape(
        lambda: jaxops.lstm_init(jax.random.key(0), in_features, hidden, dtype=jnp.bfloat16)
    )
    assert weights.peephole is None
    assert weights.kernel.shape == (in_features, 4 * hidden)
    assert {w.dtype.name for w in weights[:3]} == {"bfloat16"}
