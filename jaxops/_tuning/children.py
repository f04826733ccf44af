"""Measure in child processes, so that a kernel which hangs or crashes costs only its own result.

Compiling takes far longer than timing. So a wave of children prepares at once, and then each has
the machine to itself while it measures.
"""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Failure(NamedTuple):
    reason: str


def default_workers() -> int:
    """One for each core, up to as many GPU contexts as a card holds with ease."""
    return min(os.cpu_count() or 1, 16)


def measure_each(
    prepare: Callable[[Job], Callable[[], Result]],
    jobs: Iterable[Job],
    *,
    workers: int,
    seconds: float,
) -> Iterator[tuple[Job, Result | Failure]]:
    """Yield each job with `prepare(job)()`. Each of the two calls may take `seconds`."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The children share the card.
    waiting = iter(jobs)
    while wave := list(itertools.islice(waiting, workers)):
        children: list[_Child] = []
        try:
            children.extend(_start(prepare, job) for job in wave)
            deadline = time.monotonic() + seconds
            failures = [_answer(child, deadline) for child in children]
            for job, child, failure in zip(wave, children, failures, strict=True):
                yield job, failure or _take_turn(child, seconds)
        finally:
            for child in children:
                _stop(child)


class _Child(NamedTuple):
    process: Any
    pipe: Connection


def _start(prepare: Callable[[Any], Callable[[], Any]], job: Any) -> _Child:
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(prepare, job, theirs), daemon=True)
    process.start()
    theirs.close()
    return _Child(process, ours)


def _serve(prepare: Callable[[Any], Callable[[], Any]], job: Any, pipe: Connection) -> None:
    try:
        measure = prepare(job)
        pipe.send(None)
        pipe.recv()
        pipe.send(measure())
    except (EOFError, KeyboardInterrupt):
        pass  # The parent has gone, or is about to.
    except Exception as error:
        pipe.send(Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def _take_turn(child: _Child, seconds: float) -> Any:
    if child.process.is_alive():
        child.pipe.send(None)
    answer = _answer(child, time.monotonic() + seconds)
    _stop(child)
    return answer


def _answer(child: _Child, deadline: float) -> Any:
    try:
        if child.pipe.poll(max(0, deadline - time.monotonic())):
            return child.pipe.recv()
        _stop(child)
        return Failure("it did not finish in time")
    except (EOFError, ConnectionError):
        _stop(child)
        return Failure(f"it crashed with exit status {child.process.exitcode}")


def _stop(child: _Child) -> None:
    child.process.kill()
    child.process.join()
