"""The GPU report's jobs that run `tests/gpu`. Each test is a job, so a hang names its test."""

import contextlib
import io
from pathlib import Path
from typing import Any

from jaxops._tuning.jobs import Step, Steps, UnavailableError

_ROOT = Path(__file__).parents[2]
# No simpler kernel than the reductions uses lanes.
_FILES = {"lstm": ["recurrent"], "gru": ["recurrent_cells"], "reduce": ["lanes", "reduce"]}


class _Observer:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.collected: list[str] = []
        self.reports: list[Any] = []

    def pytest_itemcollected(self, item: Any) -> None:
        self.collected.append(item.nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)


def collect(kernel: str) -> Steps:
    yield Step("collecting")
    paths = (str(_ROOT / f"tests/gpu/test_{name}.py") for name in _FILES.get(kernel, [kernel]))
    return {"tests": _pytest("--collect-only", *paths).collected}


def run(test: str) -> Steps:
    yield Step("running the test")
    reports = _pytest(str(_ROOT / test)).reports
    for report in reports:
        if report.failed:  # The GPU may be in a bad state, and a RuntimeError ends the worker.
            crash = getattr(report.longrepr, "reprcrash", None)
            raise RuntimeError(crash.message if crash else report.longreprtext)
    return {"skipped": True} if any(report.skipped for report in reports) else {}


def _pytest(*arguments: str) -> _Observer:
    import pytest

    # Skip tests/conftest.py, which needs more packages and must run before JAX starts.
    options = [f"--confcutdir={_ROOT / 'tests/gpu'}", "-o", "addopts=", "-p", "no:cacheprovider"]
    observer = _Observer()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([*options, "-q", *arguments], plugins=[observer])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise UnavailableError(f"pytest did not run: {output.getvalue()[-300:]}")
    return observer
