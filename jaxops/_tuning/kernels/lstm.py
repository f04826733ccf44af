"""The LSTM on the time loop. Each of its options makes another cell, which needs its own check."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxops._ops.recurrent.cells import lstm
from jaxops._ops.recurrent.gpu.offers import GPU_RULE
from jaxops._ops.recurrent.options import check_cell
from jaxops._tuning import loops

_CLIP = 2.5
_OPTIONS = "peephole", "cell_clip", "return_cells"


def checks(case: loops.Case) -> list[dict[str, Any]]:
    """Each cluster size with all options and none; each other set of options; each activation."""
    odd, names = loops.odd_case(case), [activation.name for activation in ACTIVATIONS]
    subsets = itertools.chain(*(itertools.combinations(_OPTIONS, count) for count in (1, 2)))
    return [
        *loops.cluster_checks(case, *_OPTIONS),
        *(
            {**odd, "gate_fn": gate, "activation_fn": activation}
            for gate, activation in zip(names, names[1:] + names[:1], strict=True)
        ),
        *(odd | dict.fromkeys(subset, True) for subset in subsets),
    ]


def _build(case: loops.Case, uniform: loops.Uniform) -> tuple[Callable[..., Any], Any, Any]:
    """Random inputs that avoid the kinks of activations, where rounding could flip a gradient."""
    batch, hidden, clips = case["batch"], case["hidden"], case.get("cell_clip")
    functions = {name: case[name] for name in ("gate_fn", "activation_fn") if name in case}
    options = check_cell(0.5 if clips else 0.0, _CLIP if clips else None, **functions)
    bound = (0.1 if functions else 2) * hidden**-0.5
    kernels = [uniform(hidden, 4 * hidden, bound=bound) for _ in range(2)]
    bias, c = uniform(4, hidden, bound=0.25), uniform(batch, hidden, dtype=jnp.float32)
    if functions:  # The bias decides the sign of each gate, and c stays positive.
        bias, c = bias + jnp.where(bias < 0, -0.4, 0.4), jnp.abs(c) + 0.5
    if clips:  # In every fifth unit, c grows by 1 a step up to the clip. Other units stay below.
        bias, c = bias.at[1].add(-2).at[:3, ::5].set(12), c.at[:, ::5].set(0)
    peephole = uniform(3, hidden, bound=0.3) if case.get("peephole") else None
    cell = functools.partial(_with_cells if case.get("return_cells") else lstm.cell, options)
    return cell, (*kernels, bias.ravel(), peephole), (c, uniform(batch, hidden))


def _with_cells(*args: Any) -> Any:
    """As in `lstm_block_time_loop`."""
    carry, _ = lstm.cell(*args)
    return carry, carry


_CELL = loops.Cell("lstm", _build)
ACTIVATIONS, BUILDERS = GPU_RULE.activations, GPU_RULE.builders
HOST_CLOCK = True  # The host drives XLA's loop, so the host's time counts.
PROBLEMS, SMOKE_TEST = _CELL.problems(), loops.SMOKE_TEST
configs, fingerprint, trial = _CELL.configs, _CELL.fingerprint, _CELL.trial
