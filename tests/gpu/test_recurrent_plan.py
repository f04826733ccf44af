"""Which problems the time loop takes, and the reason it gives for the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels.recurrent import Demands, LoopConfig, candidates, plan
from tests.gpu.cells import GPU_CELLS, gpu_case
from tests.support import tables
from tests.support.cells import case_of


def lstm_demands(dtype):
    return Demands(parts=4, tiles=16, step_bytes=48 if dtype == "float32" else 28)


def plan_for(hidden=128, dtype="bfloat16", precision=None, **options):
    cell = {"cell": "", "demands": lstm_demands(dtype), "products": [(dtype, precision)]}
    return plan(steps=3, batch=5, hidden=hidden, dtype=dtype, **cell, **options)


@pytest.mark.parametrize(
    ("dtype", "limit"), [("bfloat16", 768), ("float16", 768), ("float32", 512)]
)
def test_every_size_up_to_the_limit_is_taken(dtype, limit):
    assert all(isinstance(plan_for(hidden, dtype), LoopConfig) for hidden in range(1, limit + 1))
    assert f"at most {limit}" in plan_for(limit + 1, dtype)


def test_float32_is_declined_above_tf32():
    assert "TF32" in plan_for(dtype="float32", precision=jax.lax.Precision.HIGHEST)
    with jax.default_matmul_precision("highest"):
        assert "TF32" in plan_for(dtype="float32")
        assert isinstance(plan_for(128, "float32", jax.lax.Precision.DEFAULT), LoopConfig)
        assert isinstance(plan_for(dtype="bfloat16"), LoopConfig)


def test_a_preferred_configuration_is_used_only_if_it_fits():
    assert plan_for(preferred={"chunk": 4, "weight_registers": 160}) == LoopConfig(4, 160)
    default = candidates(lstm_demands("float32"), 384, "float32")[0]
    for chunk, registers in (0, 160), (8, 999), (8, 0):
        preferred = {"chunk": chunk, "weight_registers": registers}
        assert plan_for(384, "float32", preferred=preferred) == default
    assert plan_for(768, preferred={"chunk": 2, "weight_registers": 152}) == LoopConfig(1, 152)
    assert plan_for(preferred={"unknown": 4}) == plan_for()


def test_float32_is_declined_for_an_algorithm_that_is_finer_than_tf32():
    with jax.default_matmul_precision("TF32_TF32_F32_X3"):
        assert "TF32" in plan_for(dtype="float32")


def test_the_interpreter_asks_for_threads_rather_than_hang(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    assert "PJRT_NPROC=8" in plan_for(interpret=True)


def assert_declined(case, reason):
    with pytest.raises(ValueError, match=f"cannot run this recurrent: .*{reason}"):
        case.explain("interpret")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("GRU, reset before", "a second product"),
        ("projected LSTM", "a second product"),
        ("layer-norm LSTM", "a reduction along the features, reduce_sum"),
    ],
)
def test_a_cell_that_is_not_elementwise_around_one_product_is_declined(name, reason):
    assert_declined(gpu_case(name), reason)


def test_float64_is_declined():
    with jax.enable_x64():
        case = gpu_case("Elman")
        wide = jax.tree.map(lambda a: a.astype(np.float64), case.floats)
        assert_declined(case._replace(floats=wide), "not float64")


@jax.custom_vjp
def normalize_gradient(x):
    return x


normalize_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.abs(g).sum(),))


def with_many_vectors(w, h, s):
    return functools.reduce(lambda s, n: s * (w["b"] + n), range(1, 31), s)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda w, h, s: jnp.arcsinh(s), "asinh, which Mosaic GPU cannot lower"),
        (lambda w, h, s: normalize_gradient(s), "a reduction along the features"),
        (lambda w, h, s: s * h[0], "one feature that is spread|a reduction"),
        (lambda w, h, s: s + jnp.roll(h, 1), "features that do not line up with the 7"),
        (lambda w, h, s: h * w["b"], "no recurrent product"),
        (lambda w, h, s: h * jax.lax.stop_gradient(s), "passes no gradient to the carry"),
        (lambda w, h, s: sum(jnp.split(h @ jnp.tile(w["U"], 5), 5)), "4 gates at most, not 5"),
        (with_many_vectors, "too many registers"),
    ],
)
def test_the_reason_names_what_stands_in_the_way(update, reason):
    def cell(w, h, x):
        return (update(w, h, h @ w["U"] + x),) * 2

    w, h, _, x = gpu_case("Elman").floats
    assert_declined(case_of(cell, w, h, x), reason)


def test_too_many_outputs_do_not_fit_in_shared_memory():
    def cell(w, h, x):
        h, _ = GPU_CELLS["Elman"].step(w, h, x)
        return h, [h] * 120

    w, h, _, x = gpu_case("Elman").floats
    assert_declined(case_of(cell, w, h, x), "too much shared memory")


def fingerprint(name, **options):
    case = gpu_case(name, steps=8, **options)
    return tables.looked_up(functools.partial(case.run, None), *case.floats)["cell"]


def test_a_fingerprint_tells_cells_apart_but_not_sizes_or_sequence_options():
    names = "Elman", "GRU", "LSTM", "softsign LSTM", "sLSTM", "gated operand"
    found = [fingerprint(name) for name in names]
    assert len(set(found)) == len(names)
    assert found == [fingerprint(name, hidden=96, batch=1, mask=True) for name in names]


def test_another_derivative_rule_makes_another_cell():
    def with_rule(activate):
        def cell(w, h, x):
            return (activate(x @ w["W"] + h @ w["U"] + w["b"]),) * 2

        w, h, _, x = gpu_case("Elman", steps=8).floats
        case = case_of(cell, w, h, x)
        return tables.looked_up(functools.partial(case.run, None), *case.floats)["cell"]

    straight_through = jax.custom_jvp(jnp.tanh)
    straight_through.defjvp(lambda s, ds: (jnp.tanh(*s), *ds))
    assert with_rule(straight_through) != with_rule(jnp.tanh) == fingerprint("Elman")


def test_the_lstms_fingerprint_is_the_same_even_where_sizes_coincide():
    def at(features, hidden):
        weights = jaxops.lstm_init(jax.random.key(0), features, hidden)
        return tables.looked_up(jaxops.lstm, weights, jnp.ones((2, 8, features)))["cell"]

    assert at(3, 7) == at(1, 1) == at(1, 5) == at(8, 4) == at(8, 2)
