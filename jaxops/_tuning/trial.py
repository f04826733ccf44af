"""Check one case of a kernel in `kernels/` against XLA, and perhaps time the two."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxops._dispatch import stamp
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.stamp import Stamp
from jaxops._tuning import agreement, clock, gpu_clock
from jaxops._tuning.agreement import ContenderSpec, compile_and_check
from jaxops._tuning.clock import Jitted
from jaxops._tuning.jobs import Step, Steps, gpu_step

# Autotuning XLA pauses every other job, so skip it if the kernel loses or is this much faster.
_CLEAR_WIN = 3


class Trial(NamedTuple):
    """`run` is a job that returns "xla_ms", and "kernel_ms" for each `timed` configuration.

    With no `timed` configurations, the job only checks the kernel, and returns an empty dict.
    """

    kernel: str
    case: Mapping[str, Any]
    implementation: Implementation
    timed: Sequence[Mapping[str, int]] = ()

    def __str__(self) -> str:
        options = ", ".join(f"{name} = {value}" for name, value in self.case.items())
        return f"{'time' if self.timed else 'check'} {options}"

    def run(self) -> Steps:
        timing, rounds = bool(self.timed), 1 if self.implementation == "interpret" else 9
        timer = functools.partial(clock.benchmark, rounds=rounds)
        if timing and needs_profiler(self.kernel):
            yield Step("starting the profiler", exclusive=True)
            gpu_clock.warm_up()
            timer = gpu_clock.benchmark
        yield Step("making the inputs")
        trial = module(self.kernel).trial
        function, args = materialize(trial, self.case)
        tolerance = 0 if self.case.get("exact") else agreement.TOLERANCES[self.case["dtype"]]

        def build(config: Mapping[str, int]) -> Jitted:
            own = materialize(trial, configured(self.case, config))[0] if config else function
            return Jitted(functools.partial(own, self.implementation), *args)

        kernels = {
            f"kernel {n}": ContenderSpec(functools.partial(build, c), tolerance, is_kernel=True)
            for n, c in enumerate(self.timed or [{}])
        }
        xla = Jitted(functools.partial(function, "xla"), *args)
        passed, _ = yield from compile_and_check(xla, kernels, autotune=False, strict=True)
        if not timing:
            return {}
        yield gpu_step("timing")
        times = timer(passed)
        if any(1 < times.ratio("XLA", name) < _CLEAR_WIN for name in kernels):
            yield Step("autotuning XLA", exclusive=True)
            xla.compile(autotune=True)
            yield gpu_step("timing")
            xla()
            times = timer(passed)
        kernel_ms = [times.milliseconds(name) for name in kernels]
        return {"xla_ms": times.milliseconds("XLA"), "kernel_ms": kernel_ms}


def configured(problem: Mapping[str, Any], config: Mapping[str, int]) -> Mapping[str, Any]:
    return {**problem, "config": config} if config else problem


def current_stamp(kernel: str) -> Stamp:
    handed = (getattr(module(kernel), name, ()) for name in ("ACTIVATIONS", "BUILDERS"))
    return stamp.current(kernel, *handed)


def module(kernel: str) -> ModuleType:
    return importlib.import_module(f"jaxops._tuning.kernels.{kernel}")


def needs_profiler(kernel: str) -> bool:
    return not getattr(module(kernel), "HOST_CLOCK", False)


def materialize(trial: Callable[[Any], tuple[Any, Any]], case: Any) -> tuple[Any, Any]:
    """`trial(case)`, with one jitted program making all of the arrays."""

    def make() -> Any:
        function, args = trial(case)
        return jax.tree_util.Partial(function), args

    return jax.jit(make)()
