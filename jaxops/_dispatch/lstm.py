"""Choose the LSTM's implementation. A kernel package is imported only once it is wanted."""

import importlib
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.target import Target


class Problem(NamedTuple):
    """What one call of a kernel would have to do, on one device: the arguments of every `plan`."""

    steps: int
    batch: int
    in_features: int
    hidden: int
    dtype: np.dtype
    cell: Any


class Decision(NamedTuple):
    """An implementation and the reason for it. The XLA path has no kernel and no config."""

    implementation: Implementation
    reason: str
    kernel: Callable[..., Any] | None = None
    config: Hashable = None


def choose(
    requested: Implementation | None, target: Target, problem: Problem, *, time_major: bool
) -> Decision:
    """The best implementation, or else the requested one: that raises rather than fall back."""
    if requested == "xla":
        return Decision("xla", "requested")
    if 0 in (problem.steps, problem.batch, problem.in_features, problem.hidden):
        return Decision("xla", "an axis is empty")
    decision = _try_kernel(requested, target, problem, time_major)
    if isinstance(decision, Decision):
        return decision
    if requested is None:
        return Decision("xla", decision)
    raise ValueError(
        f"implementation={requested!r} cannot run this LSTM: {decision}. "
        "Use implementation=None to get the best one that can."
    )


def _try_kernel(
    requested: Implementation | None, target: Target, problem: Problem, time_major: bool
) -> Decision | str:
    sizes = (problem.steps, problem.batch, problem.in_features, problem.hidden)
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the shapes are symbolic"
    if None in (problem.cell.gate_fn.name, problem.cell.activation_fn.name):
        return "no kernel takes a custom activation function"

    match requested, target.platform:
        case None, "cpu" if problem.steps == 1:
            return "one step cannot repay the CPU kernel's packing of the weights"
        case None, "cpu":
            reason = "the CPU kernel takes these sizes and options"
            return _plan("simd", reason, problem, time_major=time_major)
        case None, "gpu":
            return _measured(target, problem)
        case None, platform:
            return f"there is no kernel for the platform {platform!r}"
        case "simd", "cpu":
            return _plan("simd", "requested", problem, time_major=time_major)
        case "pallas", "gpu":
            measured = _measured(target, problem)
            if isinstance(measured, Decision):
                return measured._replace(reason="requested")
            return _plan("pallas", "requested", problem, interpret=False)
        case "interpret", _:
            return _plan("interpret", "requested", problem, interpret=True)
        case _, platform:
            needed = "CPU" if requested == "simd" else "GPU"
            return f"it needs a {needed}, and this call is for the platform {platform!r}"


def _plan(name: Implementation, reason: str, problem: Problem, **options: bool) -> Decision | str:
    kernel = _import_kernel(name)
    if isinstance(kernel, str):
        return kernel
    config = kernel.plan(**problem._asdict(), **options)
    return config if isinstance(config, str) else Decision(name, reason, kernel.lstm, config)


def _measured(target: Target, problem: Problem) -> Decision | str:
    """The Pallas kernel, if it was measured to be right and faster on this kind of GPU."""
    from jaxops._dispatch import table

    config = table.lookup_lstm(target.device_kind, **problem._asdict())
    if isinstance(config, str):
        return config
    kernel = _import_kernel("pallas")
    if isinstance(kernel, str):
        return kernel
    return Decision("pallas", f"measured faster on {target.device_kind}", kernel.lstm, config)


def _import_kernel(name: Implementation) -> ModuleType | str:
    if name != "simd" and jax.__version_info__ < (0, 11, 2):
        return f"the Pallas kernels need jax 0.11.2 and Python 3.12; this is jax {jax.__version__}"
    module = "jaxops._simd.lstm" if name == "simd" else "pallas_kernels.lstm"
    try:
        return importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # Mosaic GPU's names change between releases.
        return f"{module} does not load with jax {jax.__version__}: {error}"
