"""What `tune` checks, and what it stores."""

import functools
import importlib
import os
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops.__main__ import main
from jaxops._dispatch import table
from jaxops._ops.recurrent import offers, xla
from jaxops._ops.recurrent.cells import lstm as equations
from jaxops._tuning import agreement, gpu_clock, trial, tune
from jaxops._tuning.agreement import ContenderSpec
from jaxops._tuning.clock import Jitted
from jaxops._tuning.jobs import Failure
from jaxops._tuning.kernels import NAMES
from jaxops._tuning.trial import Trial
from tests.support import tables
from tests.tuning.jobs import run_here

KIND = "NVIDIA H100 of the tests"
WRONG, LATE = Failure("it is off"), Failure("it did not finish", "unfinished")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Save the LSTM's list as if every trial passed, except those with these words in the name."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    grid = tune.grid("lstm")

    def outcome(name, failures):
        times = {"kernel_ms": [1.0, 2.0], "xla_ms": 3.0}
        hits = (x for words, x in failures.items() if all(word in name for word in words))
        return next(hits, times)

    def run(failures, stamp=None):
        outcomes = {name: outcome(name, failures) for name in tune.jobs(grid)}
        tune.save(KIND, "lstm", stamp or tables.fresh_stamp(), grid, outcomes)
        return table.read(table.user_path(KIND))["lstm"].entries

    return run


def where(entries, status):
    return {(e.problem["dtype"], e.problem["hidden"]) for e in entries if e.status == status}


def test_the_fastest_configuration_that_passed_its_checks_is_stored(save):
    assert save({})[0].config["chunk"] == 8
    assert save({("check", "hidden = 61", "'chunk': 8"): WRONG})[0].config["chunk"] == 4


def test_a_failed_check_rejects_each_entry_that_applies_to_its_size(save):
    entries = save({("= float16", "hidden = 189"): WRONG, ("float32", "gate_fn = relu"): WRONG})
    float32 = {("float32", hidden) for hidden in (128, 256, 384, 512)}
    assert where(entries, "failed") == {("float16", 256), *float32}


def test_a_trial_that_ran_out_of_time_is_not_stored_as_wrong(save):
    entries = save({("= bfloat16", "hidden = 765"): LATE})
    assert (where(entries, "unfinished"), where(entries, "failed")) == ({("bfloat16", 768)}, set())


def test_running_out_of_time_keeps_an_earlier_verdict_on_the_same_kernel(save):
    before = save({})
    assert save({(): LATE}) == before
    changed = tables.fresh_stamp()._replace(program="another")
    assert {entry.status for entry in save({(): LATE}, changed)} == {"unfinished"}


def test_a_configuration_that_fails_loses_its_earlier_verdict(save):
    assert save({})[0].config["chunk"] == 8
    assert save({("check", "'chunk': 8"): WRONG, (): LATE})[0].status == "unfinished"


def test_an_entry_names_the_cells_that_were_checked(save):
    module, (entry, *_) = trial.module("lstm"), save({})
    checked = module.checks(entry.problem | {"config": entry.config})
    cells = set(map(module.fingerprint, checked))
    assert entry.problem["cell"] == sorted(cells)
    assert len(cells) == 2**3 + 4  # Each set of options, and each pair of activations.


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_every_size_of_cluster_is_checked_in_every_type(name):
    configs = trial.module(name).configs
    cases = [check.case for trials in tune.grid(name) for own in trials.checks for check in own]
    for dtype in agreement.TOLERANCES:
        taken = [n for n in range(1, 1025) if configs({"dtype": dtype, "hidden": n})]
        checked = [c["hidden"] for c in cases if c["dtype"] == dtype and "sequence_options" in c]
        assert {-(-n // 64) for n in checked} == {-(-n // 64) for n in taken}
        assert all(hidden % 2 for hidden in checked)


def checks_of(name, **changes):
    """The checks of a problem that is small enough to interpret."""
    module = trial.module(name)
    case = {**module.SMOKE_TEST, **changes}
    return [Trial(name, check, "interpret") for check in module.checks(case)]


def loop_checks(name="lstm"):
    small = {"steps": 6, "batch": 3}
    checks = checks_of(name, hidden=64, config={"chunk": 4, "weight_registers": 160})
    return [check._replace(case=check.case | small) for check in checks]


SPARSE_OPS = dict.fromkeys(problem["op"] for problem in trial.module("sparse").PROBLEMS)
SAMPLE = [
    loop_checks()[0],
    loop_checks()[2],
    loop_checks("gru")[0],
    *checks_of("reduce", dtype="bfloat16")[1:],
    *checks_of("top_k", dtype="float16")[1:],
    *checks_of("batch_fc", dtype="float16", batch=4)[:2],
    *(checks_of("sparse", op=op)[1] for op in SPARSE_OPS),
]


@pytest.mark.parametrize("check", SAMPLE, ids=str)
def test_the_real_kernels_pass_their_checks(check, kernel):
    assert run_here(check._replace(implementation=kernel).run) == {}


@pytest.fixture
def stand_in(monkeypatch):
    """Makes a function with the signature of `xla.recurrent` run in place of the time loop."""

    def install(loop):
        jax.clear_caches()
        monkeypatch.setattr(offers, "passes_of", lambda plan: loop if plan.is_pallas else None)

    yield install
    jax.clear_caches()


def test_a_trial_runs_the_configuration_that_it_names(monkeypatch):
    def stop(plan):
        raise LookupError(plan.config)

    monkeypatch.setattr(offers, "passes_of", lambda plan: stop(plan) if plan.is_pallas else None)
    function, args = trial.materialize(trial.module("gru").trial, loop_checks("gru")[1].case)
    with pytest.raises(LookupError, match="chunk=4"):
        jax.eval_shape(functools.partial(function, "interpret"), *args)


@pytest.mark.optimize(False)
@pytest.mark.parametrize(
    ("index", "options"),
    [(0, ["peephole", "cell_clip", "live", "clear", "reset_carry", "reverse"]), (3, ["gate_fn"])],
)
def test_an_lstm_that_ignores_an_option_fails_a_check(monkeypatch, stand_in, index, options):
    """The forward results must already show it, which spares compiling the gradients."""
    case = checks_of("lstm", hidden=64, config=None)[index].case | {"inference": False}
    function, args = trial.materialize(trial.module("lstm").trial, case)
    expected, step = Jitted(lambda *args: function("xla", *args)[0], *args)(), equations.step
    neutral = {"cell_clip": None, "gate_fn": jaxops.ACTIVATIONS["sigmoid"]}

    def check(option):
        def faulty_step(cell, weights, *args):
            cell = cell._replace(**{option: neutral[option]}) if option in neutral else cell
            return step(cell, (*weights[:3], None) if option == "peephole" else weights, *args)

        def faulty_loop(operands, *, reverse, **static):
            dropped = {option: None} if option in operands._fields else {}
            dropped |= {"reset_carry": None} if option == "clear" else {}
            reverse = reverse and option != "reverse"
            return xla.recurrent(operands._replace(**dropped), reverse=reverse, **static)

        monkeypatch.setattr(equations, "step", faulty_step)
        stand_in(faulty_loop)
        actual = Jitted(lambda *args: function("interpret", *args)[0], *args)()
        agreement.check(actual, expected, agreement.TOLERANCES[case["dtype"]])

    check("nothing")
    for option in options:
        with pytest.raises(ArithmeticError, match="is off by"):
            check(option)


@pytest.mark.optimize(False)
def test_a_loop_that_is_wrong_only_in_plain_inference_fails_a_check(stand_in):
    def faulty(operands, *, wanted, **static):
        results, pullback = xla.recurrent(operands, wanted=wanted, **static)
        return jax.tree.map(lambda x: x if wanted else 2 * x, results), pullback

    stand_in(faulty)
    with pytest.raises(ArithmeticError, match=r"is off by 1$"):
        run_here(loop_checks()[1].run)


@pytest.mark.parametrize(
    ("name", "wrong_when"),
    [("reduce", {"kind": "max"}), ("reduce", {"kind": "min"}), ("top_k", {"largest": False})],
    ids=str,
)
def test_a_kernel_that_is_wrong_only_where_it_is_not_timed_fails_a_check(
    monkeypatch, kernel, name, wrong_when
):
    package = importlib.import_module(f"pallas_kernels.{name}")
    real = getattr(package, name)

    def faulty(x, **options):
        return real(x.at[..., 0].set(0) if wrong_when.items() <= options.items() else x, **options)

    monkeypatch.setattr(package, name, faulty)
    jax.clear_caches()
    try:
        with pytest.raises(ArithmeticError, match="is off by"):
            run_here(checks_of(name, rows=64)[0].run)
    finally:
        jax.clear_caches()


@pytest.mark.parametrize("name", NAMES)
def test_every_check_can_be_set_up(name):
    """In one type, since a mistake in a case's options would be the same in each."""
    cases = (c.case for trials in tune.grid(name) for own in trials.checks for c in own)
    distinct = {str({**case, "config": None}): case for case in cases if case["dtype"] == "float16"}
    for case in distinct.values():  # XLA reads no configuration.

        def run(case=case):
            function, args = trial.module(name).trial(case)
            return function("xla", *args)

        assert jax.tree.leaves(jax.eval_shape(run))


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.1])
def test_the_check_fails_on_any_wrong_array(wrong):
    right = [np.zeros(3), np.ones(3)]
    agreement.check(right, right, 0.01)
    with pytest.raises(ArithmeticError):
        agreement.check([right[0], right[1] * wrong], right, 0.01)


def compare(**specs):
    xla = Jitted(lambda x: x, np.ones(3))
    return run_here(lambda: agreement.compile_and_check(xla, specs, autotune=False))


def test_a_contender_that_disagrees_or_raises_is_dropped_and_the_rest_are_kept():
    def spec(divisor, **options):
        return ContenderSpec(lambda: lambda: np.ones(3) / divisor, 0.01, **options)

    passed, dropped = compare(kernel=spec(2, is_kernel=True), right=spec(1), broken=spec(None))
    assert (list(passed), list(dropped)) == (["XLA", "right"], ["kernel", "broken"])


def test_a_gpu_fault_in_the_kernel_ends_the_job():
    def fault():
        raise RuntimeError("illegal address")

    assert list(compare(peer=ContenderSpec(lambda: fault, 0))[1]) == ["peer"]
    with pytest.raises(RuntimeError, match="illegal address"):
        compare(kernel=ContenderSpec(lambda: fault, 0, is_kernel=True))


@pytest.mark.filterwarnings("error")
def test_a_call_lasts_from_its_first_kernel_to_its_last_on_any_stream():
    def stream(number, *events):
        """Each event is a start and a length in microseconds, and a program."""
        text = "events {{ offset_ps: {}000000 duration_ps: {}000000 "
        text += 'stats {{ metadata_id: 1 str_value: "{}" }} }}'
        lines = " ".join(text.format(*event) for event in events)
        return f'lines {{ id: {number} name: "Stream #{number}" {lines} }}'

    delay = gpu_clock._delay.lower(np.ones(1)).compile().as_text().split()[1].strip(",")
    ours = (1, 9, delay), (10, 9, delay), (20, 2, "a"), (23, 4, "a"), (50, 9, delay)
    profile = jax.profiler.ProfileData.from_text_proto(
        f"""planes {{ name: "/device:GPU:0" {stream(1, *ours)} {stream(2, (60, 5, "b"))}
        stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_module" }} }} }}"""
    )
    assert list(gpu_clock._call_times(profile)) == pytest.approx([7e-6, 5e-6])


def test_tune_writes_nothing_without_a_gpu(tmp_path):
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)),
        mock.patch("jax.default_backend", return_value="cpu"),
        pytest.raises(SystemExit, match="finds no GPU"),
    ):
        main(["tune"])
    assert list(tmp_path.iterdir()) == []
