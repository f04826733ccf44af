"""The dispatch that follows a GPU's table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops._dispatch import lookup, table
from jaxops._tuning import trial, tune
from jaxops._tuning.kernels import NAMES
from tests.gpu.cells import gpu_case
from tests.support import tables

KIND = "NVIDIA H100 of the tests"


def lstm_shapes(hidden=100, steps=20):
    weights = jax.eval_shape(lambda: jaxops.lstm_init(jax.random.key(0), 3, hidden))
    return weights, jax.ShapeDtypeStruct((5, steps, 3), jnp.float32)


@pytest.fixture
def tuned_card(tmp_path, monkeypatch):
    """Trace for a GPU whose table has the kernel winning up to 128 units."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = tables.lstm_problem("float32", steps=8, batch=32, hidden=128)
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


@pytest.mark.parametrize("cell", [nnx.LSTMCell, nnx.OptimizedLSTMCell])
def test_the_flax_module_follows_the_table(tuned_card, cell):
    rnn = nnx.eval_shape(lambda: jaxops.nnx.RNN(cell(3, 100, rngs=nnx.Rngs(0))))
    _, x = lstm_shapes()
    with tuned_card():
        (choice,) = jaxops.explain(lambda rnn, x: rnn(x), rnn, x)
    assert choice.implementation == "pallas"


@pytest.mark.parametrize("name", ["GRU", "softsign LSTM"])
def test_a_cell_that_tune_has_not_checked_runs_on_the_kernel_only_on_request(tuned_card, name):
    case = gpu_case(name, steps=20)
    for kind in KIND, "A card with no table":
        with tuned_card(kind):
            assert case.explain().implementation == "xla"
            assert "has not checked runs on the GPU kernel only on request" in case.explain().reason
            assert case.explain("pallas").implementation == "pallas"


def test_tuning_turns_on_the_lstms_options_that_it_checks(tuned_card):
    kind, (trials, *_) = f"{KIND}, tuned", tune.grid("lstm")
    outcomes = {name: {"kernel_ms": [1.0, 2.0], "xla_ms": 3.0} for name in tune.jobs([trials])}
    tune.save(kind, "lstm", tables.fresh_stamp(), [trials], outcomes)
    x, state = jnp.ones((256, 2, 3), jnp.float16), jnp.ones((2, 5), jnp.float16)
    weights = jaxops.lstm_init(jax.random.key(0), 3, 5, dtype=x.dtype)
    block = functools.partial(
        jaxops.lstm_block_time_loop, x, state, state, jnp.vstack(weights[:2]), weights.bias
    )
    lstm = functools.partial(jaxops.lstm, x=x, time_major=True)
    peephole = jnp.ones((3, 5), x.dtype)

    def calls():
        lstm(weights, forget_bias=1.0, cell_clip=1.0)
        lstm(weights._replace(peephole=peephole), resets=x[..., 0] > 0, reverse=True)
        lstm(weights, activation_fn="relu")
        block(peephole=peephole, cell_clip=3.0)
        lstm(weights, activation_fn=jax.nn.softplus)

    with tuned_card(kind):
        chosen = [choice.implementation for choice in jaxops.explain(calls)]
    assert chosen == ["pallas"] * 4 + ["xla"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("cell", "name"), [(nn.LSTMCell, "lstm"), (nn.OptimizedLSTMCell, "lstm"), (nn.GRUCell, "gru")]
)
def test_linens_cells_are_those_that_tune_times(cell, name, dtype):
    rnn, x = jaxops.linen.RNN(cell(5, dtype=dtype)), jnp.ones((2, 8, 3), dtype)
    params = jax.eval_shape(rnn.init, jax.random.key(0), x)
    timed = trial.module(name).fingerprint({"dtype": dtype})
    assert tables.looked_up(rnn.apply, params, x)["cell"] == timed


def test_a_short_sequence_stays_on_xla(tuned_card):
    weights, x = lstm_shapes(steps=7)
    with tuned_card():
        assert jaxops.explain(jaxops.lstm, weights, x)[0].implementation == "xla"


def call(name, problem):
    """The public operation on one of `tune`'s problems, with the default implementation."""
    function, args = trial.module(name).trial(problem)
    if name != "lstm":
        return function(None, *args)
    weights, *_, x = args[0]
    return jaxops.lstm(weights, x, time_major=True)


def key_of(name, problem):
    """What the operation looks up."""
    fingerprint = getattr(trial.module(name), "fingerprint", None)
    return problem | {"cell": fingerprint(problem)} if fingerprint else problem


@pytest.mark.parametrize("name", NAMES)
def test_each_tuned_problem_is_the_one_that_its_operation_looks_up(tuned_card, monkeypatch, name):
    def stop(device_kind, kernel, problem, rule):
        raise LookupError(kernel, {**problem, "dtype": np.dtype(problem["dtype"]).name})

    monkeypatch.setattr(lookup, "find", stop)
    for problem in trial.module(name).PROBLEMS:
        with tuned_card(), pytest.raises(LookupError) as caught:
            jax.eval_shape(functools.partial(call, name, problem))
        key = key_of(name, problem)
        assert caught.value.args == ("recurrent" if "cell" in key else name, key)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("verdict", "implementation"),
    [(("passed", 1, 2), "pallas"), (("passed", 3, 2), "xla"), (("failed",), "xla")],
    ids=str,
)
def test_each_operation_follows_the_table(tuned_card, name, verdict, implementation):
    problem = trial.module(name).PROBLEMS[0]
    kind = f"{KIND} {verdict}"  # A choice is kept with its trace.
    stored = {field: [x] if field == "cell" else x for field, x in key_of(name, problem).items()}
    tables.write(kind, **{name: [table.Entry(stored, *verdict)]})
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
