"""List a kernel's trials, and turn their outcomes into the entries of the tuning table."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jaxops._dispatch import table
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.stamp import Stamp
from jaxops._dispatch.table import Entry, Problem, Tuned
from jaxops._tuning import trial
from jaxops._tuning.jobs import Failure, Job
from jaxops._tuning.trial import Trial

Outcomes = Mapping[str, Any]  # By the name of the trial.

_NOT_RUN = Failure("it has not run", "unfinished")
_BEST_FIRST = "passed", "unfinished", "failed"


class EntryTrials(NamedTuple):
    """The trials for one entry. A configuration passes if `timing` and its own checks pass."""

    timing: Trial  # Its case is the entry's problem.
    checks: Sequence[Sequence[Trial]]  # For each configuration that is timed.


def grid(kernel: str, *, smoke_test: bool = False) -> list[EntryTrials]:
    """All of a kernel's trials. A smoke test interprets one tiny problem, with no checks."""
    module = trial.module(kernel)
    implementation: Implementation = "interpret" if smoke_test else "pallas"

    def trials(problem: Problem) -> EntryTrials:
        configs = module.configs(problem) if hasattr(module, "configs") else [{}]
        cases = [[] if smoke_test else module.checks(trial.configured(problem, c)) for c in configs]
        checks = [[Trial(kernel, case, implementation) for case in own] for own in cases]
        return EntryTrials(Trial(kernel, problem, implementation, configs), checks)

    return list(map(trials, [module.SMOKE_TEST] if smoke_test else module.PROBLEMS))


def jobs(grid: Sequence[EntryTrials]) -> dict[str, Job]:
    """A check that several entries need is run once."""
    return {str(each): each.run for own in grid for each in chain(*own.checks, [own.timing])}


def save(
    device_kind: str, kernel: str, stamp: Stamp, grid: Sequence[EntryTrials], outcomes: Outcomes
) -> list[Entry]:
    """Update the user's table. An unfinished entry keeps its old verdict, unless that is stale."""
    path = table.user_path(device_kind)
    old = table.read_or_ignore(path).get(kernel)
    fresh = old and (old.stamp.jax, old.stamp.program) == (stamp.jax, stamp.program)
    earlier = old.entries if old and fresh else ()
    entries = []
    for trials in grid:
        found = [_entry(trials, n, outcomes) for n in range(len(trials.checks))]
        best = min(found, key=lambda entry: (_BEST_FIRST.index(entry.status), entry.kernel_ms or 0))
        if all(entry.status == "unfinished" for entry in found):
            best = next((kept for kept in earlier if kept.problem == best.problem), best)
        entries.append(best)
    table.update(path, device_kind, {kernel: Tuned(stamp, entries)})
    return entries


def _problem(trials: EntryTrials) -> Problem:
    """An entry for the time loop applies to the cells that every configuration checks."""
    timing, checks = trials
    if (fingerprint := getattr(trial.module(timing.kernel), "fingerprint", None)) is None:
        return dict(timing.case)
    cells = [{fingerprint(each.case) for each in (timing, *own)} for own in checks]
    return {**timing.case, "cell": sorted(set.intersection(*cells))}


def _entry(trials: EntryTrials, n: int, outcomes: Outcomes) -> Entry:
    """The entry that the nth configuration would give."""
    timing, checks = trials
    problem = _problem(trials)
    own = [outcomes.get(str(each), _NOT_RUN) for each in (timing, *checks[n])]
    if statuses := {outcome.status for outcome in own if isinstance(outcome, Failure)}:
        return Entry(problem, "failed" if "failed" in statuses else "unfinished")
    return Entry(problem, "passed", own[0]["kernel_ms"][n], own[0]["xla_ms"], timing.timed[n])
