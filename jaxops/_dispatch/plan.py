"""Choose between an operation's kernels and XLA."""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._dispatch import lookup, sharding
from jaxops._dispatch.choice import Choice, Implementation, record
from jaxops._dispatch.guard import Function, Guard, guarded
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.target import Target
from jaxops._simd import library


class Offer(NamedTuple):
    """A kernel that an operation could use, and the problem that one device would give it.

    Attributes:
        kernel: A module in `jaxops._simd` or `pallas_kernels`, which has `plan` and a function of
            its own name.
        problem: The arguments of that `plan`. For a GPU they are also the key to the table:
            `dtype`, sizes, and variants that are strings or booleans.
        xla_wins: A reason to prefer XLA, if there is one. The kernel then runs only on request.
        rule: Which entries of a GPU's table apply to the problem.
        options: Further arguments of `plan`, which are not part of the table's key.
    """

    kernel: str
    problem: Mapping[str, Any]
    xla_wins: str | None = None
    rule: Rule = Rule()
    options: Mapping[str, Any] = {}


class Plan(NamedTuple):
    """How one public call runs. On XLA there is no `function` and no `config`."""

    op: str
    requested: Implementation | None
    implementation: Implementation
    reason: str
    function: Callable[..., Any] | None = None
    config: Hashable = None
    lacks_library: bool = False  # Whether XLA runs only because the CPU kernels are unavailable.

    @property
    def kernel(self) -> Function | None:
        """The kernel with its configuration, or None for XLA."""
        # Warn here and not in `choose`, since a plan for a derivative may never be used.
        if self.lacks_library:
            _warn_once(self.reason)
        return self.function and functools.partial(self.function, config=self.config)

    @property
    def is_pallas(self) -> bool:
        """Whether the kernel is the one for GPUs, compiled or interpreted."""
        return self.implementation in ("pallas", "interpret")

    @property
    def is_interpreted(self) -> bool:
        return self.implementation == "interpret"

    @property
    def choice(self) -> Choice:
        return Choice(self.op, self.implementation, self.reason)

    def recorded(self, x: Array) -> Array:
        """`x`, marked for `explain`."""
        return record(self.choice, x)

    def guard(self, plain: Function) -> Guard:
        """Lower `plain` in an export or on another platform, unless the kernel was requested."""
        platform = "cpu" if self.implementation == "simd" else "cuda"
        return Guard(platform, plain if self.requested is None else None)

    def guarded(self, plain: Function, **static: Any) -> Function:
        """The kernel behind its guard, with no derivative. On XLA, just `plain`."""
        if self.kernel is None:
            return plain
        kernel = functools.partial(self.kernel, **static)
        return functools.partial(guarded, kernel, self.guard(plain))


def choose(
    op: str,
    requested: Implementation | None,
    target: Target,
    sizes: Sequence[int],
    *,
    cpu: Offer | None = None,
    gpu: Offer | None = None,
    obstacle: str | None = None,
) -> Plan:
    """The best implementation, or the requested one. A request that cannot be met raises.

    Args:
        op: The public function.
        requested: Its `implementation`.
        target: Where the call will run.
        sizes: All the sizes of the problem. If one is 0 or symbolic, XLA runs.
        cpu: Its SIMD kernel, if it has one.
        gpu: Its Pallas kernel, if it has one.
        obstacle: Why no kernel can take this call, if the operation knows.
    """
    plan = functools.partial(Plan, op, requested)
    if requested == "xla":
        return plan("xla", "requested")
    if 0 in sizes:
        return plan("xla", "an axis is empty")

    def try_kernel() -> Plan | str:
        match requested, target.platform:
            case None, "cpu" if cpu:
                return cpu.xla_wins or _load(plan("simd", "the CPU kernel is faster"), cpu)
            case "simd", "cpu" if cpu:
                return _load(plan("simd", "requested"), cpu)
            case None, "gpu" if gpu:
                reason = f"measured faster on {target.device_kind}"
                return gpu.xla_wins or _load_gpu(plan("pallas", reason), gpu, target)
            case ("pallas", "gpu") | ("interpret", _) if gpu:
                return _load_gpu(plan(requested, "requested"), gpu, target)
            case _:
                return _wrong_platform(requested, target)

    outcome = _reason_against_any_kernel(target, sizes) or obstacle or try_kernel()
    if isinstance(outcome, Plan):
        return outcome
    if requested is None:
        is_offered = cpu is not None and target.platform == "cpu"
        return plan("xla", outcome, lacks_library=is_offered and outcome == library.unavailable())
    raise ValueError(
        f"implementation={requested!r} cannot run this {op}: {outcome}. "
        "Use implementation=None to get the best one that can."
    )


def too_old_for_pallas() -> str | None:
    """The reason against any Pallas kernel with this jax, if there is one."""
    if jax.__version_info__ >= (0, 11, 2):
        return None
    return f"the Pallas kernels need jax 0.11.2 and Python 3.12; this is jax {jax.__version__}"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jaxops runs on XLA, slower than on its CPU kernels: {reason}", stacklevel=1)


def _load_gpu(chosen: Plan, offer: Offer, target: Target) -> Plan | str:
    """A requested kernel runs whatever the table says, but takes its configuration from it."""
    if reason := too_old_for_pallas():
        return reason
    if target.mesh.manual_axes and not target.mesh.are_all_axes_manual:
        return "a shard_map around it covers only some axes of the mesh"
    if chosen.is_interpreted:
        return _load(chosen, offer, interpret=True)
    config = lookup.find(target.device_kind, offer.kernel, offer.problem, offer.rule)
    if isinstance(config, str):
        return _load(chosen, offer) if chosen.requested else config
    return _load(chosen, offer, **({"preferred": config} if config else {}))


def _load(chosen: Plan, offer: Offer, **options: Any) -> Plan | str:
    """Import the kernel, and ask its own `plan` for a configuration."""
    name = f"{'pallas_kernels' if chosen.is_pallas else 'jaxops._simd'}.{offer.kernel}"
    try:
        module = importlib.import_module(name)
    except (ImportError, AttributeError) as error:  # Mosaic GPU's names change between releases.
        return f"{name} does not load with jax {jax.__version__}: {error}"
    config = module.plan(**offer.problem, **{**options, **offer.options})
    if isinstance(config, str):
        return config
    return chosen._replace(function=getattr(module, offer.kernel), config=config)


def _wrong_platform(requested: Implementation | None, target: Target) -> str:
    if requested is None:
        return f"there is no kernel for the platform {target.platform!r}"
    needed = "CPU" if requested == "simd" else "GPU"
    return f"it needs a {needed}, and this call is for the platform {target.platform!r}"


def _reason_against_any_kernel(target: Target, sizes: Sequence[int]) -> str | None:
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the shapes are symbolic"
    if sharding.vmap_is_sharded(target.mesh):
        return "vmap runs along an explicitly sharded axis; put a shard_map around it"
    return None
