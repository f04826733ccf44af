"""Test, tune and time the GPU kernels, in order of worth, and save each result as it comes.

    python -m benchmarks.gpu_report FOLDER --seconds 120    # The first figures.
    python -m benchmarks.gpu_report FOLDER                  # Carry on. Repeat until it is done.

Run it from the root of a clone. It needs no install and no network. FOLDER receives <card>.md (the
figures), <card>.jsonl (what a later call carries on from) and jaxops/<card>.json (the table).
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import benchmarks
from benchmarks.gpu import machine
from benchmarks.gpu.results import Journal
from benchmarks.gpu.stages import Stages
from jaxops._dispatch import table
from jaxops._tuning.children import OutOfTimeError, Pool
from jaxops._tuning.command import add_options, positive
from jaxops._tuning.jobs import Failure

_STAGES = ("launch", "headline", "survey", "test", "cpu", "tune", "race")
_TIME_LIMIT = 90  # The slowest compilation, an unrolled LSTM with autotuning, should take a third.
_SECONDS_TO_STOP = 3


def main(argv: Sequence[str] | None, start: float) -> int:
    """The exit status is 1 if any job has failed, in this call or in an earlier one."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=positive, default=475, help="end within so many")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES)
    add_options(parser, time_limit=_TIME_LIMIT)
    parser.add_argument("--retry", action="store_true", help="try again whatever did not pass")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in the interpreter")
    arguments = parser.parse_args(argv)
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"folder cannot be made: {error}")
    os.environ["XDG_CACHE_HOME"] = str(arguments.folder.resolve())
    if arguments.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ.setdefault("PJRT_NPROC", "32")  # Threads for the interpreter.

    stages, deadline = None, start + arguments.seconds - _SECONDS_TO_STOP
    try:
        with Pool(arguments.workers, arguments.time_limit, deadline) as pool:
            stages = _open(pool, arguments)
            for name, run in _in_order_of_worth(stages):
                if name in arguments.stages:
                    run()
        print(f"Done in {time.monotonic() - start:.0f} s.")
    except (OutOfTimeError, KeyboardInterrupt):
        print("Stopped early. Every result so far is saved: run this again to carry on.")
    return int(any(map(_failed, stages.journal.outcomes.values() if stages else ())))


def _failed(outcome: Any) -> bool:
    """A peer that is left out of a row is no failure of ours."""
    notes = () if isinstance(outcome, Failure) else outcome.get("notes", ())
    return isinstance(outcome, Failure) or any(note.startswith("kernel ") for note in notes)


def _open(pool: Pool, arguments: argparse.Namespace) -> Stages:
    """Only children touch the card, so nothing on it can stop this process."""
    jobs = {kernel: functools.partial(machine.identify, kernel) for kernel in arguments.kernels}
    found = dict(pool.run({"machine": machine.describe, **jobs}))
    if isinstance(found["machine"], Failure):
        sys.exit(f"JAX does not start: {found['machine'].reason}")
    platform, kind, versions = found["machine"]
    if platform != "gpu" and not arguments.rehearse:
        sys.exit("JAX finds no GPU; try --rehearse.")
    stamps = {kernel: found[kernel] for kernel in jobs}
    ids = {k: "" if isinstance(s, Failure) else f"{s.jax} {s.program}" for k, s in stamps.items()}
    path = arguments.folder / table.user_path(kind).with_suffix(".jsonl").name
    heading = f"{'A rehearsal in the interpreter' if arguments.rehearse else kind}; {versions}"
    journal = Journal(path, heading, ids, retry=arguments.retry)
    return Stages(pool, journal, kind, stamps, arguments.rehearse)


def _in_order_of_worth(stages: Stages) -> Iterator[tuple[str, Callable[[], None]]]:
    lstm = [kernel for kernel in stages.stamps if kernel == "lstm"]
    others = [kernel for kernel in stages.stamps if kernel != "lstm"]

    def each(kernels: list[str], *steps: Callable[[str], None]) -> Iterator[tuple[str, Callable]]:
        return ((step.__name__, functools.partial(step, k)) for step in steps for k in kernels)

    yield "launch", stages.launch
    yield from each(lstm, stages.headline, stages.survey, stages.test)
    yield from each(others, stages.survey)
    yield "cpu", stages.cpu
    # From here on most of the time goes on autotuning, one job after another.
    yield from each(lstm, stages.tune)
    yield from each(others, stages.test, stages.tune)
    yield from each(lstm + others, stages.race)


if __name__ == "__main__":
    sys.exit(main(None, benchmarks.IMPORTED_AT))
