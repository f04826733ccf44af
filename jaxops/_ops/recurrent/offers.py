"""When the LSTM's two kernels are worth running."""

from typing import NamedTuple

import jax
import numpy as np

from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer
from jaxops._ops.dense.activations import IN_KERNELS
from jaxops._ops.recurrent.reference import CellOptions

# The GPU kernel saves a fixed cost at each step, which counts most in a long, small problem.
GPU_RULE = Rule(streamed=("steps",), capped=("batch", "hidden"), activations=IN_KERNELS)
_FEWEST_GPU_STEPS = 8  # The shortest that `tune` times.
# A single step on a CPU must repay packing the weights.
_FEWEST_CPU_ROWS, _FEWEST_CPU_MULTIPLY_ADDS = 16, 2**21


class LSTMSizes(NamedTuple):
    """The sizes of one call of a kernel, on one device."""

    steps: int
    batch: int
    in_features: int
    hidden: int


def for_cpu_and_gpu(
    sizes: LSTMSizes, dtype: np.dtype, cell: CellOptions, *, time_major: bool
) -> tuple[Offer, Offer] | tuple[None, None]:
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return None, None
    steps, batch, in_features, hidden = sizes
    on_cpu = on_gpu = None
    if None in (cell.gate_fn.name, cell.activation_fn.name):
        on_cpu = on_gpu = "no kernel takes a custom activation function"
    elif steps < _FEWEST_GPU_STEPS:
        on_gpu = f"the GPU kernel is for {_FEWEST_GPU_STEPS} steps or more"
        work = batch * 4 * hidden * (in_features + hidden)
        if steps == 1 and (batch < _FEWEST_CPU_ROWS or work < _FEWEST_CPU_MULTIPLY_ADDS):
            on_cpu = "one small step is faster on XLA"
    problem = {"dtype": dtype, "steps": steps, "batch": batch, "hidden": hidden}
    options = {"in_features": in_features, "cell": cell}
    cpu = Offer("lstm", problem, on_cpu, options=options | {"time_major": time_major})
    return cpu, Offer("lstm", problem, on_gpu, GPU_RULE, options)
