"""Check and time contenders by the host's clock, and print the results as Markdown tables."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._tuning import agreement, clock
from jaxops._tuning.clock import Contender as Contender
from jaxops._tuning.clock import Jitted as Jitted
from jaxops._tuning.clock import Times as Times

_SETTLE_SECONDS = 0.005  # For the previous contender's threads to stop spinning.
_SAMPLE_SECONDS = 0.025


def check_agreement(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raise unless every array matches the first result's, relative to its largest value."""
    first, *others = results
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), dict(results))
    for name in others:
        try:
            agreement.check(arrays[name], arrays[first], tolerance, norm=np.inf)
        except ArithmeticError as error:
            raise ArithmeticError(f"{name} disagrees with {first}: {error}") from None


def benchmark(
    contenders: Mapping[str, Contender],
    rounds: int,
    seconds: float = 0,
    tolerance: float | None = 1e-4,
) -> Times:
    """Warm the contenders up, check that they agree unless `tolerance` is None, and time them."""
    if tolerance is None:
        for contender in contenders.values():
            contender()
    else:
        check_agreement({name: contender() for name, contender in contenders.items()}, tolerance)
    return clock.benchmark(contenders, rounds, seconds, _sample)


def _sample(contender: Contender) -> float:
    """Short calls repeat, so that waking the threads and filling the caches do not count."""
    time.sleep(_SETTLE_SECONDS)
    seconds: list[float] = []
    while sum(seconds) < _SAMPLE_SECONDS:
        seconds.append(clock.time_one_call(contender))
    return statistics.median(seconds)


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
