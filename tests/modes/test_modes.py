"""Every public operation and its gradient, under JAX's debugging modes and coming defaults."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxops
from tests.support.cells import EVERY_RULE, assert_matches_scan, case_of
from tests.support.every_op import (
    ARGS,
    CALLS,
    CUBE,
    IDS,
    TABLE,
    X,
    assert_leaves_close,
    call_all,
    on_one_device,
    with_gradients,
)
from tests.support.meshes import MESH_TYPES, make_mesh
from tests.support.random_cells import UNARY

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

# Not `jax_scan3`, under which JAX's own scan has no gradient yet.
COMING_DEFAULTS = [
    name
    for name in (
        "jax_custom_jvp3",
        "jax_custom_vjp3",
        "jax_remat3",
        "jax_remat_barrier_no_cotangents",
        "jax_use_simplified_jaxpr_constants",
    )
    if name in jax.config.values
]
STRICT = {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
CHECKS = "jax_enable_checks", "jax_debug_key_reuse", "jax_check_static_indices"


@pytest.fixture(params=["kernels", "no kernels"])
def run_all(request):
    """A new function for each test, or `jit` would reuse a trace from another mode."""
    request.getfixturevalue("simd" if request.param == "kernels" else "as_for_a_gpu")
    return with_gradients(call_all)


@contextlib.contextmanager
def configured(settings):
    before = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_no_operation_is_left_out():
    functions = {name for name in jaxops.__all__ if inspect.isfunction(getattr(jaxops, name))}
    assert functions - set(CALLS) == {
        "explain",
        "hash_ids",
        "gru_init",
        "lstm_init",
        "lstm_zero_carry",
        "table_optimizer",  # It is in the call of row_sparse.
    }
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(on_one_device()[1]))


def test_checkify_finds_nothing(run_all):
    error, found = jax.jit(checkify.checkify(run_all, checkify.all_checks))(ARGS)
    assert error.get() is None
    assert_leaves_close(found, on_one_device())


def test_checkify_finds_nothing_in_the_paths_for_long_sums():
    names = "embedding_lookup", "sparse_add_stored", "sparse_matrix methods", "sparse_top_k"
    names += ("sparse_matrix softmax",)

    def run(args):
        x, ids, table = args
        weights = jaxops.sequence_softmax(x.ravel(), [3, 3, 5000], implementation="xla")
        tx = optax.sgd(0.1)
        table, _ = jaxops.update_rows(
            tx, table, tx.init(table), ids, jnp.ones((*ids.shape, 6)), implementation="xla"
        )
        batches = (ids, x, x, x, x)
        return (
            weights,
            table,
            call_all({n: (b, *CALLS[n].shared) for n, b in zip(names, batches, strict=True)}),
        )

    args = np.tile(X, (300, 1)), np.tile(IDS, (300, 1)), TABLE
    with configured({"jax_debug_nans": True}):
        error, _ = jax.jit(checkify.checkify(with_gradients(run), checkify.all_checks))(args)
    assert error.get() is None


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_checkify_on_a_mesh(kind):
    names = (
        "cross_entropy",
        "cross_entropy_with_logits",
        "embedding_bag",
        "embedding_lookup",
        "lstm",
    )
    run = jax.jit(checkify.checkify(call_all))
    with jax.set_mesh(make_mesh(kind, a=4)):
        args = {n: (*jax.device_put(CALLS[n].batched, jax.P("a")), *CALLS[n].shared) for n in names}
        assert run(args)[0].get() is None
        args["embedding_lookup"] = args["embedding_lookup"][0] + 1, TABLE
        assert "ids must be less than 10" in run(args)[0].get()


def test_the_checks_give_a_step_no_effect():
    """With an effect, each call of a jitted step would take JAX's slow path, and wait for it."""
    assert not jax.make_jaxpr(with_gradients(call_all))(ARGS).effects


@pytest.mark.parametrize(
    "settings",
    [
        {"jax_debug_nans": True, "jax_disable_jit": True},
        {"jax_debug_nans": True, "jax_debug_infs": True},
    ],
    ids=" ".join,
)
def test_no_nan_arises_on_the_way(settings, run_all):
    with configured(settings):
        found = run_all(jax.device_put(ARGS))
    assert_leaves_close(found, on_one_device())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_strict_promotion(dtype, run_all):
    args = jax.tree.map(lambda x: x.astype(jnp.dtype(dtype)) if x.dtype.kind == "f" else x, ARGS)
    with configured(STRICT | {"jax_enable_x64": dtype == "float64"}):
        _, grads = jax.jit(run_all).lower(args).out_info
    assert {grad.dtype.name for grad in jax.tree.leaves(grads)} == {dtype}


def test_jaxs_own_invariants_hold_and_no_tracer_leaks(run_all):
    with configured(dict.fromkeys(CHECKS, True)), jax.checking_leaks():
        found = jax.jit(run_all).lower(ARGS).out_info
    assert jax.tree.structure(found) == jax.tree.structure(on_one_device())


@pytest.mark.parametrize("name", COMING_DEFAULTS)
def test_a_coming_default(name):
    with configured({name: True}):
        jax.clear_caches()  # Not all of these are part of a cache's key.
        found = jax.jit(with_gradients(call_all)).lower(ARGS).out_info
    assert jax.tree.structure(found) == jax.tree.structure(on_one_device())


def test_all_the_coming_defaults(run_all):
    with configured(dict.fromkeys(COMING_DEFAULTS, True)):
        jax.clear_caches()
        found = jax.jit(run_all)(ARGS)
    assert_leaves_close(found, on_one_device())


@pytest.mark.usefixtures("simd")
def test_a_cell_with_custom_rules_stays_on_the_kernel_under_the_coming_defaults():
    def step(w, h, x):
        h = jax.checkpoint(jnp.sin)(jax.nn.relu(x @ w + h)) + UNARY["spike"](h)
        return h, h

    with configured(dict.fromkeys(COMING_DEFAULTS, True)):
        jax.clear_caches()
        assert_matches_scan(case_of(step, TABLE[:6], X, CUBE, **EVERY_RULE), "simd")
