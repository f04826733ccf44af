"""Tuning, and the dispatch that follows its table."""

import functools
import importlib
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from benchmarks import gpu_lstm
from jaxops._dispatch import table
from jaxops._ops.lstm import xla
from jaxops._tuning import agreement, gpu_clock, lstm, trial, tune
from jaxops._tuning.children import Failure
from pallas_kernels import lstm as kernel

KIND = "NVIDIA H100 of the tests"
OTHERS = [name for name in table.KERNELS if name != "lstm"]


@pytest.fixture
def tune_here(tmp_path, monkeypatch):
    """`tune` with no children, so that patches hold. It returns the table that was saved."""

    def measure_each(jobs, **_):
        for job in jobs:
            try:
                yield job()()
            except ArithmeticError as error:
                yield Failure(str(error))

    def run(trials):
        tune.tune(trials, workers=1, seconds=1)
        return table.read(table.user_path(jax.devices()[0].device_kind))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tune, "measure_each", measure_each)
    yield run
    table._entries.cache_clear()


def test_a_wrong_configuration_is_reported_and_never_chosen(tune_here, monkeypatch, capsys):
    wrong, right = (kernel.candidates(8, "float32")[0]._replace(chunk=n) for n in (8, 4))

    def stand_in(*args, config, **options):
        return jax.tree.map(
            lambda x: (1.1 if config == wrong else 1) * x, xla.lstm(*args, **options)
        )

    monkeypatch.setattr(kernel, "lstm", stand_in)
    trials = [lstm.Trial("float32", 8, config, [(2, 2)]) for config in (wrong, right)]
    (entry,) = tune_here({"lstm": trials})["lstm"]
    assert entry.config["chunk"] == 4
    assert "Rejected float32, H = 8, {'chunk': 8" in capsys.readouterr().out


def test_a_wrong_problem_is_recorded_and_other_kernels_keep_theirs(tune_here, monkeypatch):
    def one_index_off(problem):
        def function(implementation, x):
            return x.at[0].add(implementation != "xla" and problem["size"] == 1000)

        return function, (jnp.arange(problem["size"]),)

    problems = [{"dtype": "float32", "size": size} for size in (10, 1000)]
    module = types.SimpleNamespace(PROBLEMS=problems, trial=one_index_off)
    monkeypatch.setattr(trial, "_module", lambda kernel: module)
    first = tune_here(tune.trials_of(["top_k"]))
    assert [entry.kernel_ms is None for entry in first["top_k"]] == [False, True]
    second = tune_here(tune.trials_of(["sparse"]))
    assert (second["top_k"], len(second["sparse"])) == (first["top_k"], 2)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.1])
def test_the_check_fails_on_any_wrong_array(wrong):
    right = [np.zeros(3), np.ones(3)]
    agreement.check(right, right, 0.01)
    with pytest.raises(ArithmeticError):
        agreement.check([right[0], right[1] * wrong], right, 0.01)


@pytest.mark.filterwarnings("error")
def test_a_turn_lasts_from_its_first_kernel_to_its_last_on_any_stream():
    def stream(number, *events):
        """Each event is a start and a length in microseconds, and a program."""
        text = "events {{ offset_ps: {}000000 duration_ps: {}000000 "
        text += 'stats {{ metadata_id: 1 str_value: "{}" }} }}'
        lines = " ".join(text.format(*event) for event in events)
        return f'lines {{ id: {number} name: "Stream #{number}" {lines} }}'

    hold_up = f"jit_{gpu_clock._hold_up.__name__}"
    ours = (1, 9, hold_up), (10, 9, hold_up), (20, 2, "a"), (23, 4, "a"), (50, 9, hold_up)
    profile = jax.profiler.ProfileData.from_text_proto(
        f"""planes {{ name: "/device:GPU:0" {stream(1, *ours)} {stream(2, (60, 5, "b"))}
        stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_module" }} }} }}"""
    )
    assert list(gpu_clock._turns(profile)) == pytest.approx([7e-6, 5e-6])


def test_tune_says_that_it_needs_a_gpu():
    command = [sys.executable, "-m", "jaxops", "tune"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    assert done.returncode == 1
    assert b"finds no GPU" in done.stderr


@pytest.fixture
def tuned_card(tmp_path, monkeypatch):
    """Trace for a GPU whose table has the kernel winning up to 128 units."""
    config = {"chunk": 4, "weight_registers": 160}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    entries = [
        table.Entry("float32", 128, 32, 8, config, 1.0, 2.0),
        table.Entry("float32", 256, 32, 8, config, 2.0, 1.0),
    ]
    table.update(table.user_path(KIND), KIND, {"lstm": entries})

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
    weights, x = jaxops.lstm_init(jax.random.key(0), 3, hidden), jnp.ones((5, 20, 3))
    with tuned_card():
        (choice,) = jaxops.explain(jaxops.lstm, weights, x, **options)
    assert choice.implementation == implementation
    assert reason in choice.reason


def test_the_flax_module_follows_the_table(tuned_card):
    rnn, x = jaxops.nnx.RNN(nnx.LSTMCell(3, 100, rngs=nnx.Rngs(0))), jnp.ones((5, 20, 3))
    with tuned_card():
        (choice,) = jaxops.explain(lambda rnn, x: rnn(x), rnn, x)
    assert choice.implementation == "pallas"


@pytest.mark.parametrize("name", OTHERS)
def test_each_tuned_problem_is_the_one_that_its_operation_looks_up(tuned_card, monkeypatch, name):
    def stop(device_kind, kernel, problem, *_):
        raise LookupError(kernel, {**problem, "dtype": np.dtype(problem["dtype"]).name})

    def run(problem):
        function, args = module.trial(problem)
        return function(None, *args)

    module = importlib.import_module(f"jaxops._tuning.kernels.{name}")
    monkeypatch.setattr(table, "reason_against", stop)
    for problem in module.PROBLEMS:
        with tuned_card(), pytest.raises(LookupError) as caught:
            jax.eval_shape(functools.partial(run, problem))
        assert caught.value.args == (name, problem)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    ("kernel_ms", "implementation"), [(1, "pallas"), (3, "xla"), (None, "xla")]
)
def test_each_operation_follows_the_table(tuned_card, name, kernel_ms, implementation):
    module = importlib.import_module(f"jaxops._tuning.kernels.{name}")
    problem = module.PROBLEMS[0]
    kind = f"{KIND} {kernel_ms}"  # A choice is kept with its trace.
    table.update(table.user_path(kind), kind, {name: [table.Measurement(problem, kernel_ms, 2)]})

    def run():
        function, args = module.trial(problem)
        return function(None, *args)

    with tuned_card(kind):
        assert {choice.implementation for choice in jaxops.explain(run)} == {implementation}


@pytest.mark.parametrize(("axes", "implementation"), [("ab", "pallas"), ("a", "xla")])
def test_a_shard_map_must_cover_the_whole_mesh(tuned_card, axes, implementation):
    with tuned_card():
        device = jax.sharding.get_abstract_mesh().abstract_device
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), kinds, abstract_device=device)
    specs = {"in_specs": jax.P(), "out_specs": jax.P(), "axis_names": set(axes)}
    weights, x = jaxops.lstm_init(jax.random.key(0), 3, 100), jnp.ones((5, 20, 3))
    with jax.sharding.use_abstract_mesh(mesh):
        (choice,) = jaxops.explain(jax.shard_map(jaxops.lstm, **specs), weights, x)
    assert choice.implementation == implementation


@pytest.mark.parametrize("wrong_with", [set(), {"lengths"}, {"resets"}], ids=str)
def test_an_lstm_that_disagrees_with_xla_is_not_raced(monkeypatch, wrong_with):
    def ours(problem, train, implementation, **options):
        return lambda: np.ones(3) + (implementation != "xla" and set(options) == wrong_with)

    monkeypatch.setattr(gpu_lstm.lstm_problem, "ours", ours)
    with pytest.raises(ArithmeticError, match="disagrees with XLA"):
        gpu_lstm.prepare(gpu_lstm.REHEARSAL)


@pytest.mark.long
def test_the_gpu_report_rehearses(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", tmp_path, "--rehearse"]
    subprocess.run(command, check=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    assert "tests collected" in (tmp_path / "tests.log").read_text()
    lists = table.read(tmp_path / "jaxops" / "cpu.json")
    _, *sections = (tmp_path / "race.md").read_text().split("## ")
    for name, section in zip(table.KERNELS, sections, strict=True):
        (entry,) = lists[name]
        assert min(entry.kernel_ms, entry.xla_ms) > 0
        title, _, columns, _, row = section.strip().splitlines()
        figures = dict(zip(columns.split(" | "), row.split(" | "), strict=True))
        assert title == name
        assert float(figures["XLA"]) > 0
