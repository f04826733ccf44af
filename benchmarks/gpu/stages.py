"""The GPU report's stages. Each hands the pool those of its jobs that have no result yet."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import contenders, host, lstm, tests
from benchmarks.gpu.compare import Kernel
from benchmarks.gpu.results import Journal, Key
from jaxops._dispatch.stamp import Stamp
from jaxops._tuning import trial, tune
from jaxops._tuning.children import Pool
from jaxops._tuning.jobs import Failure, Job
from jaxops._tuning.trial import Trial

_COLLECTION = "finding the tests"


class Stages(NamedTuple):
    """`stamps` has a `Failure` for a kernel that cannot even be lowered."""

    pool: Pool
    journal: Journal
    device_kind: str
    stamps: Mapping[str, Stamp | Failure]
    rehearse: bool

    @property
    def _implementation(self) -> Kernel:
        return "interpret" if self.rehearse else "pallas"

    def launch(self) -> None:
        jobs = {}
        for kernel, stamp in self.stamps.items():
            if isinstance(stamp, Failure):
                self.journal.add(Key("launch", kernel, "lower"), stamp)
                continue
            module = trial.module(kernel)
            case = module.REHEARSAL if self.rehearse else module.PROBLEMS[0]
            first = Trial(kernel, case, self._implementation)
            jobs[Key("launch", kernel, str(first))] = first.run
        self._run(jobs)

    def headline(self, kernel: str) -> None:
        forward = lstm.REHEARSAL._replace(train=False)
        heats = [lstm.REHEARSAL, forward] if self.rehearse else lstm.HEADLINES
        how = self._implementation if self._launches(kernel) else None
        row = functools.partial(lstm.row, kernel=how, autotune=False, unrolls=[8])
        self._run({Key("headline", kernel, str(h)): functools.partial(row, h) for h in heats})

    def survey(self, kernel: str) -> None:
        self._compare("survey", kernel, autotune=False)

    def race(self, kernel: str) -> None:
        self._compare("race", kernel, autotune=True)

    def _compare(self, stage: str, kernel: str, *, autotune: bool) -> None:
        module = importlib.import_module(f"benchmarks.gpu.{kernel}")
        how = self._implementation if self._launches(kernel) else None
        if kernel == "lstm":  # Our XLA path is worth timing by itself.
            row = functools.partial(lstm.row, kernel=how, autotune=autotune)
        elif how:
            row = functools.partial(contenders.row, module.lineup, kernel=how, autotune=autotune)
        else:
            return
        heats = [module.REHEARSAL] if self.rehearse else module.HEATS
        self._run({Key(stage, kernel, str(h)): functools.partial(row, h) for h in heats})

    def test(self, kernel: str) -> None:
        if not self._launches(kernel):
            return
        collection = Key("test", kernel, _COLLECTION)
        self._run({collection: functools.partial(tests.collect, kernel)})
        if not isinstance(found := self.journal.outcomes[collection], Failure):
            names = found["tests"][:1] if self.rehearse else found["tests"]
            self._run({Key("test", kernel, t): functools.partial(tests.run, t) for t in names})

    def tune(self, kernel: str) -> None:
        stamp = self.stamps[kernel]
        if isinstance(stamp, Failure) or not self._launches(kernel):
            return
        grid = tune.grid(kernel, rehearse=self.rehearse)

        def save() -> None:
            tune.save(self.device_kind, kernel, stamp, grid, self.journal.of("tune", kernel))

        save()
        self._run({Key("tune", kernel, name): job for name, job in tune.jobs(grid).items()}, save)

    def cpu(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {"copy": Path(folder), "rehearse": self.rehearse}
            jobs = {Key("cpu", "", "tests"): functools.partial(host.test, **options)}
            for cores in host.CORES:
                timing = functools.partial(host.time_lstm, cores=cores, **options)
                jobs[Key("cpu", "", f"cores: {cores}")] = timing
            build, outcomes = Key("cpu", "", "build"), self.journal.outcomes
            if jobs.keys() <= outcomes.keys() or isinstance(outcomes.get(build), Failure):
                return
            outcomes.pop(build, None)  # An earlier call's libraries are gone.
            self._run({build: functools.partial(host.build, **options)})
            if not isinstance(outcomes[build], Failure):
                self._run(jobs)

    def _launches(self, kernel: str) -> bool:
        """A kernel whose first launch hung or crashed would do so in every job."""
        outcomes = self.journal.of("launch", kernel).values()
        fatal = any(isinstance(outcome, Failure) and outcome.fatal for outcome in outcomes)
        return not fatal and not isinstance(self.stamps[kernel], Failure)

    def _run(self, jobs: Mapping[Key, Job], after_each: Callable[[], None] = lambda: None) -> None:
        left = {key: job for key, job in jobs.items() if key not in self.journal.outcomes}
        for key, outcome in self.pool.run(left):
            self.journal.add(key, outcome)
            after_each()
