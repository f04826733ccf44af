"""The pool in which `tune` and the GPU report run their jobs.

Each worker takes over a second to import JAX, so each test checks all that its workers can show.
"""

import os
import time
from functools import partial

import pytest

from jaxops._tuning.jobs import Failure
from jaxops._tuning.pool import Pool
from tests.tuning.jobs import LIMIT, behave, sleep, tick, wait_for, watch


@pytest.mark.long
def test_a_bad_job_costs_only_its_own_result(tmp_path):
    fatal = "hang", "crash", "fault", "lack memory once"
    names = *fatal, "first", "raise", "lack a profiler", "last"
    with Pool(1, LIMIT) as pool:
        outcomes = dict(pool.run({name: partial(behave, name, tmp_path) for name in names}))
    worker = outcomes["first"]
    assert isinstance(worker, int)
    assert outcomes == {
        "hang": Failure("while behaving, it did not finish within 0.25 s", "unfinished", True),
        "crash": Failure("while behaving, it crashed with exit status 3", "failed", True),
        "fault": Failure("while behaving, RuntimeError: illegal address", "failed", True),
        "raise": Failure("while behaving, ValueError: as told", "failed"),
        "lack a profiler": Failure("while behaving, UnavailableError: no profiler", "unfinished"),
        # A worker survives an ordinary exception, and running out of memory earns a second try.
        **dict.fromkeys(["first", "last", "lack memory once"], worker),
    }


@pytest.mark.long
def test_two_workers_pause_for_each_other_and_end_with_the_pool(tmp_path):
    pid = tmp_path / "pid"
    with Pool(2, LIMIT) as pool:
        outcomes = dict(pool.run({job.__name__: partial(job, tmp_path) for job in (tick, watch)}))
        assert outcomes == {"watch": 0, "tick": "stopped"}

        # A result does not wait for an earlier job.
        jobs = {"endless": partial(sleep, pid), "brief": partial(wait_for, pid)}
        assert next(pool.run(jobs)) == ("brief", None)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_a_job_that_the_deadline_cuts_off_has_no_outcome(tmp_path):
    with Pool(1, LIMIT, time.monotonic() + 0.3) as pool, pytest.raises(TimeoutError):
        next(pool.run({"job": partial(sleep, tmp_path / "pid")}))
