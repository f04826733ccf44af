"""The LSTM's time loop, with the gradients of all its inputs."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._dispatch.choice import Implementation
from jaxops._ops.dense.activations import IN_KERNELS
from jaxops._ops.recurrent import xla
from jaxops._ops.recurrent.options import check_cell
from pallas_kernels import lstm as kernel

ACTIVATIONS = IN_KERNELS
HOST_CLOCK = True  # The host drives XLA's loop, so the host's time counts.

_HIDDEN = (128, 256, 384, 512, 768)
_STEPS_AND_BATCH = ((256, 32), (64, 128), (8, 256), (16, 1024))
_SIZE_STEP = 64  # The kernel pads the hidden size to a multiple of this.
_CLIP = 2.5

PROBLEMS = [
    {"dtype": dtype, "steps": steps, "batch": batch, "hidden": hidden}
    for dtype, hidden in itertools.product(("float16", "bfloat16", "float32"), _HIDDEN)
    if kernel.candidates(hidden, dtype)
    for steps, batch in _STEPS_AND_BATCH
]
SMOKE_TEST = {"dtype": "bfloat16", "steps": 2, "batch": 2, "hidden": 8}


def configs(problem: Mapping[str, Any]) -> list[dict[str, int]]:
    return [
        {name: value for name, value in config._asdict().items() if name != "interpret"}
        for config in kernel.candidates(problem["hidden"], problem["dtype"])
    ]


def checks(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each cluster size that the entry applies to, with all options and none; each activation."""
    odd = {"dtype": case["dtype"], "steps": 19, "batch": 11, "inference": True}
    below = max((hidden for hidden in _HIDDEN if hidden < case["hidden"]), default=0)
    sizes = range(below + _SIZE_STEP - 3, case["hidden"], _SIZE_STEP)
    names = [activation.name for activation in ACTIVATIONS]
    return [
        *(
            {**odd, "hidden": hidden, "config": case["config"], "all_options": options}
            for hidden, options in itertools.product(sizes, (True, False))
        ),
        *(
            {**odd, "hidden": 37, "gate_fn": gate, "activation_fn": activation}
            for gate, activation in zip(names, names[1:] + names[:1], strict=True)
        ),
    ]


def trial(case: Mapping[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    options = case.get("all_options", False)
    functions = {name: case[name] for name in ("gate_fn", "activation_fn") if name in case}
    cell: Any = check_cell(0.5 if options else 0.0, _CLIP if options else None, **functions)
    sizes = {name: case[name] for name in ("dtype", "steps", "batch", "hidden")}

    def function(implementation: Implementation, floats: Any, flags: Any, cotangents: Any) -> Any:
        run = functools.partial(xla.lstm, platform="gpu")
        if implementation != "xla":
            how = {"interpret": implementation == "interpret", "preferred": case.get("config")}
            config = kernel.plan(**sizes, in_features=case["hidden"], cell=cell, **how)
            if isinstance(config, str):
                raise ValueError(config)
            run = functools.partial(kernel.lstm, config=config)

        def loop(*floats: Any) -> Any:
            return run(*floats, *flags, cell=cell, reverse=options, return_cells=options)

        results, pullback = jax.vjp(loop, *floats)
        # Inference saves no residuals, so it compiles a different forward kernel.
        return results, pullback(cotangents), loop(*floats) if case.get("inference") else None

    return function, _arguments(**sizes, options=options, fixed_signs=bool(functions))


def _arguments(
    dtype: str, steps: int, batch: int, hidden: int, *, options: bool, fixed_signs: bool
) -> tuple[Any, ...]:
    """Random inputs that avoid the kinks of activations, where rounding could flip a gradient."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 16))

    def uniform(*shape: int, bound: float = 1, dtype: Any = dtype) -> Array:
        return jax.random.uniform(next(keys), shape, jnp.float32, -bound, bound).astype(dtype)

    bound = (0.1 if fixed_signs else 2) * hidden**-0.5
    kernels = [uniform(hidden, 4 * hidden, bound=bound) for _ in range(2)]
    bias, c = uniform(4, hidden, bound=0.25), uniform(batch, hidden, dtype=jnp.float32)
    peephole, flags = None, (None, None)
    if fixed_signs:  # The bias decides the sign of each gate, and c stays positive.
        bias, c = bias + jnp.where(bias < 0, -0.4, 0.4), jnp.abs(c) + 0.5
    if options:  # In every fifth unit, c grows by 1 a step up to the clip. Other units stay below.
        bias = bias.at[1].add(-2).at[:3, ::5].set(12)
        c, peephole = c.at[:, ::5].set(0), uniform(3, hidden, bound=0.3)
        live = uniform(steps, batch) < 0.6
        flags = live, live & (uniform(steps, batch) < -0.7)
    floats = (*kernels, bias.ravel(), peephole), (c, uniform(batch, hidden))
    d_carry = uniform(batch, hidden, dtype=jnp.float32), uniform(batch, hidden)
    d_cells = uniform(steps, batch, hidden, dtype=jnp.float32) if options else None
    x, d_outputs = (uniform(steps, batch, hidden) for _ in range(2))
    return (*floats, x), flags, (d_carry, d_outputs, d_cells)
