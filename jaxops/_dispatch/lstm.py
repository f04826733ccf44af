"""Choose the LSTM's implementation."""

from typing import Any, NamedTuple

import numpy as np

from jaxops._dispatch import table
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.decision import Decision, decide, load, too_old_for_pallas, wrong_platform
from jaxops._dispatch.target import Target


class Problem(NamedTuple):
    """What one call of a kernel would have to do, on one device: the arguments of every `plan`."""

    steps: int
    batch: int
    in_features: int
    hidden: int
    dtype: np.dtype
    cell: Any


def choose(
    requested: Implementation | None, target: Target, problem: Problem, *, time_major: bool
) -> Decision:
    """The best implementation, or else the requested one."""
    sizes = problem.steps, problem.batch, problem.in_features, problem.hidden
    return decide(
        "this LSTM",
        requested,
        target,
        sizes,
        lambda: _try_kernel(requested, target, problem, time_major),
    )


def _try_kernel(
    requested: Implementation | None, target: Target, problem: Problem, time_major: bool
) -> Decision | str:
    if None in (problem.cell.gate_fn.name, problem.cell.activation_fn.name):
        return "no kernel takes a custom activation function"

    match requested, target.platform:
        case None | "simd", "cpu":
            return _try_simd(problem, forced=requested is not None, time_major=time_major)
        case None | "pallas", "gpu":
            return _try_pallas(problem, target.device_kind, forced=requested is not None)
        case "interpret", _:
            return _plan("interpret", "requested", problem)
        case _:
            return wrong_platform(requested, target)


def _try_simd(problem: Problem, *, forced: bool, time_major: bool) -> Decision | str:
    """The CPU kernel, wherever it wins."""
    reason = "requested" if forced else "the CPU kernel is faster at these sizes"
    decision = _plan("simd", reason, problem, time_major=time_major)
    if forced or isinstance(decision, str):
        return decision
    from jaxops._simd.lstm import beats_xla

    steps, batch, in_features, hidden = problem[:4]
    wins = beats_xla(steps=steps, batch=batch, in_features=in_features, hidden=hidden)
    return decision if wins else "one small step is faster on XLA"


def _try_pallas(problem: Problem, device_kind: str, *, forced: bool) -> Decision | str:
    """The GPU kernel, wherever it was measured to be right and faster on this kind of GPU."""
    if reason := too_old_for_pallas():
        return reason
    measured = table.lookup_lstm(
        device_kind,
        dtype=problem.dtype.name,
        hidden=problem.hidden,
        batch=problem.batch,
        steps=problem.steps,
    )
    if isinstance(measured, str):
        return _plan("pallas", "requested", problem) if forced else measured
    reason = "requested" if forced else f"measured faster on {device_kind}"
    return _plan("pallas", reason, problem, preferred=measured)


def _plan(name: Implementation, reason: str, problem: Problem, **options: Any) -> Decision | str:
    return load(name, reason, "lstm", problem._asdict() | options)
