"""The values and gradients of other cells than `jaxops.lstm`, against `lax.scan`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._cell.evaluate import ELEMENTWISE
from jaxops._ops.recurrent.gpu.functions import FUNCTIONS
from tests.gpu.cells import GPU_CELLS, gpu_case
from tests.support.cases import TOLERANCES, assert_close, make_case
from tests.support.cells import EVERY_RULE, CellCase, assert_matches_scan, case_of

ON_GPU = jax.default_backend() == "gpu"
TF32 = TOLERANCES["float16"]  # The two have the same mantissa.

CASES = [
    ("our GRU", {"dtype": jnp.float16, "hidden": 70, "batch": 9, **EVERY_RULE}),
    ("GRU", {"hidden": 64}),
    ("Elman", {"reverse": True, "steps": 10, **EVERY_RULE}),
    ("sLSTM", {"mask": True}),
    ("softsign LSTM", {"resets": True, "reset_carry": True}),
    ("leaky", EVERY_RULE),
    ("gated operand", {}),
    ("gated operand", {"reverse": True, **EVERY_RULE}),
    ("autonomous", {}),
    ("functions", {}),
]
if ON_GPU:
    LARGE = {"steps": 21, "batch": 19, **EVERY_RULE}
    CASES += [("our GRU", {"dtype": jnp.float16, "hidden": n, **LARGE}) for n in (256, 650, 768)]
    CASES += [(name, {"hidden": n, **LARGE}) for name in ("GRU", "Elman") for n in (199, 512)]


class ExactCase(CellCase):
    def expected(self, *floats):
        with jax.default_matmul_precision("highest"):
            return super().expected(*floats)


def assert_matches(case, kernel):
    assert_matches_scan(ExactCase(*case), kernel, TF32)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_cell_matches_its_scan(kernel, name, options):
    assert_matches(gpu_case(name, **options), kernel)


@pytest.mark.parametrize("name", ["logistic", "sign", "log1p", "expm1"])
def test_our_own_functions_keep_the_digits_of_small_results(name):
    sizes = np.float32([0, *np.geomspace(1e-20, 80, 500), np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])
    np.testing.assert_allclose(FUNCTIONS[name](x), ELEMENTWISE[name](x), rtol=2e-5)


def test_flaxs_gru(kernel):
    cell, (_, h, _, x) = nn.GRUCell(7), gpu_case("GRU").floats
    params = jax.tree.map(lambda a: a + 0.1, cell.init(jax.random.key(0), h, x[:, 0]))
    assert_matches(case_of(cell.apply, params, h, x, **EVERY_RULE), kernel)


def test_equinoxs_gru(kernel):
    equinox = pytest.importorskip("equinox")
    cell, (_, h, _, x) = equinox.nn.GRUCell(7, 7, key=jax.random.key(0)), gpu_case("GRU").floats
    assert_matches(case_of(lambda cell, h, x: (cell(x, h),) * 2, cell, h, x, mask=True), kernel)


def assert_like_xla(kernel, loss, *args):
    run = jax.jit(jax.value_and_grad(loss, range(1, 1 + len(args))), static_argnums=0)
    with jax.default_matmul_precision("highest"):
        expected = run("xla", *args)
    assert_close(run(kernel, *args), expected, TF32)


def test_each_sequence_has_its_own_dropout_mask_in_one_launch(kernel):
    w, h, _, x = gpu_case("Elman").floats
    masks = np.random.default_rng(0).uniform(0, 2, h.shape).astype(np.float32)

    def loss(implementation, w, masks):
        def one(mask, h, x):
            def cell(h, x):
                return GPU_CELLS["Elman"].step(w, h * mask, x)

            return jaxops.recurrent(cell, h, x, implementation=implementation)[1]

        return jnp.sin(jax.vmap(one)(masks, h, x)).sum()

    assert_like_xla(kernel, loss, w, masks)


@pytest.mark.parametrize("wanted", ["W", "c"])
def test_the_gradient_of_one_weight_alone(kernel, wanted):
    case = gpu_case("GRU", mask=True)
    w, *others = case.floats

    def loss(implementation, weight):
        return jnp.sin(case.run(implementation, w | {wanted: weight}, *others)[1]).sum()

    assert_like_xla(kernel, loss, w[wanted])


@pytest.mark.parametrize(("dtype", "bytes_per_unit"), [(jnp.float32, 6 * 4), (jnp.bfloat16, 14)])
def test_an_lstm_saves_its_gates_and_its_carry_and_no_more(dtype, bytes_per_unit):
    steps, batch, hidden = 11, 5, 64
    case = make_case(steps=steps, batch=batch, hidden=hidden, dtype=dtype, peephole=True)
    lstm = functools.partial(jaxops.lstm, cell_clip=1, implementation="interpret")
    saved = jax.eval_shape(lambda *args: jax.vjp(lstm, *args)[1], case.weights, case.x)
    stacks = [a for a in jax.tree.leaves(saved) if steps in a.shape and a.shape[-1] >= hidden]
    assert sum(a.size * a.dtype.itemsize for a in stacks) == steps * batch * hidden * bytes_per_unit


def test_large_sums_are_not_rounded_before_an_exponential(kernel):
    def step(w, h, x):
        dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
        sums = dot(x.astype(jnp.bfloat16), w["W"]) + dot(h.astype(jnp.bfloat16), w["U"]) + w["b"]
        return (jnp.exp(sums - jnp.maximum(sums, 40 + h)),) * 2

    w, h, _, x = gpu_case("Elman").floats
    w = {"W": w["W"].astype(jnp.bfloat16), "U": w["U"].astype(jnp.bfloat16), "b": w["b"] + 40}
    case = case_of(step, w, h, x)
    expected = case.expected(*case.floats)[1]
    np.testing.assert_allclose(case.run(kernel, *case.floats)[1], expected, rtol=1e-2)
