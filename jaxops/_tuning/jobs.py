"""The jobs that `pool.py` runs, and their failures."""

import re
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple

OUT_OF_MEMORY = re.compile("out.of.memory|_ALLOC_FAILED", re.IGNORECASE)


class Step(NamedTuple):
    """A job yields a `Step` before each part of its work. Each step has its own time limit."""

    activity: str  # Follows "while" in a failure's reason.
    exclusive: bool = False  # Whether the pool pauses every other job during this step.
    limit_factor: float = 1  # Multiplies the pool's time limit.


def gpu_step(activity: str) -> Step:
    """A step that only runs compiled code, so a shorter time limit is enough to detect a hang."""
    return Step(activity, exclusive=True, limit_factor=0.25)


Steps = Generator[Step, None, Any]  # The generator returns the job's result.
Job = Callable[[], Steps]


class Failure(NamedTuple):
    """The outcome of a job that has no result."""

    reason: str
    status: Literal["failed", "unfinished"] = "failed"  # As in a table's entry.
    fatal: bool = False  # Whether the worker hung, crashed or hit a GPU fault.


class UnavailableError(Exception):
    """This machine lacks something that a job needs. The kernel is not at fault."""


def failure_from(error: Exception) -> Failure:
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    lacking = isinstance(error, UnavailableError | MemoryError) or OUT_OF_MEMORY.search(reason)
    # JAX and PyTorch raise RuntimeError for a GPU fault, which leaves the process unusable.
    return Failure(reason, "unfinished" if lacking else "failed", isinstance(error, RuntimeError))
