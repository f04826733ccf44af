"""Check one problem of a kernel in `kernels/` against XLA, and time the two."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.table import Measurement, Problem
from jaxops._tuning import agreement, gpu_clock
from jaxops._tuning.children import Failure
from jaxops._tuning.clock import Times
from jaxops._tuning.gpu_clock import Contender

Function = Callable[..., Any]  # Of an implementation and the arguments.


class Trial(NamedTuple):
    kernel: str
    problem: Problem
    implementation: Implementation

    def __str__(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in self.problem.items())

    def prepare(self) -> Callable[[], Times]:
        """Compile and check, and return the function that times."""
        function, args = materialize(_module(self.kernel).trial, self.problem)
        pair, _ = checked_pair(function, args, self.implementation, str(self.problem["dtype"]))
        return lambda: gpu_clock.race(pair)


def trials(kernel: str, rehearse: bool) -> list[Trial]:
    if rehearse:
        return [Trial(kernel, _module(kernel).REHEARSAL, "interpret")]
    return [Trial(kernel, problem, "pallas") for problem in _module(kernel).PROBLEMS]


def entries(results: Sequence[tuple[Trial, Times | Failure]]) -> list[Measurement]:
    return [
        Measurement(trial.problem, None, None)
        if isinstance(times, Failure)
        else Measurement(trial.problem, times.milliseconds("kernel"), times.milliseconds("xla"))
        for trial, times in results
    ]


def materialize(trial: Callable[[Any], tuple[Function, Any]], problem: Any) -> tuple[Function, Any]:
    """`trial(problem)`, with all its arrays made by one program."""
    functions = []

    def make() -> Any:
        function, args = trial(problem)
        functions.append(function)
        return args

    args = jax.jit(make)()
    return functions[0], args


def checked_pair(
    function: Function, args: Sequence[Any], implementation: Implementation, dtype: str
) -> tuple[dict[str, Contender], Any]:
    """The contenders "kernel" and "xla", and the result on which they agree."""
    pair = {
        name: gpu_clock.jitted(functools.partial(function, how), *args)
        for name, how in (("kernel", implementation), ("xla", "xla"))
    }
    ours, theirs = (contender(gpu_clock.warm_up()) for contender in pair.values())
    agreement.check(ours, theirs, agreement.TOLERANCES[dtype])
    return pair, ours


def _module(kernel: str) -> ModuleType:
    return importlib.import_module(f"jaxops._tuning.kernels.{kernel}")
