"""Test, tune and time the GPU kernels, most useful stage first, and save each result at once.

    python -m benchmarks.gpu_report FOLDER --seconds 120    # The first figures.
    python -m benchmarks.gpu_report FOLDER                  # Resume. Repeat until it is done.

Run it from the root of a clone. It needs no install and no network. FOLDER receives <card>.md (the
figures), <card>.jsonl (what a later run resumes from) and jaxops/<card>.json (the table).
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import benchmarks
from benchmarks.gpu.results import ResultLog
from benchmarks.gpu.stages import Stages, compute_stamp, describe_machine
from jaxops._dispatch import table
from jaxops._tuning.command import add_options, positive
from jaxops._tuning.jobs import Failure
from jaxops._tuning.pool import Pool

_STAGES = ("launch", "headline", "survey", "test", "cpu", "tune", "autotuned")
_TIME_LIMIT = 90  # Three times the estimate for the slowest step: autotuning an unrolled LSTM.
_SECONDS_TO_STOP = 3


def main(argv: Sequence[str] | None, start: float) -> int:
    """The exit status is 1 if any job has failed, in this run or in an earlier run."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=positive, default=475, help="the time limit of this run")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES)
    add_options(parser, time_limit=_TIME_LIMIT)
    parser.add_argument("--retry", action="store_true", help="try again whatever did not pass")
    parser.add_argument("--rehearse", action="store_true", help="a smoke test in the interpreter")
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
            stages = _set_up(pool, arguments)
            for name, run in _most_useful_first(stages):
                if name in arguments.stages:
                    run()
        print(f"Done in {time.monotonic() - start:.0f} s.")
    except (TimeoutError, KeyboardInterrupt):
        print("Stopped early. Every result so far is saved: run this again to resume.")
    return int(stages is not None and stages.results.has_failure())


def _set_up(pool: Pool, arguments: argparse.Namespace) -> Stages:
    """Only workers use the GPU, so a GPU fault or hang cannot stop this process."""
    jobs = {kernel: functools.partial(compute_stamp, kernel) for kernel in arguments.kernels}
    found = dict(pool.run({"machine": describe_machine, **jobs}))
    if isinstance(found["machine"], Failure):
        sys.exit(f"JAX does not start: {found['machine'].reason}")
    platform, kind, versions = found["machine"]
    if platform != "gpu" and not arguments.rehearse:
        sys.exit("JAX finds no GPU; try --rehearse.")
    stamps = {kernel: found[kernel] for kernel in jobs}
    ids = {k: "" if isinstance(s, Failure) else f"{s.jax} {s.program}" for k, s in stamps.items()}
    path = arguments.folder / table.user_path(kind).with_suffix(".jsonl").name
    heading = f"{'A smoke test in the interpreter' if arguments.rehearse else kind}; {versions}"
    results = ResultLog(path, heading, ids, retry=arguments.retry)
    return Stages(pool, results, kind, stamps, arguments.rehearse)


def _most_useful_first(stages: Stages) -> Iterator[tuple[str, Callable[[], None]]]:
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
    yield from each(lstm + others, stages.autotuned)


if __name__ == "__main__":
    sys.exit(main(None, benchmarks.IMPORTED_AT))
