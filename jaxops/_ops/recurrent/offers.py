"""When the time loop's two kernels are worth running."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops._cell.graph import Step, width
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target
from jaxops._ops.recurrent.gpu import offers as gpu

# A single step on a CPU must repay the cost of a call, which a `vmap` over weights pays for each
# set, and any copy of the weights. See the `acting` table of benchmarks/cpu/in_programs.py.
_FEWEST_CPU_MULTIPLY_ADDS, _FEWEST_ROWS_FOR_A_COPY = 3 * 2**16, 16
# A step with constant weights is often a whole program, and then XLA's own products would send it
# to another thread. See the `streaming` table.
_FEWEST_WITH_CONSTANTS = 3 * 2**15
# XLA compiles the loop of a tiny cell whole, while the kernel pays for each instruction and row.
# That tells only over this many steps, counting all sequences.
_FEWEST_TINY_STEPS = 512
_LEAST_MEAN_WIDTH = 8  # Of a node. With 2 to 5 columns, the CPU kernel was slower than a scan.


class Sizes(NamedTuple):
    """Of one call of a kernel, on one device."""

    steps: int
    batch: int


def for_step(
    step: Step | str,
    sizes: Sizes,
    target: Target,
    requested: Implementation | None,
    *,
    time_major: bool,
    gpu_config: gpu.Config,
    copies_weights: bool,
    constant_weights: bool,
) -> dict[str, Any]:
    """The arguments of `choose` that describe the kernels."""
    if isinstance(step, str):
        return {"obstacle": f"no kernel takes the cell's {step}"}
    if 0 in sizes or any(map(jax.export.is_symbolic_dim, sizes)):
        return {}
    if requested == "interpret" or (target.platform == "gpu" and requested in (None, "pallas")):
        offer = gpu.offer(step, *sizes, gpu_config)
        return {"obstacle" if isinstance(offer, str) else "gpu": offer}
    problem = {"step": step, **sizes._asdict(), "time_major": time_major}
    against = _against_cpu(step, sizes, copies_weights, constant_weights)
    return {"cpu": Offer("recurrent", problem, against)}


def passes_of(plan: Plan) -> Callable[..., Any] | None:
    """The chosen kernel, with the signature of `xla.recurrent`. None for XLA."""
    if (kernel := plan.kernel) is None or not plan.is_pallas:
        return kernel
    from jaxops._ops.recurrent.gpu import loop

    return functools.partial(loop.recurrent, kernel)


def is_narrow(step: Step) -> bool:
    """Whether a fragmented step is better left to a plain scan."""
    return sum(node.width for node in step.nodes) < _LEAST_MEAN_WIDTH * len(step.nodes)


def _against_cpu(step: Step, sizes: Sizes, copies_weights: bool, are_constants: bool) -> str | None:
    weights = sum(rows * columns for rows, columns in step.matrix_shapes)
    # XLA compiles the product of one row inline, and calls a library for more.
    work = weights // 4 if sizes.batch == 1 and not are_constants else sizes.batch * weights
    least = _FEWEST_WITH_CONSTANTS if are_constants else _FEWEST_CPU_MULTIPLY_ADDS
    widest = max(map(width, step.carry))
    repays_copy = not copies_weights or sizes.batch >= _FEWEST_ROWS_FOR_A_COPY
    if sizes.steps == 1 and not (repays_copy and work >= least):
        return "one small step is faster on XLA"
    if weights:
        is_tiny = weights < 512 and (sizes.batch == 1 or widest <= 2)
    else:
        is_tiny = widest < 32 or sizes.batch * widest <= 128
    if is_tiny and sizes.steps * sizes.batch >= _FEWEST_TINY_STEPS:
        return "a long loop of so small a cell is faster on XLA"
    return None
