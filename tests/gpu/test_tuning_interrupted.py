"""Stopping `python -m jaxops tune` halfway leaves the old table, and no process behind."""

import os
import signal
import subprocess
import sys

import pytest

from jaxops._dispatch import table

# The real command and its children, with one trial that ends and one that never does.
PROGRAM = """
import sys, time, types
from unittest import mock

def quick():
    return dict

def endless():
    print("measuring", flush=True)
    time.sleep(600)

def slow():
    return endless

if __name__ == "__main__":
    from jaxops.__main__ import main

    trials = {"lstm": [types.SimpleNamespace(prepare=prepare) for prepare in (quick, slow)]}
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jaxops._tuning.tune.trials_of", lambda kernels: trials),
    ):
        sys.exit(main(["tune", "--workers", "1"]))
"""


@pytest.mark.parametrize("how", ["Ctrl-C", "killed"])
def test_the_old_table_survives(tmp_path, monkeypatch, how):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path, entry = table.user_path("cpu"), table.Entry("float32", 128, 32, 8, {"chunk": 4}, 1.0, 2.0)
    table.update(path, "cpu", {"lstm": [entry]})
    before = path.read_bytes()

    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen(
        [sys.executable, tmp_path / "program.py"],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as tuning:
        assert any("measuring" in line for line in tuning.stdout), tuning.stderr.read()
        if how == "Ctrl-C":
            os.killpg(tuning.pid, signal.SIGINT)
        else:
            tuning.kill()
        _, errors = tuning.communicate(timeout=60)  # A child that lived on would hold the pipes.

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    if how == "Ctrl-C":
        assert (tuning.returncode, errors.partition(".")[0]) == (1, "Interrupted")
