"""The GPU report's jobs that run `tests/gpu`. Each test is one, so that a hang has a name."""

import contextlib
import io
from pathlib import Path
from typing import Any

from jaxops._tuning.jobs import Step, Steps, UnavailableError

_ROOT = Path(__file__).parents[2]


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
    files = ["lanes", kernel] if kernel == "reduce" else [kernel]  # The simplest user of lanes.
    paths = (str(_ROOT / f"tests/gpu/test_{name}.py") for name in files)
    return {"tests": _pytest("--collect-only", *paths).collected}


def run(test: str) -> Steps:
    yield Step("running the test")
    reports = _pytest(str(_ROOT / test)).reports
    for report in reports:
        if report.failed:  # A RuntimeError retires the process, whose GPU may be in a bad state.
            crash = getattr(report.longrepr, "reprcrash", None)
            raise RuntimeError(crash.message if crash else report.longreprtext)
    return {"notes": ["skipped"]} if any(report.skipped for report in reports) else {}


def _pytest(*arguments: str) -> _Observer:
    import pytest

    # The rest of the suite's settings need more to be installed, and a JAX that has not started.
    options = [f"--confcutdir={_ROOT / 'tests/gpu'}", "-o", "addopts=", "-p", "no:cacheprovider"]
    observer = _Observer()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([*options, "-q", *arguments], plugins=[observer])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise UnavailableError(f"pytest did not run: {output.getvalue()[-300:]}")
    return observer
