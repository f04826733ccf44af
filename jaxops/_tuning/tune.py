"""Run the kernels' trials, and save each kernel's entries as soon as it has them all."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from rich.console import Console
from rich.progress import track

from jaxops._dispatch import table
from jaxops._tuning import gpu_clock, lstm, trial
from jaxops._tuning.children import Failure, measure_each

Trials = Mapping[str, Sequence[Any]]  # For each kernel, its `Trial` records.


def trials_of(kernels: Sequence[str], *, rehearse: bool = False) -> Trials:
    """Everything to try. A rehearsal has one tiny trial for each kernel, in the interpreter."""
    return {
        kernel: lstm.trials(rehearse) if kernel == "lstm" else trial.trials(kernel, rehearse)
        for kernel in kernels
    }


def tune(trials: Trials, *, workers: int, seconds: float) -> table.Table:
    """Update the user's table, and print each trial that fails. Returns the new lists."""
    if trials.keys() - {"lstm"}:
        gpu_clock.warm_up()  # If the clock does not work, no kernel should get the blame.
    kind, console = jax.devices()[0].device_kind, Console()
    jobs = [tried.prepare for kernel in trials for tried in trials[kernel]]
    lists = {}
    with contextlib.closing(measure_each(jobs, workers=workers, seconds=seconds)) as outcomes:
        for kernel, tried in trials.items():
            own = zip(tried, itertools.islice(outcomes, len(tried)), strict=True)
            results = list(track(own, f"Tuning {kernel}", total=len(tried), console=console))
            for each, outcome in results:
                if isinstance(outcome, Failure):
                    console.out(f"Rejected {each}: {outcome.reason}", highlight=False)
            entries = lists[kernel] = (lstm if kernel == "lstm" else trial).entries(results)
            table.update(table.user_path(kind), kind, {kernel: entries})
            wins = sum(map(table.kernel_wins, entries))
            console.out(f"{kernel} beats XLA at {wins} of {len(entries)} sizes.", highlight=False)
    return lists
