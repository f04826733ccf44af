"""What the trials of all cells share: the time loop, with the gradients of all its inputs.

Besides its sizes, a case may have `"sequence_options"`, for padding, resets, a reset carry and
`reverse`; `"inference"`, to run the loop that saves nothing too; and `"exact_logistic"`, as a
caller's own cell has it.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._cell.parts import Fused, take_apart
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.plan import Offer
from jaxops._dispatch.target import find_target
from jaxops._ops.recurrent import tracing
from jaxops._ops.recurrent.gpu import offers
from jaxops._ops.recurrent.options import Flags, LoopOptions
from jaxops._ops.recurrent.run import run
from pallas_kernels import recurrent as kernel

Case = Mapping[str, Any]
Uniform = Callable[..., Array]  # (*shape, bound=1, dtype=the case's)

SMOKE_TEST = {"dtype": "bfloat16", "steps": 2, "batch": 2, "hidden": 8}

_HIDDEN = (128, 256, 384, 512, 768)
_STEPS_AND_BATCH = ((256, 32), (64, 128), (8, 256), (16, 1024))
_SIZE_STEP = 64  # The kernel pads the hidden size to a multiple of this.
_NOT_IN_A_STEP = "steps", "batch", "hidden", "config", "sequence_options", "inference"


class Cell(NamedTuple):
    """`build(case, uniform)` returns `(cell, weights, carry)`, where x has `hidden` features."""

    name: str
    build: Callable[[Case, Uniform], tuple[Callable[..., Any], Any, Any]]

    def problems(self) -> list[dict[str, Any]]:
        return [
            {"dtype": dtype, "steps": steps, "batch": batch, "hidden": hidden}
            for dtype, hidden in itertools.product(("float16", "bfloat16", "float32"), _HIDDEN)
            if self.configs({"dtype": dtype, "hidden": hidden})
            for steps, batch in _STEPS_AND_BATCH
        ]

    def configs(self, problem: Case) -> list[dict[str, int]]:
        demands = kernel.Demands(*self._offer(problem).options["demands"])
        return [
            {name: value for name, value in config._asdict().items() if name != "interpret"}
            for config in kernel.candidates(demands, problem["hidden"], problem["dtype"])
        ]

    def fingerprint(self, case: Case) -> str:
        return self._offer(case).problem["cell"]

    def trial(self, case: Case) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        uniform, shape = _uniform(case["dtype"]), (case["steps"], case["batch"])
        cell, weights, carry = self.build(case, uniform)
        flags, reset_carry, options = Flags(), None, case.get("sequence_options", False)
        if options:
            flags = Flags(mask=uniform(*shape) < 0.6, resets=uniform(*shape) < -0.7)
            reset_carry = jax.tree.map(lambda leaf: leaf[0], carry)
        rough = not case.get("exact_logistic")
        floats = weights, carry, reset_carry, uniform(*shape, case["hidden"])

        def loop(implementation: Implementation, flags: Flags, *floats: Any) -> Any:
            static = LoopOptions(self.name, find_target(floats), implementation, reverse=options)
            config = tuple((case.get("config") or {}).items())
            static = static._replace(rough_logistic=rough, gpu_config=config)
            return run(cell, *floats, flags=flags, options=static)

        def function(
            implementation: Implementation, floats: Any, flags: Any, d_results: Any
        ) -> Any:
            own = functools.partial(loop, implementation, flags)
            results, pullback = jax.vjp(own, *floats)
            # Inference saves no residuals, so it compiles a different forward kernel.
            return results, pullback(d_results), own(*floats) if case.get("inference") else None

        types = jax.eval_shape(functools.partial(loop, "xla"), flags, *floats)
        return function, (
            floats,
            flags,
            jax.tree.map(lambda a: uniform(*a.shape, dtype=a.dtype), types),
        )

    def _offer(self, case: Case) -> Offer:
        return _offer(self, tuple(item for item in case.items() if item[0] not in _NOT_IN_A_STEP))


def odd_case(case: Case) -> dict[str, Any]:
    return {"dtype": case["dtype"], "steps": 19, "batch": 11, "hidden": 37, "inference": True}


def cluster_checks(case: Case, *options: str) -> list[dict[str, Any]]:
    """Each cluster size that the entry applies to, with all options and none."""
    below = max((hidden for hidden in _HIDDEN if hidden < case["hidden"]), default=0)
    sizes = range(below + _SIZE_STEP - 3, case["hidden"], _SIZE_STEP)
    every = dict.fromkeys(("sequence_options", "exact_logistic", *options), True)
    return [
        {**odd_case(case), "hidden": hidden, "config": case["config"], **chosen}
        for hidden, chosen in itertools.product(sizes, (every, {}))
    ]


@functools.cache
def _offer(cell: Cell, options: tuple[tuple[str, Any], ...]) -> Offer:
    """At sizes that do not matter. This only traces, and so starts no backend."""
    case, found = {**SMOKE_TEST, **dict(options)}, []

    def trace() -> None:
        uniform = _uniform(case["dtype"])
        function, weights, carry = cell.build(case, uniform)
        x = uniform(case["steps"], case["batch"], case["hidden"])
        traced = tracing.trace_cell(function, weights, carry, x, 1, others=())
        fused = take_apart(traced.cell, len(traced.carry)).fused
        assert isinstance(fused, Fused), fused
        found.append(offers.offer(fused.step, case["steps"], case["batch"]))

    jax.eval_shape(trace)
    return found[0]


def _uniform(default: str) -> Uniform:
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 16))

    def uniform(*shape: int, bound: float = 1, dtype: Any = default) -> Array:
        return jax.random.uniform(next(keys), shape, jnp.float32, -bound, bound).astype(dtype)

    return uniform
