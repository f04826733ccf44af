"""Choose the implementation of an operation whose only kernel is for CPUs."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from jax import Array

from jaxops._dispatch.choice import Choice, record
from jaxops._dispatch.decision import Decision, decide, wrong_platform
from jaxops._dispatch.guard import Function, Guard, guarded
from jaxops._dispatch.target import Target

CpuImplementation = Literal["xla", "simd"] | None
IMPLEMENTATIONS = (None, "xla", "simd")


class Plan(NamedTuple):
    """How one public call runs."""

    op: str
    decision: Decision
    requested: CpuImplementation

    @property
    def kernel(self) -> Function | None:
        """The kernel with its configuration, or None for XLA."""
        kernel = self.decision.kernel
        return kernel and functools.partial(kernel, config=self.decision.config)

    def recorded(self, x: Array) -> Array:
        """`x`, marked for `explain`."""
        return record(Choice(self.op, self.decision.implementation, self.decision.reason), x)

    def fallback(self, plain: Function) -> Guard | None:
        """A kernel that was asked for by name is never replaced."""
        return Guard("cpu", plain) if self.requested is None else None

    def guard(self, kernel: Function, plain: Function) -> Function:
        """`kernel`, but `plain` in an export or on another platform. It has no derivative."""
        return functools.partial(guarded, kernel, self.fallback(plain))


def plan(
    op: str,
    requested: CpuImplementation,
    target: Target,
    kernel: str,
    sizes: Sequence[int],
    xla_wins: str | None = None,
    **problem: Any,
) -> Plan:
    """The best implementation, or else the requested one.

    Args:
        op: The public function.
        requested: Its `implementation`.
        target: Where the call will run.
        kernel: A module in `jaxops._simd`, which has `plan` and a function of its own name.
        sizes: All the sizes of the problem. If one is 0 or symbolic, XLA runs.
        xla_wins: Why the kernel should run only if it is requested, if that is so.
        problem: The arguments of the kernel's `plan`.
    """

    def try_kernel() -> Decision | str:
        if target.platform != "cpu":
            return wrong_platform(requested, target)
        if xla_wins and requested is None:
            return xla_wins
        module = importlib.import_module(f"jaxops._simd.{kernel}")
        config = module.plan(**problem)
        if isinstance(config, str):
            return config
        reason = "requested" if requested else "the CPU kernel is faster"
        return Decision("simd", reason, getattr(module, kernel), config)

    return Plan(op, decide(f"this {op}", requested, target, sizes, try_kernel), requested)
