"""Time calls that take less time than Python needs to launch them, by the GPU's own clock.

Before each call, a long read delays the GPU and flushes its cache. The call is queued during the
delay, so the GPU never waits for the host. The time of a call runs from the start of its first
kernel or copy to the end of its last, in the trace of JAX's profiler.

Mosaic GPU's `profiler.measure` does not fit: it gives only the durations of kernels, so it misses
the gaps between them, and it jits its argument, so it cannot time PyTorch.
"""

import functools
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._tuning import clock
from jaxops._tuning.clock import Contender, Times
from jaxops._tuning.jobs import UnavailableError

_BUFFER_BYTES = 2**27  # Well over the size of the cache.
_READS = 32  # Enough for a delay of over a millisecond.
_ROUNDS, _SECONDS = 11, 0.1  # Stop at either limit: a slow contender needs few rounds.


class OnAnotherStream(NamedTuple):
    """A contender from outside JAX. `after(x)` queues the call to start once `x` is ready."""

    after: Callable[[Array], Any]

    def __call__(self) -> Any:
        return self.after(large_buffer())


@functools.cache
def warm_up() -> None:
    """Compile, and start the profiler once. Raises `UnavailableError` if the profiler fails."""
    probe = clock.Jitted(jnp.negative, large_buffer())
    jax.block_until_ready((probe(), _delay(large_buffer())))
    try:
        benchmark({"probe": probe})
    except (RuntimeError, ValueError) as error:
        raise UnavailableError(f"JAX's profiler did not run: {error}") from error


def benchmark(contenders: Mapping[str, Contender]) -> Times:
    """Interleave the contenders. First call `warm_up`, and each contender once."""
    if jax.default_backend() != "gpu":
        return clock.benchmark(contenders, 1)
    count = len(contenders)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            calls, end = 0, time.perf_counter() + _SECONDS * count
            while calls < _ROUNDS * count and time.perf_counter() < end:
                for contender in contenders.values():
                    delayed = _delay(large_buffer())
                    if isinstance(contender, OnAnotherStream):
                        contender.after(delayed)
                    else:
                        contender()  # JAX runs programs in the order in which they are called.
                calls += count
        (path,) = Path(folder).rglob("*.xplane.pb")
        seconds = list(_call_times(jax.profiler.ProfileData.from_file(str(path))))
    if len(seconds) != calls:
        raise UnavailableError(
            f"JAX's profiler saw {len(seconds)} of {calls} calls on the GPU; "
            "it needs CUPTI, and no other profiler may be attached"
        )
    return Times({name: seconds[n::count] for n, name in enumerate(contenders)})


def _call_times(profile: Any) -> Iterator[float]:
    """The seconds that each call took. A call is all the work between two delays."""
    events = [
        event
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    events.sort(key=lambda event: event.start_ns)
    for is_delay, call in itertools.groupby(events, _is_delay):
        if not is_delay:
            starts, ends = zip(*((event.start_ns, event.end_ns) for event in call), strict=True)
            yield 1e-9 * (max(ends) - min(starts))


def _is_delay(event: Any) -> bool:
    with warnings.catch_warnings():  # Under `-W error`, jaxlib's warning aborts the process.
        warnings.filterwarnings("ignore", "builtin type event_stats", DeprecationWarning)
        return ("hlo_module", "jit__delay") in event.stats


@functools.cache
def large_buffer() -> Array:
    return jnp.zeros(_BUFFER_BYTES // 4 if jax.default_backend() == "gpu" else 1, jnp.float32)


@jax.jit
def _delay(buffer: Array) -> Array:
    total = jnp.zeros((), buffer.dtype)
    for _ in range(_READS):
        total = jnp.maximum(buffer, total).sum()
    return total
