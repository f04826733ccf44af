"""Time contenders against each other, and print the results as Markdown tables."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Contender = Callable[[], Any]  # Returns a pytree of arrays, once they are computed.

_SETTLE_SECONDS = 0.005  # For the last contender's threads to stop spinning.
_TURN_SECONDS = 0.025


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    """A contender that calls a JAX function on arguments that are already on the device."""
    function, args = jax.jit(function), jax.block_until_ready(jax.device_put(args))
    return lambda: jax.block_until_ready(function(*args))


def check_agreement(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raise unless every array matches the first result's, relative to its largest value."""
    first, *others = results
    for name in others:
        pairs = zip(jax.tree.leaves(results[name]), jax.tree.leaves(results[first]), strict=True)
        for pair in pairs:
            actual, expected = (np.asarray(array, np.float32) for array in pair)
            np.testing.assert_allclose(
                actual,
                expected,
                rtol=0,
                atol=tolerance * np.abs(expected).max(),
                equal_nan=False,
                err_msg=f"{name} disagrees with {first}",
            )


class Times(NamedTuple):
    turns: Mapping[str, Sequence[float]]  # Each contender's seconds per call, round by round.

    def seconds(self, name: str) -> float:
        return statistics.median(self.turns[name])

    def ratio(self, name: str, base: str) -> float:
        """The median of the rounds' own ratios, which a drift in the machine's speed spares."""
        pairs = zip(self.turns[name], self.turns[base], strict=True)
        return statistics.median(a / b for a, b in pairs)


def race(contenders: Mapping[str, Contender], rounds: int, seconds: float = 0) -> Times:
    """The contenders take turns, so that noise hits them alike, for at least this long."""
    for contender in contenders.values():
        contender()
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while min(map(len, turns.values())) < rounds or time.perf_counter() < end:
        for name, contender in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            turns[name].append(_take_turn(contender))
    return Times(turns)


def _take_turn(contender: Contender) -> float:
    """Short calls repeat, so that waking the threads and filling the caches do not count."""
    seconds: list[float] = []
    while sum(seconds) < _TURN_SECONDS:
        start = time.perf_counter()
        contender()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: object) -> None:
    """Floats get three significant digits."""
    texts = [_three_digits(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
