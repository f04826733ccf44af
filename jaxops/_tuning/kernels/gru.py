"""The GRU on the time loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxops._ops.recurrent.cells import gru
from jaxops._ops.recurrent.gpu.offers import GPU_RULE
from jaxops._ops.recurrent.options import check_cell
from jaxops._tuning import loops


def _build(case: loops.Case, uniform: loops.Uniform) -> tuple[Callable[..., Any], Any, Any]:
    batch, hidden = case["batch"], case["hidden"]
    kernels = [uniform(hidden, 3 * hidden, bound=2 * hidden**-0.5) for _ in range(2)]
    biases = uniform(3 * hidden, bound=0.25), uniform(hidden)
    cell = functools.partial(gru.cell, check_cell(0.0, None))
    return cell, (*kernels, *biases), uniform(batch, hidden, dtype=jnp.float32)


_CELL = loops.Cell("gru", _build)
ACTIVATIONS, BUILDERS = GPU_RULE.activations, GPU_RULE.builders
HOST_CLOCK = True  # The host drives XLA's loop, so the host's time counts.
PROBLEMS, SMOKE_TEST = _CELL.problems(), loops.SMOKE_TEST
checks, configs = loops.cluster_checks, _CELL.configs
fingerprint, trial = _CELL.fingerprint, _CELL.trial
