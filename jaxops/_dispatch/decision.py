"""What every choice between a kernel and XLA has in common."""

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import Function, Guard
from jaxops._dispatch.target import Target


class Decision(NamedTuple):
    """An implementation and the reason for it. The XLA path has no kernel and no config."""

    implementation: Implementation
    reason: str
    kernel: Callable[..., Any] | None = None
    config: Hashable = None

    @property
    def is_pallas(self) -> bool:
        """Whether `kernel` is the one for GPUs, compiled or interpreted."""
        return self.implementation in ("pallas", "interpret")

    def fallback(self, requested: Implementation | None, plain: Function) -> Guard | None:
        """Where `plain` replaces the kernel. One that was asked for by name is never replaced."""
        platform = "cpu" if self.implementation == "simd" else "cuda"
        return Guard(platform, plain) if requested is None else None


def decide(
    what: str,
    requested: Implementation | None,
    target: Target,
    sizes: Sequence[int],
    try_kernel: Callable[[], Decision | str],
) -> Decision:
    """Take a kernel, or else XLA. A kernel that was requested raises rather than fall back.

    Args:
        what: The call, for the error.
        requested: The caller's `implementation`.
        target: Where the call will run.
        sizes: All the sizes of the problem.
        try_kernel: Gives the decision for a kernel, or the reason against one.
    """
    if requested == "xla":
        return Decision("xla", "requested")
    if 0 in sizes:
        return Decision("xla", "an axis is empty")
    decision = _reason_against_any_kernel(target, sizes) or try_kernel()
    if isinstance(decision, Decision) and decision.is_pallas and _is_partly_manual(target.mesh):
        decision = "a shard_map around it covers only some axes of the mesh"
    if isinstance(decision, Decision):
        return decision
    if requested is None:
        return Decision("xla", decision)
    raise ValueError(
        f"implementation={requested!r} cannot run {what}: {decision}. "
        "Use implementation=None to get the best one that can."
    )


def load(
    implementation: Implementation, reason: str, kernel: str, problem: Mapping[str, Any]
) -> Decision | str:
    """Import a kernel, now that it is wanted, and put the problem to its `plan`."""
    if implementation != "simd" and (too_old := too_old_for_pallas()):
        return too_old
    name = f"jaxops._simd.{kernel}" if implementation == "simd" else f"pallas_kernels.{kernel}"
    try:
        module = importlib.import_module(name)
    except (ImportError, AttributeError) as error:  # Mosaic GPU's names change between releases.
        return f"{name} does not load with jax {jax.__version__}: {error}"
    options = {"interpret": True} if implementation == "interpret" else {}
    config = module.plan(**problem, **options)
    if isinstance(config, str):
        return config
    return Decision(implementation, reason, getattr(module, kernel), config)


def too_old_for_pallas() -> str | None:
    """The reason against any Pallas kernel with this jax, if there is one."""
    if jax.__version_info__ >= (0, 11, 2):
        return None
    return f"the Pallas kernels need jax 0.11.2 and Python 3.12; this is jax {jax.__version__}"


def wrong_platform(requested: Implementation | None, target: Target) -> str:
    """The reason against a kernel on a platform that has none, or not the requested one."""
    if requested is None:
        return f"there is no kernel for the platform {target.platform!r}"
    needed = "CPU" if requested == "simd" else "GPU"
    return f"it needs a {needed}, and this call is for the platform {target.platform!r}"


def _is_partly_manual(mesh: AbstractMesh) -> bool:
    return bool(mesh.manual_axes) and not mesh.are_all_axes_manual


def _reason_against_any_kernel(target: Target, sizes: Sequence[int]) -> str | None:
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the shapes are symbolic"
    if sharding.vmap_holds_an_axis(target.mesh):
        return "vmap runs along an explicitly sharded axis; put a shard_map around it"
    return None
