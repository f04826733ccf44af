"""Run jobs in worker processes, so that a kernel which hangs or crashes costs only its own result.

Compiling takes far longer than timing, so the workers run in parallel. While one job needs the GPU
to itself, the other workers are paused. A worker is slow to start, so the pool reuses it.

No library's pool fits: `multiprocessing`, `concurrent.futures` and loky cannot time out one job,
and Pebble cannot pause a worker together with its time limit.
"""

import collections
import contextlib
import dataclasses
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self, TypeVar

from jaxops._tuning.jobs import OUT_OF_MEMORY, Failure, Job, Step, failure_from

Name = TypeVar("Name", bound=Hashable)

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
DEFAULT_WORKERS = min(CORES, 16)  # Each worker holds a context on the GPU.

_STARTING = Step("starting")
_EXIT_SECONDS = 20  # For a killed worker to release the GPU.
# Autotuning times candidates on the GPU, so it stays off until an exclusive step turns it on.
_XLA_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


@dataclasses.dataclass(eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    pipe: Connection
    job: Any = None  # The name of the running job, or None if the worker is idle.
    step: Step = _STARTING
    seconds_left: float = 0  # For this step. Pauses do not count.
    paused: bool = False

    def signal(self, number: int) -> None:
        """Signal the worker's process group, which includes any compilers that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The next receive reports a dead worker.
            self.pipe.send(message)


class Pool:
    """A context manager that kills its workers on exit.

    Args:
        size: The most workers at once.
        seconds: The time limit of each step of a job.
        deadline: The `time.monotonic()` at which `run` raises `TimeoutError`.
    """

    def __init__(self, size: int, seconds: float, deadline: float = math.inf) -> None:
        self._size, self._seconds, self._deadline = size, seconds, deadline
        self._workers: list[_Worker] = []
        self._exclusive: _Worker | None = None  # The worker that has the GPU to itself.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill(self._workers)

    def run(self, jobs: Mapping[Name, Job]) -> Iterator[tuple[Name, Any]]:
        """Yield each job's name with its result or `Failure`, as soon as the job ends.

        A job that runs out of memory is tried once more, and fewer jobs then run at once.
        """
        waiting, retried, size = collections.deque(jobs), set(), self._size
        while waiting or self._busy():
            if time.monotonic() >= self._deadline:
                raise TimeoutError("the deadline has passed")
            if not self._exclusive:
                self._pause_or_resume(list(jobs))
            while waiting and not self._exclusive and len(self._busy()) < size:
                name = waiting.popleft()
                self._assign(name, jobs[name], size)
            for name, outcome in self._wait():
                no_memory = isinstance(outcome, Failure) and OUT_OF_MEMORY.search(outcome.reason)
                if no_memory and name not in retried:
                    retried.add(name)
                    waiting.append(name)
                    size = min(size, max(1, len(self._busy()) // 2))
                else:
                    yield name, outcome

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.job is not None]

    def _assign(self, name: Hashable, job: Job, size: int) -> None:
        self._kill([w for w in self._workers if w.job is None and w.process.poll() is not None])
        idle = [worker for worker in self._workers if worker.job is None]
        self._kill(idle[size - len(self._busy()) :])  # Surplus workers hold GPU memory.
        if not idle:
            self._workers.append(_start_worker())
        worker = idle[0] if idle else self._workers[-1]
        worker.job, worker.step, worker.seconds_left = name, _STARTING, self._seconds
        worker.send(job)

    def _pause_or_resume(self, order: Sequence[Any]) -> None:
        """Give the GPU to the earliest job that asks for it. If none asks, resume every job."""
        asking = [worker for worker in self._busy() if worker.step.exclusive]
        self._exclusive = min(asking, key=lambda worker: order.index(worker.job), default=None)
        for worker in self._busy():
            paused = self._exclusive not in (None, worker)
            if paused != worker.paused:
                worker.paused = paused
                worker.signal(signal.SIGSTOP if paused else signal.SIGCONT)
        if self._exclusive:
            self._exclusive.send("go")

    def _wait(self) -> list[tuple[Any, Any]]:
        """Wait for a message or a time limit, and return the jobs that have ended."""
        running = [worker for worker in self._busy() if not worker.paused]
        start = time.monotonic()
        seconds = min(self._deadline - start, *(worker.seconds_left for worker in running))
        ready = wait([worker.pipe for worker in running], max(seconds, 0))
        elapsed, ended = time.monotonic() - start, []
        for worker in running:
            worker.seconds_left -= elapsed
            if worker.pipe in ready or worker.seconds_left <= 0:
                ended += self._handle(worker, self._receive(worker))
        return ended

    def _receive(self, worker: _Worker) -> Any:
        if not worker.pipe.poll():
            limit = self._seconds * worker.step.limit_factor
            return Failure(f"it did not finish within {limit:g} s", "unfinished", fatal=True)
        try:
            return worker.pipe.recv()
        except (EOFError, ConnectionError):
            self._kill([worker])
        if worker.process.returncode == -signal.SIGKILL:
            return Failure("it was killed, perhaps for being out of memory", "unfinished", True)
        return Failure(f"it crashed with exit status {worker.process.returncode}", fatal=True)

    def _handle(self, worker: _Worker, message: Any) -> list[tuple[Any, Any]]:
        if worker is self._exclusive and isinstance(message, Step) and message.exclusive:
            worker.send("go")
        elif worker is self._exclusive:
            self._exclusive = None
        if isinstance(message, Step):
            worker.step, worker.seconds_left = message, self._seconds * message.limit_factor
            return []
        if isinstance(message, Failure):
            message = message._replace(reason=f"while {worker.step.activity}, {message.reason}")
            if message.fatal:
                self._kill([worker])
        name, worker.job = worker.job, None
        return [(name, message)]

    def _kill(self, workers: Sequence[_Worker]) -> None:
        workers = [worker for worker in workers if worker in self._workers]
        for worker in workers:
            worker.signal(signal.SIGKILL)
        end = min(time.monotonic() + _EXIT_SECONDS, self._deadline + 1)
        for worker in workers:
            self._workers.remove(worker)
            worker.pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.communicate(timeout=max(end - time.monotonic(), 0))


def _start_worker() -> _Worker:
    pool_end, worker_end = Pipe()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAGS}",
    }
    with worker_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as p; p.serve({worker_end.fileno()})"],
            stdin=subprocess.PIPE,
            env=environment,
            pass_fds=[worker_end.fileno()],
            process_group=0,
        )
    return _Worker(process, pool_end)


def serve(pipe_descriptor: int) -> None:
    """The main loop of a worker process."""
    threading.Thread(target=_die_with_parent, args=[os.dup(0)], daemon=True).start()
    with contextlib.suppress(ConnectionError), Connection(pipe_descriptor) as pipe:
        while True:
            pipe.send(_run_next_job(pipe))


def _run_next_job(pipe: Connection) -> Any:
    try:
        steps = pipe.recv()()
        while True:
            step = next(steps)
            pipe.send(step)
            if step.exclusive:
                pipe.recv()  # Wait until the pool has paused the other workers.
    except StopIteration as end:
        return end.value
    except Exception as error:
        return failure_from(error)


def _die_with_parent(stdin: int) -> None:
    """If the parent is killed, stdin closes. A worker in a hung kernel must not keep the GPU.

    This also ends a paused worker, because POSIX resumes an orphaned process group.
    """
    os.read(stdin, 1)
    os.killpg(0, signal.SIGKILL)
