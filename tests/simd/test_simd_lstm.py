"""The CPU kernel under configurations that the public API would not pick at such small sizes."""

import concurrent.futures
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._simd import library, lstm

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.optimize(False)]

FUNCTIONS = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "linear": lambda x: x,
}


class Named(NamedTuple):
    name: str | None


class KernelCellOptions(NamedTuple):
    forget_bias: float = 0.0
    cell_clip: float | None = None
    gate_fn: Named = Named("sigmoid")
    activation_fn: Named = Named("tanh")


PLAIN = KernelCellOptions()


def reference(weights, carry, x, live, clear, *, cell, reverse):
    kernel, recurrent_kernel, bias, peephole = weights
    gate_fn, activation_fn = FUNCTIONS[cell.gate_fn.name], FUNCTIONS[cell.activation_fn.name]
    peek_i, peek_f, peek_o = (0, 0, 0) if peephole is None else peephole

    def step(carry, inputs):
        x, live, clear = inputs
        c, h = (jnp.where(clear, 0, state) for state in carry)
        gates = jnp.where(live, x, 0) @ kernel + h @ recurrent_kernel + bias
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        i, f = gate_fn(i + peek_i * c), gate_fn(f + peek_f * c + cell.forget_bias)
        c = f * c + i * activation_fn(g)
        if cell.cell_clip:
            c = jnp.clip(c, -cell.cell_clip, cell.cell_clip)
        h = gate_fn(o + peek_o * c) * activation_fn(c)
        carry = jnp.where(live, c, carry[0]), jnp.where(live, h, carry[1])
        return carry, (jnp.where(live, h, 0), jnp.where(live, c, 0))

    live = jnp.ones(x.shape[:2], bool) if live is None else live
    clear = jnp.zeros(x.shape[:2], bool) if clear is None else clear
    inputs = (x, live[..., None], clear[..., None])
    carry, (ys, cs) = jax.lax.scan(step, carry, inputs, reverse=reverse)
    return carry, ys, cs


def make_problem(steps, batch, features, hidden, *, options=True, seed=0):
    """Return (weights, carry, x), (live, clear) and cotangents for every output."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return rng.normal(size=shape, scale=scale).astype(np.float32)

    weights = (
        normal(features, 4 * hidden, scale=features**-0.5),
        normal(hidden, 4 * hidden, scale=hidden**-0.5),
        normal(4 * hidden),
        normal(3, hidden, scale=0.5) if options else None,
    )
    x, live, clear = normal(steps, batch, features), None, None
    if options:
        live = rng.random((steps, batch)) < rng.uniform(0.2, 1.2, batch)
        clear = live & (rng.random((steps, batch)) < 0.2)
        x[~live] = np.nan
    carry, d_carry = normal(2, 2, batch, hidden)
    cotangents = (tuple(d_carry), *normal(2, steps, batch, hidden))
    return (weights, tuple(carry), x), (live, clear), cotangents


@functools.cache
def with_gradients(function, **options):
    def run(floats, flags, cotangents):
        outputs, pullback = jax.vjp(lambda *floats: function(*floats, *flags, **options), *floats)
        return outputs, pullback(cotangents)

    return jax.jit(run)


@functools.cache
def kernel(cell=PLAIN, reverse=False, **overrides):
    config = lstm.SimdLSTMConfig(
        library.widths()[0], True, max_groups=1, max_team=1, chunk_steps=16
    )
    options = {"cell": cell, "reverse": reverse, "config": config._replace(**overrides)}
    return functools.partial(lstm.lstm, return_cells=True, **options)


def run_kernel(problem, cell=PLAIN, reverse=False, **overrides):
    return with_gradients(kernel(cell, reverse, **overrides))(*problem)


def run_reference(problem, cell=PLAIN, reverse=False):
    return with_gradients(reference, cell=cell, reverse=reverse)(*problem)


def assert_close(actual, expected):
    def check(actual, expected):
        scale = max(1, np.abs(expected).max())
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


# Between them: each tile height, each kind of partial vector and panel, and several blocks.
SIZES = [(1, 1, 1, 1), (1, 3, 70, 67), (1, 13, 300, 33), (9, 1, 5, 48), (7, 11, 3, 19)]
SIZES += [(3, 5, 263, 131), (2, 300, 17, 6), (4, 2, 33, 270), (1, 7, 9, 165)]


@pytest.mark.parametrize("options", [False, True])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.version_independent
def test_every_width_matches_the_reference_and_the_others(sizes, options):
    problem = make_problem(*sizes, options=options)
    cell = KernelCellOptions(forget_bias=1.0, cell_clip=0.9) if options else PLAIN
    results = [run_kernel(problem, cell, width=width) for width in library.widths()]
    for result in results:
        assert_close(result, run_reference(problem, cell))
        assert_close(result, results[0])


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("max_groups", "max_team"), [(1, 1), (1, 8), (8, 1), (2, 2), (8, 64)])
@pytest.mark.version_independent(except_for="8-64")
def test_every_way_of_sharing_the_work(max_groups, max_team, time_major):
    problem = make_problem(12, 9, 21, 37)
    config = {"max_groups": max_groups, "max_team": max_team, "time_major": time_major}
    result = run_kernel(problem, reverse=True, **config)
    assert_close(result, run_reference(problem, reverse=True))
    for _ in range(20):
        assert_identical(run_kernel(problem, reverse=True, **config), result)


@pytest.mark.parametrize("live_rows", [[], [0], [4], [1, 3]], ids=str)
@pytest.mark.version_independent
def test_groups_with_nothing_to_do(live_rows):
    floats, _, cotangents = make_problem(3, 5, 4, 6, options=False)
    live = np.zeros((3, 5), bool)
    live[:, live_rows] = True
    problem = floats, (live, None), cotangents
    assert_close(run_kernel(problem, max_groups=8, max_team=8), run_reference(problem))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.version_independent
def test_each_activation_in_each_role(name):
    problem = make_problem(3, 4, 5, 11)
    for cell in (
        KernelCellOptions(cell_clip=2.0, gate_fn=Named(name)),
        KernelCellOptions(activation_fn=Named(name)),
    ):
        for width in library.widths():
            assert_close(run_kernel(problem, cell, width=width), run_reference(problem, cell))


@pytest.mark.parametrize(
    ("name", "exact"), [("tanh", np.tanh), ("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)))]
)
@pytest.mark.version_independent
def test_activations_are_accurate_over_the_whole_range(name, exact):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 5000), np.linspace(0, 100, 20000)])
    values = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    zero, no_kernel = np.zeros((1, 1), np.float32), np.zeros((1, 4), np.float32)

    def activation(g, width):
        # With linear gates, i = 1 and a cell of 0, the new cell is the activation of g.
        weights = no_kernel, no_kernel, jnp.array([1, 0, g, 0], jnp.float32), None
        cell = KernelCellOptions(gate_fn=Named("linear"), activation_fn=Named(name))
        (c, _), _, _ = kernel(cell, width=width)(weights, (zero, zero), zero[None], None, None)
        return c[0, 0]

    with np.errstate(invalid="ignore"):
        expected = exact(values.astype(np.float64))
    for width in library.widths():
        actual = jax.vmap(functools.partial(activation, width=width))(values)
        np.testing.assert_allclose(actual, expected, rtol=3e-7, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent
def test_h_is_rounded_at_every_step_as_if_it_were_stored(dtype):
    (weights, (c, h), x), _, _ = make_problem(2, 3, 5, 11, options=False)
    weights, h, x = jax.tree.map(lambda array: array.astype(dtype), (weights, h, x))

    def run(carry, x):
        return kernel()(weights, carry, x, None, None)[0]

    assert_identical(run((c, h), x), run(run((c, h), x[:1]), x[1:]))


def test_the_gradient_of_x_is_skipped_when_nobody_wants_it():
    (weights, carry, x), flags, _ = make_problem(6, 2, 5, 3)

    def loss(weights, x):
        return jnp.sum(kernel()(weights, carry, x, *flags)[1] ** 2)

    def backward_results(argnums):
        equations = jax.make_jaxpr(jax.grad(loss, argnums))(weights, x).eqns
        *_, backward = (e for e in equations if e.primitive.name == "ffi_call")
        return [result.aval.shape for result in backward.outvars]

    assert x.shape in backward_results((0, 1))
    assert x.shape not in backward_results(0)
    assert_identical(jax.grad(loss)(weights, x), jax.grad(loss, (0, 1))(weights, x)[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": np.float64}, "not float64"),
        ({"cell": KernelCellOptions(gate_fn=Named(None))}, "no custom activations"),
    ],
)
def test_plan_says_why_it_declines(change, reason):
    problem = {"steps": 2, "batch": 3, "in_features": 4, "hidden": 5}
    problem |= {"dtype": np.float32, "cell": PLAIN}
    assert isinstance(lstm.plan(**problem), lstm.SimdLSTMConfig)
    assert reason in lstm.plan(**problem | change)


@pytest.mark.parametrize(
    ("in_features", "hidden", "max_groups"),
    [
        (128, 128, 64),  # Weights of 0.5 MiB: a group for every sequence.
        (8000, 128, 5),  # 16 MiB: four copies fit in 64 MiB.
        (80000, 128, 2),  # 157 MiB: none fits, but two threads still get a group each.
    ],
)
def test_plan_limits_the_copies_of_the_weight_gradients(in_features, hidden, max_groups):
    sizes = {"steps": 100, "batch": 64, "in_features": in_features, "hidden": hidden}
    assert lstm.plan(**sizes, dtype=np.float32, cell=PLAIN).max_groups == max_groups


def test_calls_from_several_threads_at_once():
    problems = [make_problem(20, 6, 16, 40, seed=seed) for seed in range(8)]

    def run(job):
        threads = {"max_team": 8} if job % 2 else {"max_groups": 8}
        return jax.device_get(run_kernel(problems[job % len(problems)], **threads))

    expected = [run(job) for job in range(len(problems))]
    with concurrent.futures.ThreadPoolExecutor(len(problems)) as pool:
        assert_identical(list(pool.map(run, range(10 * len(problems)))), 10 * expected)
