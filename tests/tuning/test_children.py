"""The child processes in which `tune` and the GPU report run their jobs."""

import functools
import os
import time

import pytest

from jaxops._tuning.children import OutOfTimeError, Pool
from jaxops._tuning.jobs import Failure, Step, UnavailableError

LIMIT = 300
BRIEF = 1 / LIMIT  # The share of it that is one second.


def behave(how, alone=False):
    """A job that goes wrong as it is told to."""
    yield Step("behaving", alone, share=BRIEF if how == "hang" else 1)
    if how == "hang":
        time.sleep(1000)
    if how == "crash":
        os._exit(3)
    if how == "raise":
        raise ValueError("as told")
    if how == "lack":
        raise UnavailableError("no profiler")
    if how == "fault":
        os.environ["FAULT"] = "1"
    if "FAULT" in os.environ:  # As on a GPU, nothing works after it.
        raise RuntimeError("illegal address")
    return os.getpid()


def run(jobs, workers=1):
    with Pool(workers, LIMIT) as pool:
        return dict(pool.run(jobs))


@pytest.mark.parametrize(
    ("how", "alone", "status", "reason"),
    [
        ("hang", True, "unfinished", "did not finish within 1 s"),
        ("crash", False, "failed", "exit status 3"),
        ("fault", True, "failed", "illegal address"),
    ],
)
@pytest.mark.long
def test_a_bad_job_costs_only_its_own_result(how, alone, status, reason):
    outcomes = run({job: functools.partial(behave, job, alone) for job in (how, "sound")})
    assert isinstance(outcomes["sound"], int)
    assert (outcomes[how].status, outcomes[how].fatal) == (status, True)
    assert outcomes[how].reason.startswith("while behaving, ")
    assert reason in outcomes[how].reason


def test_a_child_outlives_a_mere_exception():
    hows = "sound", "raise", "lack", "sound"
    first, raised, lacked, last = run(
        dict(enumerate(functools.partial(behave, h) for h in hows))
    ).values()
    assert first == last
    assert raised == Failure("while behaving, ValueError: as told", "failed")
    assert lacked.status == "unfinished"


def crowd(marker):
    yield Step("allocating")
    if not marker.exists():
        marker.touch()
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return "fits"


def test_a_job_that_was_crowded_out_gets_a_second_try(tmp_path):
    assert run({"job": functools.partial(crowd, tmp_path / "tried")}) == {"job": "fits"}


def tick(folder):
    """It lives for longer than its limit, but spends most of that time paused."""
    yield Step("waiting")
    while not (folder / "watching").exists():
        time.sleep(0.01)
    yield Step("ticking", share=3 * BRIEF)
    while not (folder / "watched").exists():
        with (folder / "ticks").open("a") as ticks:
            ticks.write(".")
        time.sleep(0.01)
    return "stopped"


def watch(folder):
    yield Step("waiting")
    (folder / "watching").touch()
    while not (folder / "ticks").exists():
        time.sleep(0.01)
    yield Step("settling", alone=True)
    time.sleep(0.5)
    before = (folder / "ticks").stat().st_size
    yield Step("watching", alone=True)
    time.sleep(3)
    after = (folder / "ticks").stat().st_size
    (folder / "watched").touch()
    return after - before


@pytest.mark.long
def test_the_others_and_their_clocks_stand_still_while_a_job_is_alone(tmp_path):
    jobs = {job.__name__: functools.partial(job, tmp_path) for job in (tick, watch)}
    assert run(jobs, workers=2) == {"watch": 0, "tick": "stopped"}


def sleep(path):
    yield Step("sleeping")
    path.write_text(str(os.getpid()))
    time.sleep(1000)


def after(path):
    yield Step("waiting")
    while not (path.exists() and path.read_text()):
        time.sleep(0.01)


def test_a_result_does_not_wait_for_an_earlier_job_and_no_child_outlives_the_pool(tmp_path):
    jobs = {job.__name__: functools.partial(job, tmp_path / "pid") for job in (sleep, after)}
    with Pool(2, LIMIT) as pool:
        assert next(pool.run(jobs)) == ("after", None)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_job_that_the_deadline_cuts_off_has_no_outcome(tmp_path):
    with Pool(1, LIMIT, time.monotonic() + 1) as pool, pytest.raises(OutOfTimeError):
        next(pool.run({"job": functools.partial(sleep, tmp_path / "pid")}))
