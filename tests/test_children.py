"""The child processes in which `tune` tries each configuration."""

import os
import time

import pytest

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
        return how

    act("early")
    return lambda: act("late")


@pytest.mark.parametrize(
    ("how", "seconds", "reason"),
    [("hang", 20, "in time"), ("crash", 300, "exit status 3"), ("raise", 300, "Error: as told")],
)
def test_a_bad_child_costs_only_its_own_result(how, seconds, reason):
    jobs = [f"{how} early", f"{how} late", "sound"]
    early, late, sound = dict(measure_each(behave, jobs, workers=3, seconds=seconds)).values()
    assert sound == "sound"
    for outcome in early, late:
        assert isinstance(outcome, Failure)
        assert reason in outcome.reason
