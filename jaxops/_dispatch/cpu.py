"""Choose the implementation of an operation whose only kernel is for CPUs."""

import importlib
from collections.abc import Sequence
from typing import Any, Literal

from jaxops._dispatch.decision import Decision, decide, wrong_platform
from jaxops._dispatch.target import Target

CpuImplementation = Literal["xla", "simd"] | None
IMPLEMENTATIONS = (None, "xla", "simd")


def choose(
    op: str,
    requested: CpuImplementation,
    target: Target,
    *,
    kernel: str,
    sizes: Sequence[int],
    xla_wins: str | None = None,
    **problem: Any,
) -> Decision:
    """The best implementation, or else the requested one.

    Args:
        op: The public function.
        requested: Its `implementation`.
        target: Where the call will run.
        kernel: A module in `jaxops._simd`, which has `plan` and a function of its own name.
        sizes: All the sizes of the problem. If one is 0 or symbolic, XLA runs.
        xla_wins: Why the kernel should run only if it is requested, if that is so.
        problem: The arguments of `plan`.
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

    return decide(f"this {op}", requested, target, sizes, try_kernel)
