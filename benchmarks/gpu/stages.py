"""The GPU report's stages. Each stage runs those of its jobs that have no result yet."""

import functools
import importlib
import importlib.metadata
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.gpu import contenders, host, lstm, tests
from benchmarks.gpu.results import JobKey, ResultLog
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.plan import too_old_for_pallas
from jaxops._dispatch.stamp import Stamp
from jaxops._tuning import trial, tune
from jaxops._tuning.jobs import Failure, Job, Step, Steps, UnavailableError
from jaxops._tuning.pool import Pool
from jaxops._tuning.trial import Trial

_COLLECTION = "finding the tests"
_PACKAGES = ("jax", "flax", "torch", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")


def describe_machine() -> Steps:
    """A job that returns the platform, the kind of device and the versions."""
    yield Step("looking for the GPU")
    found = {d.name: d.version for d in importlib.metadata.distributions() if d.name in _PACKAGES}
    versions = ", ".join(f"{name} {found[name]}" for name in _PACKAGES if name in found)
    return jax.default_backend(), jax.devices()[0].device_kind, versions


def compute_stamp(kernel: str) -> Steps:
    yield Step("lowering the kernel")
    if too_old := too_old_for_pallas():
        raise UnavailableError(too_old)
    return trial.current_stamp(kernel)


class Stages(NamedTuple):
    """`stamps` has a `Failure` for a kernel that cannot even be lowered."""

    pool: Pool
    results: ResultLog
    device_kind: str
    stamps: Mapping[str, Stamp | Failure]
    smoke_test: bool

    @property
    def _implementation(self) -> Implementation:
        return "interpret" if self.smoke_test else "pallas"

    def launch(self) -> None:
        jobs = {}
        for kernel, stamp in self.stamps.items():
            if isinstance(stamp, Failure):
                self.results.add(JobKey("launch", kernel, "lower"), stamp)
                continue
            module = trial.module(kernel)
            case = module.SMOKE_TEST if self.smoke_test else module.PROBLEMS[0]
            first = Trial(kernel, case, self._implementation)
            jobs[JobKey("launch", kernel, str(first))] = first.run
        self._run(jobs)

    def headline(self, kernel: str) -> None:
        forward = lstm.SMOKE_TEST._replace(train=False)
        cases = [lstm.SMOKE_TEST, forward] if self.smoke_test else lstm.HEADLINES
        how = self._implementation if self._launches(kernel) else None
        row = functools.partial(lstm.row, kernel=how, autotune=False, unrolls=[8])
        self._run({JobKey("headline", kernel, str(c)): functools.partial(row, c) for c in cases})

    def survey(self, kernel: str) -> None:
        self._compare("survey", kernel, autotune=False)

    def autotuned(self, kernel: str) -> None:
        self._compare("autotuned", kernel, autotune=True)

    def _compare(self, stage: str, kernel: str, *, autotune: bool) -> None:
        module = importlib.import_module(f"benchmarks.gpu.{kernel}")
        how = self._implementation if self._launches(kernel) else None
        if hasattr(module, "row"):  # A cell's XLA path is worth timing even with no kernel.
            row = module.row
        elif how:
            row = functools.partial(contenders.row, module.contenders)
        else:
            return
        row = functools.partial(row, kernel=how, autotune=autotune)
        cases = [module.SMOKE_TEST] if self.smoke_test else module.CASES
        self._run({JobKey(stage, kernel, str(c)): functools.partial(row, c) for c in cases})

    def test(self, kernel: str) -> None:
        if not self._launches(kernel):
            return
        collection = JobKey("test", kernel, _COLLECTION)
        self._run({collection: functools.partial(tests.collect, kernel)})
        if not isinstance(found := self.results.outcomes[collection], Failure):
            names = found["tests"][:1] if self.smoke_test else found["tests"]
            self._run({JobKey("test", kernel, t): functools.partial(tests.run, t) for t in names})

    def tune(self, kernel: str) -> None:
        stamp = self.stamps[kernel]
        if isinstance(stamp, Failure) or not self._launches(kernel):
            return
        grid = tune.grid(kernel, smoke_test=self.smoke_test)

        def save() -> None:
            tune.save(self.device_kind, kernel, stamp, grid, self.results.of("tune", kernel))

        save()
        jobs = {JobKey("tune", kernel, name): job for name, job in tune.jobs(grid).items()}
        self._run(jobs, save)

    def cpu(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {"copy": Path(folder), "smoke_test": self.smoke_test}
            jobs = {JobKey("cpu", "", "tests"): functools.partial(host.test, **options)}
            for cores in host.CORE_COUNTS:
                timing = functools.partial(host.time_lstm, cores=cores, **options)
                jobs[JobKey("cpu", "", f"cores: {cores}")] = timing
            build, outcomes = JobKey("cpu", "", "build"), self.results.outcomes
            if jobs.keys() <= outcomes.keys() or isinstance(outcomes.get(build), Failure):
                return
            outcomes.pop(build, None)  # An earlier run built into a folder that is now deleted.
            self._run({build: functools.partial(host.build, **options)})
            if not isinstance(outcomes[build], Failure):
                self._run(jobs)

    def _launches(self, kernel: str) -> bool:
        """A kernel whose first launch hung or crashed would do so in every job."""
        outcomes = self.results.of("launch", kernel).values()
        fatal = any(isinstance(outcome, Failure) and outcome.fatal for outcome in outcomes)
        return not fatal and not isinstance(self.stamps[kernel], Failure)

    def _run(
        self, jobs: Mapping[JobKey, Job], after_each: Callable[[], None] = lambda: None
    ) -> None:
        left = {key: job for key, job in jobs.items() if key not in self.results.outcomes}
        for key, outcome in self.pool.run(left):
            self.results.add(key, outcome)
            after_each()
