"""The GPU report's smoke test, which interprets tiny sizes, with faults injected into its jobs."""

import functools
import gc
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from benchmarks import gpu_report
from benchmarks.gpu.results import JobKey, ResultLog
from jaxops._dispatch import stamp, table
from jaxops._tuning import gpu_clock
from jaxops._tuning.jobs import Failure, Step
from jaxops._tuning.kernels import NAMES
from jaxops._tuning.pool import Pool
from tests.support import tables

gc.set_threshold(100_000, 20, 100)  # As in tests/conftest.py, which the workers do not load.


def hang(job):
    yield Step("running the kernel", exclusive=True, limit_factor=0.001)
    time.sleep(1000)


def crash(job):
    yield Step("running the kernel", exclusive=True)
    os._exit(139)


def kill_the_report(job):
    yield Step("running the kernel", exclusive=True)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)


def compile_for_ever(job):
    yield Step("compiling")
    time.sleep(1000)


def lose_the_profiler(job):
    """The real profiler runs, and records no GPU events, just as it does without CUPTI."""
    gpu_clock.warm_up.cache_clear()
    gpu_clock.large_buffer()  # Cache the CPU's tiny buffer.
    with mock.patch("jax.default_backend", return_value="gpu"):
        return (yield from job())


def skip_the_probes(job):
    """Lowering a kernel's probes for its stamp takes seconds."""
    with mock.patch.object(stamp, "fingerprint", return_value="unread"):
        return (yield from job())


def skip_the_job(job):
    yield Step("skipping")
    return {}


def speed_up(job):
    from tests.gpu.interpreter import without_waste

    with without_waste():
        return (yield from job())


def report(folder, *options, wrappers):
    """Run the report. The first pattern in `wrappers` that matches a job's name wraps that job.

    Returns the exit status, and the stage and kernel of each job that the pool was given.
    """
    given = []

    def run(pool, jobs, real=Pool.run):
        for key, job in jobs.items():
            name = " ".join(key) if isinstance(key, JobKey) else key
            given.extend([f"{key.stage} {key.kernel}"] if isinstance(key, JobKey) else [])
            if pattern := next((x for x in wrappers if re.match(x, name)), None):
                jobs[key] = functools.partial(wrappers[pattern], job)
        return real(pool, jobs)

    argv = [str(folder), "--rehearse", "--workers", "1", "--time-limit", "600", *options]
    with mock.patch.object(Pool, "run", run), mock.patch.dict(os.environ):
        return gpu_report.main(["--seconds", "800", *argv], time.monotonic()), given


def results(folder):
    lines = map(json.loads, (folder / "cpu.jsonl").read_text().split("\n")[1:])
    return {f"{x['stage']} {x['kernel']}": x.get("result", x.get("failure")) for x in lines}


def statuses(folder):
    lists = table.read(folder / "jaxops" / "cpu.json")
    return {name: [entry.status for entry in tuned.entries] for name, tuned in lists.items()}


def report_with_faults(folder):
    """`reduce` keeps its real stamp, which must be the same in every process for a resume."""
    wrappers = {
        "top_k|sparse": skip_the_probes,
        "launch top_k": hang,
        "launch sparse": skip_the_job,
        "tune reduce": lose_the_profiler,
        "tune sparse": speed_up if Path(folder, "cpu.jsonl").exists() else kill_the_report,
        "autotuned sparse": crash,
    }
    options = "--kernels", "reduce", "top_k", "sparse", "--stages", "launch", "autotuned", "tune"
    return report(folder, *options, wrappers=wrappers)


@pytest.mark.long
@pytest.mark.oldest_jax
def test_the_report_resumes_after_a_kill_and_keeps_each_failure_to_its_own_row(tmp_path):
    program = f"import {__name__} as test; test.report_with_faults({str(tmp_path)!r})"
    # A worker that outlived the report would hold the pipe open, and so block this call.
    killed = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE)
    saved = results(tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert set(saved) == {"launch reduce", "launch top_k", "launch sparse", "tune reduce"}
    assert saved["launch reduce"] == {}
    assert (saved["launch top_k"]["status"], saved["launch top_k"]["fatal"]) == ("unfinished", True)
    assert saved["launch top_k"]["reason"] in (tmp_path / "cpu.md").read_text()
    assert "profiler saw 0 of" in saved["tune reduce"]["reason"]

    # No finished job runs again, and neither does the kernel whose launch hung.
    rest = ["tune sparse", "autotuned reduce", "autotuned sparse"]
    assert report_with_faults(tmp_path) == (1, rest)
    assert saved.items() <= results(tmp_path).items()
    assert results(tmp_path)["autotuned reduce"]["XLA / kernel"] > 0
    assert "exit status 139" in results(tmp_path)["autotuned sparse"]["reason"]
    assert statuses(tmp_path) == {"reduce": ["unfinished"], "sparse": ["passed"]}


def test_the_report_stops_at_its_deadline_and_blames_no_kernel(tmp_path):
    options = "--kernels", "reduce", "--stages", "launch", "--seconds", "5"
    status, _ = report(tmp_path, *options, wrappers={"reduce": compile_for_ever})
    assert (status, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.long
def test_each_gpu_stage_runs_for_each_kernel(tmp_path):
    wrappers = {
        "reduce|batch_fc|gru": skip_the_probes,  # test_stamp.py lowers these, or "lstm" does.
        "launch": skip_the_job,  # `tune` runs the same trials.
        "headline .*training": skip_the_job,  # `survey` runs the same case.
        r"test (?!reduce)\w+ tests/": skip_the_job,  # Collect for every kernel, and run one test.
        "headline|survey|tune": speed_up,
    }
    stages = "launch", "headline", "survey", "test", "tune"
    status, given = report(tmp_path, "--stages", *stages, wrappers=wrappers)
    assert status == 0
    assert given[:8] == [*(f"launch {name}" for name in NAMES), *["headline lstm"] * 2]
    saved, lists = results(tmp_path), table.read(tmp_path / "jaxops" / "cpu.json")
    assert min(saved["headline lstm"][x] for x in ("Flax / kernel", "Flax / XLA")) > 0
    assert statuses(tmp_path) == {name: ["passed"] for name in NAMES}
    for name in NAMES:
        assert (saved[f"test {name}"], saved[f"survey {name}"]["XLA / kernel"] > 0) == ({}, True)
        assert lists[name].stamp.source == tables.fresh_stamp(name).source


@pytest.mark.parametrize(
    ("outcome", "failed"),
    [
        ({"dropped": {"kernel": "it disagrees"}}, True),
        ({"dropped": {"PyTorch": "kernel image is missing"}}, False),
        ({"skipped": True}, False),
        (Failure("it hung", "unfinished"), True),
    ],
)
def test_only_our_own_failures_fail_the_report_but_all_are_retried(tmp_path, outcome, failed):
    path = tmp_path / "card.jsonl"
    ResultLog(path, "A card", {}, retry=False).add(JobKey("survey", "a", "x"), outcome)
    assert ResultLog(path, "A card", {}, retry=False).has_failure() == failed
    assert ResultLog(path, "A card", {}, retry=True).outcomes == {}


def test_resuming_drops_only_a_truncated_line_and_a_changed_kernel(tmp_path):
    def reopen(retry=False, **stamps):
        return ResultLog(tmp_path / "card.jsonl", "A card", stamps, retry=retry)

    good, bad, old, new = (JobKey("survey", k, n) for k, n in ("aw", "ax", "by", "az"))
    log = reopen(a="1", b="1")
    for key, outcome in (good, {"ms": 1.5}), (bad, Failure("it | hung")), (old, {}):
        log.add(key, outcome)
    with (tmp_path / "card.jsonl").open("a") as file:
        file.write('\n{"stage": "su')
    reopen(a="1").add(new, {})
    assert "| y |" in (tmp_path / "card.md").read_text()
    assert reopen(a="1", b="2").outcomes == {good: {"ms": 1.5}, bad: Failure("it | hung"), new: {}}
    assert list(reopen(retry=True, a="1", b="2").outcomes) == [good, new]
