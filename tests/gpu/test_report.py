"""Rehearsals of the GPU report, on tiny sizes in the interpreter, with planted mishaps."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest

from benchmarks import gpu_report
from benchmarks.gpu import compare as gpu_compare
from benchmarks.gpu.compare import Entrant, as_it_is
from benchmarks.gpu.results import Journal, Key
from jaxops._dispatch import table
from jaxops._tuning import gpu_clock
from jaxops._tuning.children import Pool
from jaxops._tuning.jobs import Failure, Step
from jaxops._tuning.kernels import NAMES
from tests.gpu.test_tuning import run_here
from tests.support import tables


def hang(job):
    yield Step("running the kernel", alone=True, share=0.001)
    time.sleep(1000)


def crash(job):
    yield Step("running the kernel", alone=True)
    os._exit(139)


def kill_the_report(job):
    yield Step("running the kernel", alone=True)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)


def compile_for_ever(job):
    yield Step("compiling")
    time.sleep(1000)


def lose_the_profiler(job):
    gpu_clock.warm_up.cache_clear()
    with mock.patch.object(gpu_clock, "race", side_effect=RuntimeError("no CUPTI")):
        return (yield from job())


def report_with(mishaps, argv):
    """The real report, where `mishaps` maps a stage and a kernel to what befalls its jobs."""

    def run(pool, jobs, real=Pool.run):
        for key, job in jobs.items():
            if isinstance(key, Key):
                print(f"handing out {key.stage} {key.kernel}", flush=True)
                if mishap := mishaps.get(f"{key.stage} {key.kernel}"):
                    jobs[key] = functools.partial(globals()[mishap], job)
        return real(pool, jobs)

    with mock.patch.object(Pool, "run", run):
        sys.exit(gpu_report.main(argv, time.monotonic()))


def rehearse(folder, *options, **mishaps):
    """Returns the exit status and the jobs that were begun. A child left behind would block it."""
    mishaps = {place.replace("_", " ", 1): how.__name__ for place, how in mishaps.items()}
    argv = [str(folder), "--rehearse", "--workers", "2", "--time-limit", "600", *options]
    program = f"from {__name__} import report_with; report_with({mishaps}, {argv})"
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    lines = done.stdout.splitlines()
    return done.returncode, [x.removeprefix("handing out ") for x in lines if "handing out" in x]


def results(folder):
    lines = map(json.loads, (folder / "cpu.jsonl").read_text().split("\n")[1:])
    return {f"{x['stage']} {x['kernel']}": x.get("result", x.get("failure")) for x in lines}


@pytest.mark.long
def test_the_gpu_report_rehearses_a_kill_a_hang_and_a_resume(tmp_path):
    options = "--kernels", "reduce", "top_k", "sparse", "--stages", "launch", "race", "tune"
    mishaps = {"launch_top_k": hang, "tune_reduce": lose_the_profiler}
    status, _ = rehearse(tmp_path, *options, **mishaps, tune_sparse=kill_the_report)
    saved = results(tmp_path)
    assert status == -signal.SIGKILL
    assert set(saved) == {"launch reduce", "launch top_k", "launch sparse", "tune reduce"}
    assert "no CUPTI" in saved["tune reduce"]["reason"]
    assert "while running the kernel, it did not finish" in (tmp_path / "cpu.md").read_text()

    status, begun = rehearse(tmp_path, *options, race_reduce=crash)
    assert (status, begun) == (1, ["tune sparse", "race reduce", "race sparse"])
    assert saved.items() <= results(tmp_path).items()
    assert "exit status 139" in results(tmp_path)["race reduce"]["reason"]
    assert results(tmp_path)["race sparse"]["XLA / kernel"] > 0
    lists = table.read(tmp_path / "jaxops" / "cpu.json")
    statuses = {name: [entry.status for entry in tuned.entries] for name, tuned in lists.items()}
    assert statuses == {"reduce": ["unfinished"], "sparse": ["passed"]}

    assert rehearse(tmp_path, *options) == (1, [])


def test_the_gpu_report_rehearses_running_out_of_time(tmp_path):
    options = "--kernels", "reduce", "--stages", "launch", "--seconds", "15"
    status, _ = rehearse(tmp_path, *options, launch_reduce=compile_for_ever)
    assert (status, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.long
def test_the_gpu_report_rehearses_each_stage_for_the_card(tmp_path):
    stages = "launch", "headline", "survey", "test", "tune"
    status, begun = rehearse(tmp_path, "--stages", *stages)
    assert status == 0
    assert begun[:7] == [*(f"launch {name}" for name in NAMES), *["headline lstm"] * 2]
    saved, lists = results(tmp_path), table.read(tmp_path / "jaxops" / "cpu.json")
    assert min(saved["headline lstm"][x] for x in ("Flax / kernel", "Flax / XLA")) > 0
    for name in NAMES:
        assert (saved[f"test {name}"], saved[f"survey {name}"]["XLA / kernel"] > 0) == ({}, True)
        assert [entry.status for entry in lists[name].entries] == ["passed"]
        assert lists[name].stamp.source == tables.fresh_stamp(name).source


def test_an_entrant_that_disagrees_or_fails_loses_only_its_own_figure():
    def entrant(value):
        return Entrant(lambda: as_it_is(lambda: np.ones(3) / value), tolerance=0.01)

    entrants = {"kernel": entrant(2), "right": entrant(1), "broken": entrant(None)}
    timed, notes = run_here(lambda: gpu_compare.compare(lambda: np.ones(3), entrants, list))
    assert timed == ["XLA", "right"]
    assert [note.split()[0] for note in notes] == ["kernel", "broken"]


def test_a_resumed_journal_drops_only_a_cut_line_and_a_changed_kernel(tmp_path):
    def reopen(retry=False, **stamps):
        return Journal(tmp_path / "card.jsonl", "A card", stamps, retry=retry)

    good, bad, old, new = (Key("race", k, n) for k, n in ("aw", "ax", "by", "az"))
    journal = reopen(a="1", b="1")
    for key, outcome in (good, {"ms": 1.5}), (bad, Failure("it | hung")), (old, {}):
        journal.add(key, outcome)
    with (tmp_path / "card.jsonl").open("a") as file:
        file.write('\n{"stage": "ra')
    reopen(a="1").add(new, {})
    assert "| y |" in (tmp_path / "card.md").read_text()
    assert reopen(a="1", b="2").outcomes == {good: {"ms": 1.5}, bad: Failure("it | hung"), new: {}}
    assert list(reopen(retry=True, a="1", b="2").outcomes) == [good, new]
