"""Under a mesh each device runs its own rows: the compiled program gathers nothing."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.cases import assert_close, make_case
from tests.support.meshes import make_mesh
from tests.support.programs import BOTH_PASSES, QUICK, quick_jit, simd_passes


def check_training_step(case, implementation, mesh, rows, *, ambient=True, wrap=lambda f: f):
    """Compare with the oracle, and return the text of the compiled step."""

    def forward(weights, x, flags):
        requested = None if implementation == "simd" else implementation
        return jaxops.lstm(weights, x, implementation=requested, **flags, **case.options)[1]

    def loss(*args):
        return jnp.sum(wrap(forward)(*args) ** 2)

    weights = jax.device_put(case.weights, NamedSharding(mesh, jax.P()))
    x, flags = jax.device_put((case.x, case.flags), NamedSharding(mesh, rows))
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        step = jax.jit(jax.grad(loss, (0, 1))).lower(weights, x, flags).compile(QUICK)
        grads = step(weights, x, flags)

    (carry, ys), _ = case.expected_vjp(case.random_cotangents())
    assert_close(grads, case.expected_vjp((np.zeros_like(carry), 2 * ys))[1])
    text = step.as_text()
    assert simd_passes(text) == (BOTH_PASSES if implementation == "simd" else set())
    return text


def assert_only_gradients_are_exchanged(text):
    assert "all-reduce" in text
    for collective in "all-gather", "all-to-all", "collective-permute":
        assert collective not in text


@pytest.mark.parametrize(
    ("axis_type", "ambient"),
    [(AxisType.Auto, False), (AxisType.Explicit, True), (AxisType.Explicit, False)],
)
@pytest.mark.version_independent(except_for="simd|Explicit-True")
def test_data_parallel(axis_type, ambient, implementation):
    case = make_case(batch=8, lengths=True, resets=True, mask=True, reverse=True, peephole=True)
    mesh = make_mesh(axis_type, data=4)
    text = check_training_step(case, implementation, mesh, jax.P("data"), ambient=ambient)
    assert_only_gradients_are_exchanged(text)


@pytest.mark.version_independent(except_for="simd")
def test_chunks_on_a_mesh_with_a_second_axis(implementation):
    case, mesh = (
        make_case(batch=4, checkpoint_every=4),
        make_mesh(AxisType.Explicit, model=2, data=2),
    )
    text = check_training_step(case, implementation, mesh, jax.P("data"))
    assert_only_gradients_are_exchanged(text)


def over_rows(function):
    return jax.vmap(function, (None, 0, 0))


def test_vmap_along_an_automatic_axis(implementation):
    case, mesh = make_case(batch=8, lengths=True), make_mesh(AxisType.Auto, data=4)
    text = check_training_step(case, implementation, mesh, jax.P("data"), wrap=over_rows)
    assert_only_gradients_are_exchanged(text)


def test_vmap_along_an_explicit_axis_stays_sharded_on_xla(cpu):
    case, mesh = make_case(batch=8, checkpoint_every=4), make_mesh(AxisType.Explicit, data=4)
    text = check_training_step(case, "xla", mesh, jax.P("data"), wrap=over_rows)
    assert_only_gradients_are_exchanged(text)

    x = jax.device_put(case.x, NamedSharding(mesh, jax.P("data")))
    (choice,) = jaxops.explain(jax.vmap(lambda x: jaxops.lstm(case.weights, x)), x)
    assert choice.implementation == "xla"
    assert "shard_map" in choice.reason


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_inside_a_shard_map_over_some_of_the_axes(axis_type, implementation):
    def wrap(function):
        rows = jax.P("data")
        return jax.shard_map(
            function, in_specs=(jax.P(), rows, rows), out_specs=rows, axis_names={"data"}
        )

    case, mesh = make_case(batch=8), make_mesh(axis_type, data=2, model=2)
    text = check_training_step(case, implementation, mesh, jax.P("data"), wrap=wrap)
    assert "all-reduce" in text


@pytest.mark.version_independent(except_for="simd")
def test_a_batch_that_the_mesh_does_not_divide(implementation):
    mesh = make_mesh(AxisType.Auto, data=4)
    assert "all-reduce" not in check_training_step(
        make_case(batch=5), implementation, mesh, jax.P()
    )


def test_the_ambient_mesh_serves_when_only_jit_knows_the_sharding(simd):
    case, mesh = make_case(batch=8), make_mesh(AxisType.Auto, data=4)
    with jax.set_mesh(mesh):
        function = jax.jit(jaxops.lstm, in_shardings=(jax.P(), jax.P("data")))
        text = function.lower(case.weights, case.x).compile().as_text()
    assert simd_passes(text) == {"forward"}
    assert "all-" not in text


@pytest.mark.version_independent(except_for="simd")
def test_the_other_operations_keep_an_explicit_sharding(implementation):
    def operations(weights, x, w, b):
        carry, h = jaxops.lstm_cell(weights, None, x[:, 0], reset=x[:, 0, 0] > 0)
        block = jaxops.lstm_block_time_loop(
            x, *carry, w, b, max_seq_length=4, data_format="NTS", implementation=implementation
        )
        dense = jaxops.batch_fc(block.o, jnp.ones((6, 7, 2)), slot_axis=1)
        step = jaxops.lstm_block_cell(x[:, 0], *carry, w, b)
        return h, block, step, jaxops.reduce_max(dense, 1)

    case, mesh = make_case(batch=8), make_mesh(AxisType.Explicit, data=4)
    weights, w = case.weights, np.concatenate(case.weights[:2])
    expected = quick_jit(operations)(weights, case.x, w, weights.bias)
    with jax.set_mesh(mesh):
        x = jax.device_put(case.x, jax.P("data"))
        results = quick_jit(operations)(weights, x, w, weights.bias)
    assert_close(results, expected)
    assert {a.sharding.spec[0] for a in jax.tree.leaves(results)} == {"data"}
