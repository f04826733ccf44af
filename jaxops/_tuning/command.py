"""The `tune` subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence

import jax

from jaxops._dispatch import table
from jaxops._dispatch.plan import too_old_for_pallas
from jaxops._tuning.jobs import Failure, UnavailableError
from jaxops._tuning.kernels import NAMES
from jaxops._tuning.pool import DEFAULT_WORKERS, Pool


def add_options(parser: argparse.ArgumentParser, *, time_limit: int) -> None:
    """Add the options that `tune` shares with the GPU report."""
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=NAMES,
        default=NAMES,
        help="kernels not named here keep their entries (default: all)",
    )
    parser.add_argument(
        "--workers",
        type=positive,
        default=DEFAULT_WORKERS,
        help="trials to compile at once (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=positive,
        default=time_limit,
        metavar="SECONDS",
        help="for each compilation; a run on the GPU gets a quarter of this (default: %(default)s)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leave GPU memory to the workers.
    if jax.default_backend() != "gpu":
        sys.exit("There is nothing to tune: JAX finds no GPU.")
    if too_old := too_old_for_pallas():
        sys.exit(f"There is nothing to tune: {too_old}.")
    kind = jax.devices()[0].device_kind
    path = table.user_path(kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # Fail now, not after minutes of work.
        with Pool(arguments.workers, arguments.time_limit) as pool:
            lists = [_tune(pool, kind, kernel) for kernel in dict.fromkeys(arguments.kernels)]
    except OSError as error:
        sys.exit(f"The table cannot be written: {error}. XDG_CACHE_HOME chooses the folder.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The kernels that were finished are saved.")
    if any(lists):
        print(f"Wrote {path}")
    if not any(entry.status == "passed" for entries in lists for entry in entries):
        sys.exit(f"No kernel that was tried passed its checks on {kind}.")
    return 0 if all(lists) else 1


def _tune(pool: Pool, device_kind: str, kernel: str) -> Sequence[table.Entry]:
    """Run one kernel's trials, print the failures, and save the kernel's entries."""
    from rich.console import Console
    from rich.progress import track

    from jaxops._tuning import gpu_clock, trial, tune

    console = Console(highlight=False)
    try:
        if trial.needs_profiler(kernel):
            gpu_clock.warm_up()
    except UnavailableError as error:
        console.out(f"{kernel} is left as it was: {error}.")
        return []
    stamp, grid, outcomes = trial.current_stamp(kernel), tune.grid(kernel), {}
    jobs = tune.jobs(grid)
    for name, outcome in track(pool.run(jobs), f"Tuning {kernel}", len(jobs), console=console):
        outcomes[name] = outcome
        if isinstance(outcome, Failure):
            console.out(f"{outcome.status.capitalize()}: {name}: {outcome.reason}")
    entries = tune.save(device_kind, kernel, stamp, grid, outcomes)
    wins = sum(entry.wins() for entry in entries)
    console.out(f"{kernel} beats XLA at {wins} of {len(entries)} sizes.")
    if unfinished := sum(entry.status == "unfinished" for entry in entries):
        console.out(f"{unfinished} did not finish. Try fewer --workers or a longer --time-limit.")
    return entries
