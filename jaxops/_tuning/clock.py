"""Time contenders against each other, by the host's clock."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

Contender = Callable[[], Any]  # Blocks until its result, a pytree of arrays, is ready.

_AUTOTUNE: Any = {"xla_gpu_autotune_level": 4, "xla_gpu_enable_triton_gemm": True}


class Times(NamedTuple):
    samples: Mapping[str, Sequence[float]]  # Each contender's seconds per call, in each round.

    def seconds(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def milliseconds(self, name: str) -> float:
        """Rounded to four significant digits."""
        return float(f"{1000 * self.seconds(name):.4g}")

    def ratio(self, name: str, base: str) -> float:
        """The median of each round's ratio, so that drift in the machine's speed cancels."""
        pairs = zip(self.samples[name], self.samples[base], strict=True)
        return statistics.median(a / b for a, b in pairs)


class Jitted:
    """A contender that calls a JAX function on arguments that are already on the device."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._function, self._args = jax.jit(function), jax.block_until_ready(jax.device_put(args))
        self._call: Callable[..., Any] = self._function

    def __call__(self) -> Any:
        return jax.block_until_ready(self._call(*self._args))

    def lower(self) -> Any:
        """Trace and lower, which needs no GPU, and return the shapes of the result."""
        return self._function.lower(*self._args).out_info

    def compile(self, *, autotune: bool = False) -> None:
        """Workers start with XLA's autotuning off. Pass `autotune` only in an exclusive step."""
        self._call = self._function.lower(*self._args).compile(_AUTOTUNE if autotune else None)


def time_one_call(contender: Contender) -> float:
    start = time.perf_counter()
    contender()
    return time.perf_counter() - start


def benchmark(
    contenders: Mapping[str, Contender],
    rounds: int,
    seconds: float = 0,
    measure: Callable[[Contender], float] = time_one_call,
) -> Times:
    """Interleave the contenders, so noise hits all alike, for at least `rounds` and `seconds`."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while min(map(len, samples.values())) < rounds or time.perf_counter() < end:
        for name, contender in contenders.items():
            samples[name].append(measure(contender))
    return Times(samples)
