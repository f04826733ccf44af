"""Time contenders against each other, by the host's clock."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

Contender = Callable[[], Any]  # Returns a pytree of arrays, once they are computed.


class Times(NamedTuple):
    turns: Mapping[str, Sequence[float]]  # Each contender's seconds per call, round by round.

    def seconds(self, name: str) -> float:
        return statistics.median(self.turns[name])

    def milliseconds(self, name: str) -> float:
        """To four digits, for a table."""
        return float(f"{1000 * self.seconds(name):.4g}")

    def ratio(self, name: str, base: str) -> float:
        """The median of the rounds' own ratios, which a drift in the machine's speed spares."""
        pairs = zip(self.turns[name], self.turns[base], strict=True)
        return statistics.median(a / b for a, b in pairs)


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    """A contender that calls a JAX function on arguments that are already on the device."""
    function, args = jax.jit(function), jax.block_until_ready(jax.device_put(args))
    return lambda: jax.block_until_ready(function(*args))


def one_call(contender: Contender) -> float:
    start = time.perf_counter()
    contender()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Contender],
    rounds: int,
    seconds: float = 0,
    take_turn: Callable[[Contender], float] = one_call,
) -> Times:
    """The contenders take turns, so that noise hits them alike, for at least this long."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while min(map(len, turns.values())) < rounds or time.perf_counter() < end:
        for name, contender in contenders.items():
            turns[name].append(take_turn(contender))
    return Times(turns)
