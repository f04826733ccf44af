"""Jobs for the tests of the pool. They have their own module so that no worker imports pytest."""

import os
import time

from jaxops._tuning.jobs import Step, UnavailableError

LIMIT = 300
ONE_SECOND = 1 / LIMIT  # As a step's `limit_factor`.


def behave(how, folder):
    """Go wrong in the way that `how` names, or else return the worker's process id."""
    limit_factor = ONE_SECOND / 4 if how == "hang" else 1
    yield Step("behaving", exclusive=how in ("hang", "fault"), limit_factor=limit_factor)
    if how == "fault":
        os.environ["FAULT"] = "1"
    if "FAULT" in os.environ:  # As on a GPU, a fault breaks every later job in the process.
        raise RuntimeError("illegal address")
    if how == "hang":
        time.sleep(1000)
    if how == "crash":
        os._exit(3)
    if how == "raise":
        raise ValueError("as told")
    if how == "lack a profiler":
        raise UnavailableError("no profiler")
    if how == "lack memory once" and not (folder / "tried").exists():
        (folder / "tried").touch()
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return os.getpid()


def wait_for(path):
    yield Step("waiting")
    while not (path.exists() and path.stat().st_size):
        time.sleep(0.01)


def tick(folder):
    """Its last step outlasts its time limit, but is paused for most of that time."""
    yield from wait_for(folder / "watching")
    yield Step("ticking", limit_factor=2 * ONE_SECOND)
    while not (folder / "watched").exists():
        with (folder / "ticks").open("a") as ticks:
            ticks.write(".")
        time.sleep(0.01)
    return "stopped"


def watch(folder):
    """Return how many ticks came during an exclusive step."""
    (folder / "watching").write_text(".")
    yield from wait_for(folder / "ticks")
    yield Step("settling", exclusive=True)
    time.sleep(0.5)
    before = (folder / "ticks").stat().st_size
    yield Step("watching", exclusive=True)
    time.sleep(1.7)
    after = (folder / "ticks").stat().st_size
    (folder / "watched").touch()
    return after - before


def sleep(path):
    yield Step("sleeping")
    path.write_text(str(os.getpid()))
    time.sleep(1000)


def run_here(job):
    steps = job()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
