"""Test, tune and race the GPU kernels, and save the results as they come.

    python -m benchmarks.gpu_report FOLDER [--stages test tune race] [--kernels lstm top_k ...]

Run it from the root of a clone. It needs no install, no network and no built C++. FOLDER receives
tests.log, jaxops/<card>.json (the table to ship) and race.md (for docs/performance.md).
"""

import argparse
import contextlib
import functools
import importlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import gpu_lstm, lineup
from jaxops._tuning.children import Failure, Job, default_workers, measure_each, share_the_card
from jaxops._tuning.command import add_kernels_option
from jaxops._tuning.tune import trials_of, tune

_CHILD_SECONDS = 150  # So that one hang leaves time for the rest.


class Run(NamedTuple):
    folder: Path
    kernels: Sequence[str]
    rehearse: bool


def main(argv: Sequence[str] | None = None) -> int:
    stages = {"test": _test, "tune": _tune, "race": _race}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", nargs="+", choices=list(stages), default=list(stages))
    add_kernels_option(parser)
    parser.add_argument("--seconds", type=int, default=475, help="stop after so many")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in the interpreter")
    arguments = parser.parse_args(argv)
    run = Run(arguments.folder.resolve(), arguments.kernels, arguments.rehearse)
    run.folder.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(run.folder)
    share_the_card()
    if run.rehearse:
        os.environ.setdefault("PJRT_NPROC", "32")  # Threads for the interpreter.
    elif jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU; try --rehearse")

    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Out of time. What was finished is saved."))
    signal.alarm(arguments.seconds)
    failed = False
    for name in arguments.stages:
        start = time.monotonic()
        passed = stages[name](run)
        verdict = "passed" if passed else "FAILED"
        print(f"{name}: {verdict} in {time.monotonic() - start:.0f} s", flush=True)
        failed |= not passed
    return int(failed)


def _test(run: Run) -> bool:
    # The hook that checks annotated shapes in the rest of the suite needs more to be installed.
    command = [sys.executable, "-m", "pytest", "--confcutdir=tests/gpu", "-q", "--tb=short"]
    command += ["--collect-only"] if run.rehearse else ["-n", str(default_workers())]
    command += [f"tests/gpu/test_{name}.py" for name in ("lanes", *run.kernels)]
    with (
        (run.folder / "tests.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as tests,
    ):
        try:
            return tests.wait(_CHILD_SECONDS) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:  # A worker left in a hung kernel would spoil every timing that follows.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)


def _tune(run: Run) -> bool:
    trials = trials_of(run.kernels, rehearse=run.rehearse)
    lists = tune(trials, workers=default_workers(), seconds=_CHILD_SECONDS)
    return all(entry.kernel_ms for entries in lists.values() for entry in entries)


def _race(run: Run) -> bool:
    heats = {kernel: _heats(kernel, run.rehearse) for kernel in run.kernels}
    jobs = [job for own in heats.values() for _, job in own]
    outcomes = measure_each(jobs, workers=default_workers(), seconds=_CHILD_SECONDS)
    passed = True
    with contextlib.closing(outcomes), (run.folder / "race.md").open("a") as file:
        card = jax.devices()[0].device_kind
        print(f"\n# {card}; {_versions()}. Peers' times are over ours.", file=file, flush=True)
        for kernel, own in heats.items():
            results = [(heat, next(outcomes)) for heat, _ in own]
            passed &= not any(isinstance(outcome, Failure) for _, outcome in results)
            with contextlib.redirect_stdout(file):
                if kernel == "lstm":
                    gpu_lstm.print_table(results)
                else:
                    lineup.print_table(kernel, results)
    return passed


def _heats(kernel: str, rehearse: bool) -> list[tuple[Any, Job]]:
    module = importlib.import_module(f"benchmarks.gpu_{kernel}")
    if kernel == "lstm":
        prepare = gpu_lstm.prepare
    else:
        prepare = functools.partial(lineup.prepare, module.lineup, rehearse=rehearse)
    heats = [module.REHEARSAL] if rehearse else module.HEATS
    return [(heat, functools.partial(prepare, heat)) for heat in heats]


def _versions() -> str:
    wanted = ("jax", "flax", "torch", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
    found = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return ", ".join(f"{name} {found[name]}" for name in wanted if name in found)


if __name__ == "__main__":
    sys.exit(main())
