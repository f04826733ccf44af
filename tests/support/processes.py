"""Run a program in a Python of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jaxops


def run_python(code, directory=Path(jaxops.__file__).parents[1]):
    """What it prints. It imports the jaxops in `directory`, and must succeed."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
