"""What is particular to `jaxops.recurrent`. The LSTM's tests run every transform on its loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.support.cases import assert_close, assert_same, make_case
from tests.support.cells import EVERY_RULE, named_case
from tests.support.matrix_cases import normal
from tests.support.programs import compilations, quick_jit
from tests.support.transforms import loss

pytestmark = pytest.mark.optimize(False)

X, STATE, W, U = normal(4, 6, 3), normal(4, 5), normal(3, 5), normal(5, 5) / 2


def elman(h, x, activate=jnp.tanh):
    h = activate(x @ W + h @ U)
    return h, h


def scan(cell, carry, x):
    return jax.vmap(functools.partial(lax.scan, cell))(carry, x)


def test_a_mapped_vector_is_one_value_for_each_sequence_in_one_call(implementation):
    def run(loop, masks, u):
        def one(mask, h, x):
            return loop(lambda h, x: (jnp.tanh(x @ W + (mask * h) @ u),) * 2, h, x)

        return jax.vmap(one)(masks, STATE, X)

    ours = functools.partial(
        run, functools.partial(jaxops.recurrent, implementation=implementation)
    )
    args, both = (normal(4, 5) + 1, U), lambda f: jax.value_and_grad(loss(f), (0, 1))
    assert_close(quick_jit(both(ours))(*args), both(functools.partial(run, lax.scan))(*args))
    assert jax.jit(ours).lower(*args).as_text().count("stablehlo.while") == (
        implementation == "xla"
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda floats: jax.jvp(f, (floats,), (jax.tree.map(jnp.ones_like, floats),)),
        lambda f: jax.grad(loss(jax.grad(loss(f)))),
        lambda f: (
            lambda floats: jax.vmap(jax.grad(loss(f)))(
                jax.tree.map(lambda a: jnp.stack([a, a / 2]), floats)
            )
        ),
    ],
    ids=["jvp", "grad of grad", "vmap of grad"],
)
def test_further_derivatives_with_padding_that_has_none(transform, implementation):
    case = named_case("sLSTM", steps=3, hidden=3, mask=True, reverse=True)
    actual = quick_jit(transform(lambda floats: case.run(implementation, *floats)))(case.floats)
    expected = quick_jit(transform(lambda floats: case.expected(*floats)))(case.floats)
    assert_close(actual, expected, 2e-4)


@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        ("GRU", {"reverse": True}, (0, 1, 2, 3)),
        ("LSTM", {"checkpoint_every": 2}, (0,)),
        ("GRU", {"time_major": True}, (2,)),
    ],
    ids=["everything", "the weights, in chunks", "the reset carry"],
)
def test_a_gradient_of_a_gradient_stays_on_the_kernel(name, options, wanted, simd):
    case = named_case(name, steps=3, hidden=3, **EVERY_RULE, **options)

    def second(function):
        return jax.grad(loss(jax.grad(loss(function), wanted)), (0, 1, 2, 3))

    ours = second(functools.partial(case.run, None))
    assert_close(*(quick_jit(f)(*case.floats) for f in (ours, second(case.expected))), 2e-4)
    assert {choice.implementation for choice in jaxops.explain(ours, *case.floats)} == {"simd"}


def test_a_third_derivative_in_each_sequences_own_vector(cpu):
    def third(loop):
        def one(mask, h, x):
            return loop(lambda h, x: (jnp.tanh(x @ W + (mask * h) @ U),) * 2, h, x)

        function = functools.partial(jax.vmap(one), h=STATE, x=X[:, :3])
        for _ in range(3):
            function = jax.grad(loss(function))
        return quick_jit(function)(STATE)

    assert_close(third(jaxops.recurrent), third(lax.scan), 2e-4)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("activate", [jnp.tanh, jnp.cumsum], ids=["fused", "not fused"])
def test_a_sharded_batch(axis_type, activate, cpu):
    def run(u, reset_carry, h, x, flags):
        def cell(h, x):
            return (activate(x @ W + h @ u + jnp.ones(5)) / 4,) * 2

        return jaxops.recurrent(
            cell, h, x, mask=flags[..., 0], resets=flags[..., 1], reset_carry=reset_carry
        )

    args = U, STATE[0], STATE, X, X > 0
    specs = jax.P(), jax.P(), *[jax.P("data")] * 3
    kind = getattr(jax.sharding.AxisType, axis_type.replace("Manual", "Auto"))
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    mapped = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=jax.P("data"))
    expected = quick_jit(jax.grad(loss(run), range(4)))(*args)
    with jax.set_mesh(mesh):
        gradient = jax.grad(loss(mapped if axis_type == "Manual" else run), range(4))
        assert_close(quick_jit(gradient)(*jax.device_put(args, specs)), expected)


@pytest.mark.parametrize("batch_shape", [(), (2, 2), (0,)])
def test_any_batch_axes(batch_shape, cpu):
    rows = int(np.prod(batch_shape))
    h, x = STATE[:rows].reshape(*batch_shape, 5), X[:rows].reshape(*batch_shape, 6, 3)
    last, ys = scan(elman, STATE[:rows], X[:rows])
    assert_same(
        jaxops.recurrent(elman, h, x), (last.reshape(h.shape), ys.reshape(*batch_shape, 6, 5))
    )


def test_no_steps(cpu):
    assert_same(jaxops.recurrent(elman, STATE, X[:, :0]), scan(elman, STATE, X[:, :0]))


def test_a_missing_carry_is_the_reset_carry(implementation):
    run = functools.partial(jaxops.recurrent, elman, x=X, implementation=implementation)
    assert_same(run(None, reset_carry=STATE[0]), run(np.tile(STATE[0], (4, 1))))


def test_a_random_key_in_the_carry(cpu):
    def cell(carry, x):
        key, subkey = jax.random.split(carry[1])
        h, _ = elman(carry[0] * jax.random.bernoulli(subkey, shape=(5,)), x)
        return (h, key), h

    carry = STATE, jax.random.split(jax.random.key(0), 4)
    _, ys = jaxops.recurrent(cell, carry, X, seq_lengths=[6, 6, 2, 6])
    assert_same(ys, scan(cell, carry, X)[1].at[2, 2:].set(0))


@pytest.mark.parametrize("activate", [jnp.tanh, jnp.sort], ids=["fused", "not fused"])
def test_a_random_key_for_each_step(activate, cpu):
    def cell(h, x):
        return elman(h * jax.random.bernoulli(x[1], shape=(5,)), x[0], activate)

    x = X, jax.random.split(jax.random.key(0), (4, 6))
    _, ys = jaxops.recurrent(cell, STATE, x, seq_lengths=[6, 6, 2, 6], checkpoint_every=4)
    assert_same(ys, scan(cell, STATE, x)[1].at[2, 2:].set(0))


def test_a_second_eager_call_compiles_nothing_and_sees_new_values(implementation):
    def run(u, loop=functools.partial(jaxops.recurrent, implementation=implementation)):  # noqa: B008
        return loop(lambda h, x: (jax.nn.relu(x @ W + h @ u),) * 2, STATE, X)[1].sum()

    first, second = jnp.asarray(U), jnp.asarray(U.T)
    run(first), jax.grad(run)(first)
    with compilations() as events:
        actual = run(second), jax.grad(run)(second)
    assert not events
    assert_close(actual, jax.value_and_grad(run)(second, scan))


def test_a_rule_that_closes_over_a_traced_value(cpu):
    def gradient(loop, slope):
        step = jax.custom_jvp(jnp.sign)
        step.defjvp(lambda a, da: (step(*a), slope * da[0]))
        cell = functools.partial(elman, activate=step)
        return jax.grad(lambda x: loop(cell, STATE, x)[1].sum())(X)

    expected = gradient(scan, 0.3)
    try:
        jax.jit(functools.partial(gradient, scan))(0.3)
    except jax.errors.UnexpectedTracerError:  # From jax 0.12.2, its own scan refuses such a rule.
        with pytest.raises(jax.errors.UnexpectedTracerError):
            jax.jit(functools.partial(gradient, jaxops.recurrent))(0.3)
    else:
        assert_close(jax.jit(functools.partial(gradient, jaxops.recurrent))(0.3), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cell": 3}, TypeError, "cell must be a function"),
        ({"cell": lambda h, x: h}, TypeError, "cell must return a pair"),
        ({"cell": lambda h, x: ([h], h)}, TypeError, "cell must return a carry with the structure"),
        (
            {"cell": lambda c, x: ({"h": c["h"][1:]}, x), "carry": {"h": STATE}},
            TypeError,
            "carry['h'], but for one sequence it takes float32[5] and returns float32[4]",
        ),
        (
            {"cell": lambda c, x: ((c[0], c[1].astype("float16")), x), "carry": (STATE, STATE)},
            TypeError,
            "carry[1], but for one sequence it takes float32[5] and returns float16[5]",
        ),
        ({"carry": STATE[0]}, ValueError, "carry must start with the axes (4,)"),
        ({"carry": None}, ValueError, "carry is None"),
        ({"x": X[0, 0]}, ValueError, "x must have shape [*batch, T, I]"),
        ({"x": (X, X[:, 1:])}, ValueError, "x[1] must start with the axes (4, 6)"),
        ({"x": ()}, ValueError, "x must hold at least one array"),
        ({"reset_carry": STATE}, ValueError, "reset_carry must have shape (5,)"),
        ({"reset_carry": (STATE[0],)}, TypeError, "reset_carry must have the structure of carry"),
        (
            {"cell": lambda h, x: elman(h, x["seen"]), "x": {"seen": X, "done": X[..., 0] > 0}},
            TypeError,
            "It read x['done'], of shape (4, 6), as [*batch, T, I]",
        ),
        ({"mask": X > 0}, ValueError, "mask must have shape"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jaxops.recurrent(**{"cell": elman, "carry": STATE, "x": X} | changes)


# The LSTM is one cell among others.


def test_the_lstms_reset_carry(implementation):
    case = named_case("LSTM", reverse=True, **EVERY_RULE)

    def lstm(w, carry, reset_carry, x):
        options = {"implementation": implementation, **case.flags, **case.options}
        weights = w["W"], w["U"], w["b"]
        return jaxops.lstm(weights, x, initial_carry=carry, reset_carry=reset_carry, **options)

    actual, expected = (
        quick_jit(jax.value_and_grad(loss(f), range(4)))(*case.floats)
        for f in (lstm, case.expected)
    )
    assert_close(actual, expected)


def test_the_lstm_cells_reset_carry(cpu):
    weights, x, (c, h), *_ = make_case(carry=True)
    step = functools.partial(jaxops.lstm_cell, weights, x=x[:, 0])
    reset, start = np.arange(5) % 2 == 1, (c[0], h[0])
    replaced = [np.where(reset[:, None], a[0], a) for a in (c, h)]
    assert_same(step((c, h), reset=reset, reset_carry=start), step(replaced))
    assert_same(step(None, reset_carry=start), step([np.tile(a, (5, 1)) for a in start]))


def test_an_activation_sees_only_its_own_sequence(implementation):
    def run(x):
        def activate(a):
            return jnp.tanh(a) / (1 + jnp.abs(a).max())

        return jaxops.lstm(weights, x, activation_fn=activate, implementation=implementation)[1]

    weights, x, *_ = make_case()
    expected = np.stack(list(map(run, x)))
    assert_close((jax.vmap(run)(x), run(x)), (expected, expected))


def test_a_changed_derivative_rule_is_followed_at_once(implementation):
    activate, slopes = jax.custom_jvp(jnp.tanh), [1.0]
    activate.defjvp(lambda a, da: (activate(*a), slopes[-1] * da[0]))
    weights, x, *_ = make_case()

    def total(x):
        _, outputs = jaxops.lstm(weights, x, activation_fn=activate, implementation=implementation)
        return outputs.sum()

    before = jax.grad(total)(x)
    slopes.append(0.25)
    after = jax.grad(total)(x)
    jax.clear_caches()
    assert_close(after, jax.grad(total)(x))
    assert not np.allclose(before, after, atol=1e-2)


def test_a_scan_from_a_plain_tuple_names_the_cure():
    weights, x, carry, *_ = make_case(carry=True, steps=5)
    with pytest.raises(TypeError, match=re.escape("must start from jaxops.LSTMCarry(c, h)")):
        lax.scan(functools.partial(jaxops.lstm_cell, weights), carry, x)
