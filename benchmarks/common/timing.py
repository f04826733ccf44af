"""Time contenders against each other, and print the results as Markdown tables."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._tuning import agreement, clock
from jaxops._tuning.clock import Contender as Contender
from jaxops._tuning.clock import Times as Times

jitted = clock.Jitted

# The cores that XLA uses, and so the threads that a peer gets.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_SETTLE_SECONDS = 0.005  # For the last contender's threads to stop spinning.
_TURN_SECONDS = 0.025


def check_agreement(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raise unless every array matches the first result's, relative to its largest value."""
    first, *others = results
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), dict(results))
    for name in others:
        try:
            agreement.check(arrays[name], arrays[first], tolerance, norm=np.inf)
        except ArithmeticError as error:
            raise ArithmeticError(f"{name} disagrees with {first}: {error}") from None


def race(contenders: Mapping[str, Contender], rounds: int, seconds: float = 0) -> Times:
    """`clock.race`, after a call of each contender that is not timed."""
    for contender in contenders.values():
        contender()
    return clock.race(contenders, rounds, seconds, _take_turn)


def _take_turn(contender: Contender) -> float:
    """Short calls repeat, so that waking the threads and filling the caches do not count."""
    time.sleep(_SETTLE_SECONDS)
    seconds: list[float] = []
    while sum(seconds) < _TURN_SECONDS:
        seconds.append(clock.one_call(contender))
    return statistics.median(seconds)


def best_ratio(times: Times, peer: str, base: str) -> float | str:
    """A peer with several settings, "peer: this" and "peer: that", counts at its best one."""
    names = [name for name in times.turns if name.partition(":")[0] == peer]
    return min((times.ratio(name, base) for name in names), default="")


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def format_row(*cells: object) -> str:
    """Floats get three significant digits."""
    texts = [_three_digits(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    return f"| {' | '.join(texts)} |"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
