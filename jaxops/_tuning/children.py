"""Measure in child processes, so that a kernel which hangs or crashes costs only its own result.

Compiling takes far longer than timing. So the children prepare a wave of jobs at once, and then
each job has the machine to itself while it measures. A child is slow to start, so it serves one
job after another until something goes wrong.
"""

import collections
import contextlib
import multiprocessing
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Job = Callable[[], Callable[[], Any]]  # Prepares, and returns the function that measures.

_JOBS_PER_CHILD = 3  # In a wave, on average. More would keep the cores busier, and fill the card.


class Failure(NamedTuple):
    reason: str
    fatal: bool = False  # Whether the process is beyond further use.


def default_workers() -> int:
    """One for each core, up to as many GPU contexts as a card holds with ease."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 16)


def share_the_card() -> None:
    """Keep this process and its children from each claiming most of the GPU's memory."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def measure_each(jobs: Sequence[Job], *, workers: int, seconds: float) -> Generator[Any]:
    """Yield `job()()` for each job in order, or a `Failure`. Each call may take `seconds`."""
    children: list[_Child] = []
    size = workers * _JOBS_PER_CHILD
    try:
        for start in range(0, len(jobs), size):
            wave = dict(enumerate(jobs[start : start + size]))
            outcomes = _run_wave(wave, children, workers, seconds)
            if crowded := {n: job for n, job in wave.items() if _lacked_memory(outcomes[n])}:
                _stop_all(children)
                outcomes |= _run_wave(crowded, children, max(1, workers // 4), seconds)
            yield from (outcomes[n] for n in wave)
    finally:
        _stop_all(children)


def _lacked_memory(outcome: Any) -> bool:
    return isinstance(outcome, Failure) and bool(re.search("(?i)out.of.memory", outcome.reason))


class _Child(NamedTuple):
    process: Any
    pipe: Connection


def _run_wave(
    wave: dict[int, Job], children: list[_Child], workers: int, seconds: float
) -> dict[int, Any]:
    """The jobs that a child takes with it when it fails are prepared again."""
    outcomes: dict[int, Any] = {}
    while left := {n: job for n, job in wave.items() if n not in outcomes}:
        children[:] = [child for child in children if child.process.is_alive()]
        for n, prepared in _prepare(left, children, workers, seconds).items():
            if isinstance(prepared, Failure):
                outcomes[n] = prepared
            elif prepared.process.is_alive():
                _ask(prepared, n)
                outcomes[n] = _answer(prepared, time.monotonic() + seconds)
    return outcomes


def _prepare(
    jobs: dict[int, Job], children: list[_Child], workers: int, seconds: float
) -> dict[int, _Child | Failure]:
    """Hand each job to the next free child. Returns the child that holds it, or how it failed."""
    waiting, free = collections.deque(jobs), list(children)
    busy: dict[_Child, tuple[int, float]] = {}
    prepared: dict[int, _Child | Failure] = {}
    while waiting or busy:
        while waiting and len(busy) < workers:
            if not free:
                children.append(_start())
                free.append(children[-1])
            child, n = free.pop(), waiting.popleft()
            _ask(child, n, jobs[n])
            busy[child] = n, time.monotonic() + seconds
        oldest, (_, deadline) = next(iter(busy.items()))
        ready = wait([child.pipe for child in busy], max(0, deadline - time.monotonic()))
        child = next((child for child in busy if child.pipe in ready), oldest)
        n, deadline = busy.pop(child)
        failure = _answer(child, deadline)
        prepared[n] = failure or child
        if not (failure and failure.fatal):
            free.append(child)
    return prepared


def _start() -> _Child:
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return _Child(process, ours)


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    measures: dict[int, Callable[[], Any]] = {}

    def respond(n: int, job: Job | None) -> Any:
        try:
            return measures.update({n: job()}) if job else measures.pop(n)()
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            # That is how JAX and PyTorch report a fault on the GPU, after which nothing runs.
            return Failure(reason, fatal=isinstance(error, RuntimeError))

    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):  # The parent has gone.
        while True:
            pipe.send(respond(*pipe.recv()))


def _die_with_parent() -> None:
    """A killed parent cannot stop its children, and one in a hung kernel would keep the card."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _ask(child: _Child, n: int, job: Job | None = None) -> None:
    """Have a job prepared, or with no job, measured."""
    with contextlib.suppress(ConnectionError):  # The answer will say so.
        child.pipe.send((n, job))


def _answer(child: _Child, deadline: float) -> Any:
    try:
        in_time = child.pipe.poll(max(0, deadline - time.monotonic()))
        answer = child.pipe.recv() if in_time else Failure("it did not finish in time", fatal=True)
    except (EOFError, ConnectionError):
        _stop_all([child])
        return Failure(f"it crashed with exit status {child.process.exitcode}", fatal=True)
    if isinstance(answer, Failure) and answer.fatal:
        _stop_all([child])
    return answer


def _stop_all(children: list[_Child]) -> None:
    for child in children:
        child.process.kill()
    for child in children:
        child.process.join()
