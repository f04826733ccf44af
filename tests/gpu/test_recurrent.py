"""The LSTM's values and gradients. A GPU gets more steps and sizes than the interpreter."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from jaxops._ops.recurrent import around
from tests.support import transforms
from tests.support.cases import (
    EVERYTHING,
    OPTION_CASES,
    TOLERANCES,
    LSTMCase,
    assert_close,
    assert_identical,
    assert_matches_oracle,
    make_case,
)

ON_GPU = jax.default_backend() == "gpu"
TF32 = TOLERANCES["float16"]  # The two have the same mantissa.
SMOOTH = {**EVERYTHING, "cell_clip": None}  # Among many values, a rounding crosses the clip.

# Type, hidden units, batch and steps. Between them: every type, weights in registers alone, in
# shared memory too and streamed too, two warpgroups, several clusters and chunks, and partial ones.
SIZES = [
    ("bfloat16", 70, 11, 3),
    ("float16", 33, 3, 19),
    ("float16", 768, 2, 2),
    ("float32", 130, 2, 3),
    ("float32", 512, 2, 2),
]
if ON_GPU:
    SIZES += [("bfloat16", 1, 1, 1)]
    SIZES += [("float16", hidden, 19, 37) for hidden in range(64, 769, 64)]
    SIZES += [("bfloat16", 199, 150, 21), ("bfloat16", 512, 9, 37), ("bfloat16", 650, 70, 21)]
    SIZES += [("float32", hidden, 9, 21) for hidden in (64, 128, 256, 300, 384, 448, 512)]


# The interpreter takes only these cases, which use every option and each kind of step flags.
COMBINED = ["mask, time-major", "reverse with resets", "everything, reversed in chunks"]
COMBINED += [name for name in OPTION_CASES if "gates" in name]


def jit_vjp(case, kernel):
    """`case.run_vjp` as a function of `(*case[:4], cotangents)`, which is compiled only once."""
    return jax.jit(lambda *args: LSTMCase(*args[:4], case.options).run_vjp(kernel, args[4]))


@pytest.mark.parametrize("name", OPTION_CASES if ON_GPU else COMBINED)
def test_each_option_matches_the_oracle(kernel, name, monkeypatch):
    if not ON_GPU:  # The interpreter cannot recompute, so there the chunks keep their residuals.
        monkeypatch.setattr(jax, "checkpoint", lambda function, **_: function)
    assert_matches_oracle(make_case(**OPTION_CASES[name]), kernel, TF32)


@pytest.mark.parametrize(("dtype", "hidden", "batch", "steps"), SIZES)
def test_each_size_matches_the_oracle(kernel, dtype, hidden, batch, steps):
    sizes = {"hidden": hidden, "batch": batch, "steps": steps, "dtype": jnp.dtype(dtype)}
    case = make_case(**sizes, **SMOOTH, reverse=hidden % 3 == 0)
    assert_matches_oracle(case, kernel, max(TF32, TOLERANCES[dtype]))


def test_truncating_xlas_operands_to_tf32_changes_nothing_but_x(kernel, monkeypatch):
    def truncated(a):
        return (a.view(np.int32) & -(2**13)).view(np.float32)

    def truncating(product):
        def run(*args, **options):
            return product(*args[:-2], *map(truncated, args[-2:]), **options)

        return run

    case = make_case(steps=2, carry=True)
    case, cotangents = case._replace(x=truncated(case.x)), case.random_cotangents()
    expected = case.run_vjp(kernel, cotangents)
    products = {"dot": truncating(jnp.dot), "einsum": truncating(jnp.einsum)}
    monkeypatch.setattr(around, "jnp", types.SimpleNamespace(**vars(jnp) | products))
    assert_close(case.run_vjp(kernel, cotangents), expected, 1e-6)


@pytest.mark.parametrize("reverse", [False, True] if ON_GPU else [True])
def test_nan_crosses_neither_a_reset_nor_rows(kernel, reverse):
    case = make_case(steps=4, batch=2, carry=True, reverse=reverse)
    case.flags["resets"] = np.array([[False, False, True, False], [False] * 4])
    run, cotangents = jit_vjp(case, kernel), case.random_cotangents()
    (_, clean_ys), (_, clean_dx, _) = jax.device_get(run(*case[:4], cotangents))

    for poisoned, spared in (slice(0, 2), slice(2, 4)), (slice(2, 4), slice(0, 2)):
        x = case.x.copy()
        x[0, poisoned] = np.nan
        (_, ys), (_, dx, _) = jax.device_get(run(*case._replace(x=x)[:4], cotangents))
        assert np.isnan(ys[0, poisoned]).all()
        for got, clean in (ys, clean_ys), (dx, clean_dx):
            assert_identical((got[0, spared], got[1]), (clean[0, spared], clean[1]))


def test_an_infinite_input_only_saturates_the_gates(kernel):
    case = make_case(steps=3)
    case.x[0, 1, 0] = np.inf
    assert_close(case.run(kernel), case.run("xla"), TF32)


def test_the_gradient_stops_exactly_where_the_forward_pass_clipped(kernel):
    case = make_case(steps=1, batch=40, hidden=64, carry=True, cell_clip=0.3, dtype=jnp.bfloat16)
    ((c, _), _), (_, _, (dc, _)) = case.run_vjp(kernel, case.random_cotangents())
    np.testing.assert_array_equal(dc == 0, np.abs(c) == np.float32(0.3))


def test_length_zero_returns_the_initial_carry_exactly(kernel):
    case = make_case(steps=2, carry=True, dtype=jnp.bfloat16)
    case.flags["seq_lengths"] = np.zeros(5, np.int32)
    assert_identical(case.run(kernel)[0], case.carry)


if ON_GPU:

    @pytest.mark.parametrize("hidden", [512, 768])
    def test_the_same_input_gives_the_same_bits(kernel, hidden):
        case = make_case(steps=500, batch=200, **SMOOTH, hidden=hidden, dtype=jnp.bfloat16)
        run, arrays = jit_vjp(case, kernel), jax.device_put((*case[:4], case.random_cotangents()))
        first = run(*arrays)
        for _ in range(20):
            assert jax.tree.all(jax.tree.map(jnp.array_equal, run(*arrays), first))


def assert_like_xla(kernel, function, *args):
    """Compare the values and gradients of `function(implementation, *args)` with XLA's."""

    def with_gradients(implementation, args):
        values, pullback = jax.vjp(lambda *args: function(implementation, *args), *args)
        return values, pullback(jax.tree.map(jnp.sin, values))

    run = jax.jit(with_gradients, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        expected = run("xla", args)
    assert_close(run(kernel, args), expected, TF32)


def test_one_cell_step(kernel):
    case = make_case(steps=1, carry=True, peephole=True)
    reset = np.arange(5) % 2 == 0

    def step(implementation, weights, carry, x):
        return jaxops.lstm_cell(weights, carry, x, reset=reset, implementation=implementation)

    assert_like_xla(kernel, step, case.weights, case.carry, case.x[:, 0])


def test_all_seven_outputs_of_the_block_time_loop(kernel):
    case = make_case(steps=4, carry=True, peephole=True)
    *kernels, b, peephole = case.weights

    def loop(implementation, *args):
        options = {"max_seq_length": 3, "data_format": "NTS", "implementation": implementation}
        return jaxops.lstm_block_time_loop(*args[:-1], peephole=args[-1], **options)

    assert_like_xla(kernel, loop, case.x, *case.carry, np.vstack(kernels), b, tuple(peephole))


def test_the_flax_module(kernel):
    def apply(implementation, cell, x):
        return jaxops.nnx.RNN(cell, implementation=implementation)(x)

    cell = nnx.OptimizedLSTMCell(3, 7, rngs=nnx.Rngs(0))
    assert_like_xla(kernel, apply, cell, make_case(steps=3).x)


# The interpreter can neither recompute nor shard these kernels: see test_recurrent_compiled.py.
TRANSFORMS = ["grad of vmap, over weights", "vmap of grad, over data", "grad of scan"]
TRANSFORMS += ["linearize"]
if ON_GPU:
    TRANSFORMS += ["grad of checkpoint", "grad of vmap, over lengths", "grad of grad", "jvp"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kernel, name):
    example = transforms.example()
    with jax.default_matmul_precision("highest"):
        expected = transforms.transformed(name, transforms.plain_lstm)(*example)
    actual = transforms.transformed(name, transforms.lstm_on(kernel))(*example)
    assert_close(actual, expected, TF32)
