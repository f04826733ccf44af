"""Test, tune and race the GPU kernels, and save the results as they come.

    python -m benchmarks.gpu_report FOLDER [--stages test tune race]

Run it from the root of a clone. It needs no install, no network and no built C++. FOLDER receives
tests.log, jaxops/<card>.json (the table to ship) and race.md (the figures for docs/gpu.md).
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import gpu_race
from benchmarks.gpu_race import Heat
from benchmarks.lstm_problem import Shape
from benchmarks.race import Times, print_header, print_row
from jaxops._dispatch import table
from jaxops._tuning.children import Failure, default_workers, measure_each
from jaxops._tuning.tune import Grid, tune

_TOTAL_SECONDS = 475
_CHILD_SECONDS = 150  # So that one hang leaves time for the rest.

_TARGET_SHAPES = [
    Shape(steps, batch, hidden, hidden)
    for hidden, batch, steps in itertools.product((128, 256, 512), (16, 64), (256, 1024))
]
_HEATS = [
    *(Heat(dtype, shape) for dtype in ("float16", "bfloat16") for shape in _TARGET_SHAPES),
    *(Heat("float16", Shape(*s)) for s in [(100, 5, 40, 100), (35, 256, 300, 300)]),
    *(Heat("float16", Shape(*s)) for s in [(128, 512, 256, 256), (128, 256, 512, 512)]),
    *(Heat("float32", Shape(256, 64, hidden, hidden)) for hidden in (64, 128, 256, 384)),
]
_COLUMNS = ["Flax", "XLA", "cuDNN", "cuDNN, ragged", "jax.experimental.rnn"]


def main(argv: Sequence[str] | None = None) -> int:
    stages = {"test": _test, "tune": _tune, "race": _race}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", nargs="+", choices=list(stages), default=list(stages))
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in the interpreter")
    arguments = parser.parse_args(argv)
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # The race follows the new table, and every process leaves room on the card for the others.
    os.environ.update(XDG_CACHE_HOME=str(folder), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if arguments.rehearse:
        os.environ.setdefault("PJRT_NPROC", "32")  # Threads for the interpreter.
    elif jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU; try --rehearse")

    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Out of time. What was finished is saved."))
    signal.alarm(_TOTAL_SECONDS)
    failed = False
    for name in arguments.stages:
        start = time.monotonic()
        passed = stages[name](folder, arguments.rehearse)
        print(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
        failed |= not passed
    return int(failed)


def _test(folder: Path, rehearse: bool) -> bool:
    choice = ["-k", "defaults"] if rehearse else ["-n", str(default_workers())]
    # The hook that checks annotated shapes in the rest of the suite needs more to be installed.
    command = [sys.executable, "-m", "pytest", "--confcutdir=tests/gpu", "-q", "--tb=short"]
    with (folder / "tests.log").open("w") as log, contextlib.suppress(subprocess.TimeoutExpired):
        tests = [*command, *choice, "tests/gpu/test_kernel_values.py"]
        return subprocess.run(tests, stdout=log, stderr=log, timeout=_CHILD_SECONDS).returncode == 0
    return False


def _tune(folder: Path, rehearse: bool) -> bool:
    grid = Grid(("bfloat16",), (8,), ((3, 2),), interpret=True) if rehearse else Grid()
    entries = tune(grid, workers=default_workers(), seconds=_CHILD_SECONDS)
    kind = jax.devices()[0].device_kind
    table.update(table.user_path(kind), kind, {"lstm": entries})
    return all(entry.config for entry in entries)


def _race(folder: Path, rehearse: bool) -> bool:
    heats = [Heat("bfloat16", Shape(3, 2, 4, 8), rehearsal=True)] if rehearse else _HEATS
    results = measure_each(
        gpu_race.prepare, heats, workers=default_workers(), seconds=_CHILD_SECONDS
    )
    passed = True
    with (folder / "race.md").open("w") as file, contextlib.redirect_stdout(file):
        title = f"{jax.devices()[0].device_kind}; {_versions()}. Peers' times are over ours."
        print_header(title, ["Type", "T, B, I, H", "Ours, ms", *_COLUMNS, "Resets"])
        for heat, times in results:
            if isinstance(times, Failure):
                print_row(heat.dtype, heat.shape, times.reason)
                passed = False
            else:
                print_row(heat.dtype, heat.shape, *_figures(times))
    return passed


def _figures(times: Times) -> list[float | str]:
    def ratio(column: str) -> float | str:
        """A peer with several settings counts at its best one."""
        base = "kernel, ragged" if "ragged" in column else "kernel"
        names = [name for name in times.turns if name.partition(":")[0] == column]
        return min((times.ratio(name, base) for name in names), default="")

    resets = times.ratio("kernel, resets", "kernel") - 1
    return [1000 * times.seconds("kernel"), *map(ratio, _COLUMNS), f"{resets:+.1%}"]


def _versions() -> str:
    wanted = ("jax", "flax", "torch", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
    found = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return ", ".join(f"{name} {found[name]}" for name in wanted if name in found)


if __name__ == "__main__":
    sys.exit(main())
