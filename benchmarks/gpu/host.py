"""The GPU report's jobs for the GPU's host, which has more cores and wider vectors than CI.

The jobs work in a copy of the clone, so that no other program loads the libraries that they build.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from jaxops._tuning.jobs import Step, Steps
from jaxops._tuning.pool import DEFAULT_WORKERS

# The most useful come first.
CORE_COUNTS = [count for count in (16, 1, 4, 8, 2) if count <= DEFAULT_WORKERS]

_ROOT = Path(__file__).parents[2]
_TESTS = ["tests/simd", "tests/recurrent/test_lstm_values.py", "tests/recurrent/test_lstm_rules.py"]


def build(copy: Path, smoke_test: bool) -> Steps:
    """A smoke test builds only the narrowest vectors, unoptimized."""
    yield Step("building the C++", limit_factor=5)
    for folder in "jaxops", "benchmarks", "tests":
        shutil.copytree(_ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("lib"))
    for file in "CMakeLists.txt", "pyproject.toml":
        shutil.copy(_ROOT / file, copy)
    options = [
        f"-DCMAKE_BUILD_TYPE={'None' if smoke_test else 'Release'}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={copy / 'jaxops/_simd/lib'}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    _run(copy, "cmake", "-B", "build", *options)
    target = "jaxops_baseline" if smoke_test else "all"
    _run(copy, "cmake", "--build", "build", "--parallel", DEFAULT_WORKERS, "--target", target)
    program = "from jaxops._simd import library; print(library.unavailable() or library.widths())"
    return {"Result": f"runs {_run(copy, sys.executable, '-c', program)}"}


def test(copy: Path, smoke_test: bool) -> Steps:
    """`tests/simd` runs at every width that the processor has, the others at the widest."""
    yield Step("testing the C++", limit_factor=5)
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=line", "-k", "simd"
    tests = ["tests/simd/test_simd_rows.py"] if smoke_test else ["-n", DEFAULT_WORKERS, *_TESTS]
    return {"Result": _run(copy, *pytest, *tests)}


def time_lstm(copy: Path, cores: int, smoke_test: bool) -> Steps:
    yield Step("timing", exclusive=True, limit_factor=2)
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    program = sys.executable, "-m", "benchmarks.cpu.lstm_cores", *["--rehearse"] * smoke_test
    return json.loads(_run(copy, "taskset", "-c", allowed, *program))


def _run(folder: Path, *command: object) -> str:
    """The last line of the command's output."""
    # The pool and earlier jobs set thread counts. Here they must follow from the allowed cores.
    unset = "OMP_NUM_THREADS", "PJRT_NPROC", "NPROC", "PYTHONPATH"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(done.stdout[-3000:], done.stderr[-3000:], file=sys.stderr)
        raise ChildProcessError(f"{done.stdout[-180:]} {done.stderr[-180:]}")
    return done.stdout.strip().rpartition("\n")[2]
