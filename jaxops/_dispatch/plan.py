"""Choose between an operation's kernels and XLA. The LSTM has rules of its own, in `lstm.py`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._dispatch import table
from jaxops._dispatch.choice import Choice, Implementation, record
from jaxops._dispatch.decision import Decision, decide, load, too_old_for_pallas, wrong_platform
from jaxops._dispatch.guard import Function, Guard, guarded
from jaxops._dispatch.target import Target


class Offer(NamedTuple):
    """A kernel that an operation could use, and what it would have to do on one device.

    Attributes:
        kernel: A module in `jaxops._simd` or `pallas_kernels`, which has `plan` and a function of
            its own name.
        problem: The arguments of that `plan`. For a GPU they are also the key to the table:
            `dtype`, sizes, and variants that are strings or booleans.
        xla_wins: Why the kernel should run only if it is requested, if that is so.
        streamed: The sizes that only add more of the same traffic to a GPU's memory, so that a
            measurement also speaks for any larger one.
        margin: How many times as fast as XLA a GPU kernel must have been, to make up for a fusion
            that it would prevent.
        options: Further arguments of `plan`, which have no bearing on the table.
    """

    kernel: str
    problem: Mapping[str, Any]
    xla_wins: str | None = None
    streamed: Collection[str] = ()
    margin: float = 1
    options: Mapping[str, Any] = {}

    def load(self, implementation: Implementation, reason: str) -> Decision | str:
        return load(implementation, reason, self.kernel, {**self.problem, **self.options})


class Plan(NamedTuple):
    """How one public call runs."""

    op: str
    decision: Decision
    requested: Implementation | None

    @property
    def kernel(self) -> Function | None:
        """The kernel with its configuration, or None for XLA."""
        kernel = self.decision.kernel
        return kernel and functools.partial(kernel, config=self.decision.config)

    @property
    def is_pallas(self) -> bool:
        return self.decision.is_pallas

    @property
    def is_interpreted(self) -> bool:
        return self.decision.implementation == "interpret"

    def recorded(self, x: Array) -> Array:
        """`x`, marked for `explain`."""
        return record(Choice(self.op, self.decision.implementation, self.decision.reason), x)

    def fallback(self, plain: Function) -> Guard | None:
        """The guard for `with_reference`."""
        return self.decision.fallback(self.requested, plain)

    def guard(self, kernel: Function, plain: Function) -> Function:
        """`kernel`, but `plain` in an export or on another platform. It has no derivative."""
        return functools.partial(guarded, kernel, self.fallback(plain))


def plan(
    op: str,
    requested: Implementation | None,
    target: Target,
    sizes: Sequence[int],
    *,
    cpu: Offer | None = None,
    gpu: Offer | None = None,
) -> Plan:
    """The best implementation, or else the requested one.

    Args:
        op: The public function.
        requested: Its `implementation`.
        target: Where the call will run.
        sizes: All the sizes of the problem. If one is 0 or symbolic, XLA runs.
        cpu: Its SIMD kernel, if it has one.
        gpu: Its Pallas kernel, if it has one.
    """

    def try_kernel() -> Decision | str:
        match requested, target.platform:
            case "simd", "cpu" if cpu:
                return cpu.load("simd", "requested")
            case ("pallas", "gpu") | ("interpret", _) if gpu and requested:
                return gpu.load(requested, "requested")
            case None, "cpu" if cpu:
                return cpu.xla_wins or cpu.load("simd", "the CPU kernel is faster")
            case None, "gpu" if gpu:
                return gpu.xla_wins or _if_measured_faster(gpu, target.device_kind)
            case _:
                return wrong_platform(requested, target)

    return Plan(op, decide(f"this {op}", requested, target, sizes, try_kernel), requested)


def _if_measured_faster(offer: Offer, device_kind: str) -> Decision | str:
    return (
        too_old_for_pallas()
        or table.reason_against(
            device_kind, offer.kernel, offer.problem, offer.streamed, offer.margin
        )
        or offer.load("pallas", f"measured faster on {device_kind}")
    )
