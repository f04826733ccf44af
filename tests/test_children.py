"""The child processes in which `tune` runs each trial."""

import functools
import os
import time

import pytest

from jaxops._tuning import children
from jaxops._tuning.children import Failure, measure_each


def behave(how):
    """A job that goes wrong as it is told to, while it prepares or while it measures."""

    def act(when):
        if how == f"hang {when}":
            time.sleep(1000)
        if how == f"crash {when}":
            os._exit(3)
        if how == f"raise {when}":
            raise ValueError("as told")
        if how == f"fault {when}":
            os.environ["FAULT"] = "1"
        if "FAULT" in os.environ:  # As on a GPU, nothing works after it.
            raise RuntimeError("illegal address")
        return os.getpid()

    act("early")
    return lambda: act("late")


def crowd():
    """A job that runs out of memory in a process that has run another."""
    if os.environ.get("CROWDED"):
        raise MemoryError("Out of memory")
    os.environ["CROWDED"] = "1"
    return os.getpid


@pytest.fixture(autouse=True)
def held_clock(monkeypatch):
    """Hold the clock until each child is up. A short limit is then safe."""
    start = children._start

    def start_and_wait():
        child = start()
        children._ask(child, -1, functools.partial(behave, "sound"))
        assert child.pipe.recv() is None
        return child

    monkeypatch.setattr(children, "_start", start_and_wait)


@pytest.mark.parametrize(
    ("how", "seconds", "reason"),
    [
        ("hang", 2, "in time"),
        ("crash", 300, "exit status 3"),
        ("raise", 300, "Error: as told"),
        ("fault", 300, "illegal address"),
    ],
)
@pytest.mark.long
def test_a_bad_job_costs_only_its_own_result(how, seconds, reason):
    jobs = [functools.partial(behave, job) for job in ("sound", f"{how} early", f"{how} late")]
    sound, early, late = measure_each(jobs, workers=1, seconds=seconds)
    assert isinstance(sound, int)
    for outcome in early, late:
        assert isinstance(outcome, Failure)
        assert reason in outcome.reason


def test_the_same_children_serve_every_wave():
    jobs = [functools.partial(behave, job) for job in ["sound", "raise early"] * 7]
    outcomes = list(measure_each(jobs, workers=2, seconds=300))
    assert len(set(outcomes[::2])) <= 2
    assert [isinstance(outcome, Failure) for outcome in outcomes] == [False, True] * 7


def test_a_job_that_was_crowded_out_gets_a_second_try():
    first, second = measure_each([crowd, crowd], workers=1, seconds=300)
    assert isinstance(second, int)
    assert first != second
