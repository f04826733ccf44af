"""The child processes in which `tune` tries each configuration."""

import functools
import os
import time

import pytest

from jaxops._tuning import children
from jaxops._tuning.children import Failure, measure_each


def behave(started, how):
    """A job that goes wrong as it is told to, while it prepares or while it measures."""

    def act(when):
        if how == f"hang {when}":
            time.sleep(1000)
        if how == f"crash {when}":
            os._exit(3)
        if how == f"raise {when}":
            raise ValueError("as told")
        return how

    (started / how).touch()
    act("early")
    return lambda: act("late")


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """`behave`, with the clock held until each child is up. A short limit is then safe."""
    start = children._start

    def start_and_wait(prepare, how):
        child = start(prepare, how)
        while child.process.is_alive() and not (tmp_path / how).exists():
            time.sleep(0.02)
        return child

    monkeypatch.setattr(children, "_start", start_and_wait)
    return functools.partial(behave, tmp_path)


@pytest.mark.parametrize(
    ("how", "seconds", "reason"),
    [("hang", 3, "in time"), ("crash", 300, "exit status 3"), ("raise", 300, "Error: as told")],
)
@pytest.mark.long
def test_a_bad_child_costs_only_its_own_result(prepare, how, seconds, reason):
    jobs = [f"{how} early", f"{how} late", "sound"]
    early, late, sound = dict(measure_each(prepare, jobs, workers=3, seconds=seconds)).values()
    assert sound == "sound"
    for outcome in early, late:
        assert isinstance(outcome, Failure)
        assert reason in outcome.reason
