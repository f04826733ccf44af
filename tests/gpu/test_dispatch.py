"""The dispatch that follows a GPU's table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from jaxops._dispatch import lookup, table
from jaxops._tuning import trial
from jaxops._tuning.kernels import NAMES
from tests.support import tables

KIND = "NVIDIA H100 of the tests"


def lstm_shapes(hidden=100, steps=20):
    weights = jax.eval_shape(lambda: jaxops.lstm_init(jax.random.key(0), 3, hidden))
    return weights, jax.ShapeDtypeStruct((5, steps, 3), jnp.float32)


@pytest.fixture
def tuned_card(tmp_path, monkeypatch):
    """Trace for a GPU whose table has the kernel winning up to 128 units."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = {"dtype": "float32", "steps": 8, "batch": 32, "hidden": 128}
    lost = table.Entry(problem | {"hidden": 256}, "passed", 2.0, 1.0)
    tables.write(KIND, lstm=[tables.won(problem, chunk=4, weight_registers=160), lost])

    def trace_for(kind=KIND):
        device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
        return jax.sharding.use_abstract_mesh(mesh)

    return trace_for


@pytest.mark.parametrize(
    ("hidden", "options", "implementation", "reason"),
    [
        (100, {}, "pallas", "measured faster"),
        (200, {}, "xla", "XLA was measured"),
        (100, {"precision": "highest"}, "xla", "TF32"),
        (200, {"implementation": "pallas"}, "pallas", "requested"),
    ],
)
def test_dispatch_follows_the_table(tuned_card, hidden, options, implementation, reason):
    weights, x = lstm_shapes(hidden)
    with tuned_card():
        (choice,) = jaxops.explain(jaxops.lstm, weights, x, **options)
    assert choice.implementation == implementation
    assert reason in choice.reason


def test_the_flax_module_follows_the_table(tuned_card):
    rnn = nnx.eval_shape(lambda: jaxops.nnx.RNN(nnx.LSTMCell(3, 100, rngs=nnx.Rngs(0))))
    _, x = lstm_shapes()
    with tuned_card():
        (choice,) = jaxops.explain(lambda rnn, x: rnn(x), rnn, x)
    assert choice.implementation == "pallas"


def test_a_short_sequence_stays_on_xla(tuned_card):
    weights, x = lstm_shapes(steps=7)
    with tuned_card():
        assert jaxops.explain(jaxops.lstm, weights, x)[0].implementation == "xla"


def call(name, problem):
    """The public operation on one of `tune`'s problems, with the default implementation."""
    function, args = trial.module(name).trial(problem)
    if name != "lstm":
        return function(None, *args)
    weights, _, x = args[0]
    return jaxops.lstm(weights, x, time_major=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_tuned_problem_is_the_one_that_its_operation_looks_up(tuned_card, monkeypatch, name):
    def stop(device_kind, kernel, problem, rule):
        raise LookupError(kernel, {**problem, "dtype": np.dtype(problem["dtype"]).name})

    monkeypatch.setattr(lookup, "find", stop)
    for problem in trial.module(name).PROBLEMS:
        with tuned_card(), pytest.raises(LookupError) as caught:
            jax.eval_shape(functools.partial(call, name, problem))
        assert caught.value.args == (name, problem)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("verdict", "implementation"),
    [(("passed", 1, 2), "pallas"), (("passed", 3, 2), "xla"), (("failed",), "xla")],
    ids=str,
)
def test_each_operation_follows_the_table(tuned_card, name, verdict, implementation):
    problem = trial.module(name).PROBLEMS[0]
    kind = f"{KIND} {verdict}"  # A choice is kept with its trace.
    tables.write(kind, **{name: [table.Entry(problem, *verdict)]})
    with tuned_card(kind):
        choices = jaxops.explain(functools.partial(call, name, problem))
    assert {choice.implementation for choice in choices} == {implementation}


def test_explain_says_to_tune_again_when_the_table_is_stale(tuned_card):
    kind = f"{KIND}, once"
    stale = table.read(table.user_path(KIND))["lstm"]
    stale = stale._replace(stamp=stale.stamp._replace(jax="0.11.1"))
    table.update(table.user_path(kind), kind, {"lstm": stale})
    weights, x = lstm_shapes()
    with tuned_card(kind):
        (choice,) = jaxops.explain(jaxops.lstm, weights, x)
    assert choice.implementation == "xla"
    assert choice.reason.endswith("run `python -m jaxops tune` again")


@pytest.mark.parametrize(("axes", "implementation"), [("ab", "pallas"), ("a", "xla")])
def test_a_shard_map_must_cover_the_whole_mesh(tuned_card, axes, implementation):
    with tuned_card():
        device = jax.sharding.get_abstract_mesh().abstract_device
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), kinds, abstract_device=device)
    specs = {"in_specs": jax.P(), "out_specs": jax.P(), "axis_names": set(axes)}
    weights, x = lstm_shapes()
    with jax.sharding.use_abstract_mesh(mesh):
        (choice,) = jaxops.explain(jax.shard_map(jaxops.lstm, **specs), weights, x)
    assert choice.implementation == implementation
