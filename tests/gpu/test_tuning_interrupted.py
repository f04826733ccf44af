"""Stopping `python -m jaxops tune` halfway leaves the old table, and no process behind."""

import functools
import os
import pathlib
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from jaxops.__main__ import main
from jaxops._dispatch import table
from jaxops._tuning.jobs import Step
from tests.support import tables


def busy():
    yield Step("compiling")
    print("compiling", flush=True)
    time.sleep(600)


def endless(marker):
    yield Step("waiting")
    while not marker.exists():
        time.sleep(0.01)
    yield Step("measuring", exclusive=True)
    print("measuring", flush=True)
    time.sleep(600)


def tune(marker):
    """The real command, with a trial that never ends and another that the first one pauses."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    jobs = {"busy": busy, "endless": functools.partial(endless, pathlib.Path(marker))}
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        mock.patch("jaxops._dispatch.stamp.current"),
        mock.patch("jaxops._tuning.tune.jobs", return_value=jobs),
    ):
        sys.exit(main(["tune", "--kernels", "lstm", "--workers", "2"]))


@pytest.mark.parametrize("how", ["Ctrl-C", "killed"])
def test_the_old_table_survives(tmp_path, monkeypatch, how):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tables.write("cpu", lstm=[tables.won({"dtype": "float32"})])
    path, marker = table.user_path("cpu"), tmp_path / "marker"
    before = path.read_bytes()

    with subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import tune; tune({str(marker)!r})"],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as tuning:
        assert any("compiling" in line for line in tuning.stdout), tuning.stderr.read()
        marker.touch()
        assert any("measuring" in line for line in tuning.stdout), tuning.stderr.read()
        if how == "Ctrl-C":
            os.killpg(tuning.pid, signal.SIGINT)
        else:
            tuning.kill()
        _, errors = tuning.communicate(timeout=60)  # A surviving worker would hold the pipes.

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    if how == "Ctrl-C":
        assert (tuning.returncode, errors.partition(".")[0]) == (1, "Interrupted")
