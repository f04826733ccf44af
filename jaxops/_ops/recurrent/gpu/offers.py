"""Which steps the GPU kernel takes, and what they ask of it."""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxops._cell.builder import UnsupportedError
from jaxops._cell.graph import PRODUCTS, Node, Step, Value, ancestors, whole, width
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer
from jaxops._ops.dense.activations import IN_KERNELS
from jaxops._ops.recurrent import around
from jaxops._ops.recurrent.gpu import blocks, schedule
from jaxops._ops.recurrent.gpu.blocks import Blocked
from jaxops._ops.recurrent.gpu.fingerprint import fingerprint
from jaxops._ops.recurrent.gpu.functions import FUNCTIONS

Config = tuple[tuple[str, int], ...]  # The fields of the kernel's `LoopConfig`.

# The kernel saves a fixed cost at each step, which counts most in a long, small problem.
GPU_RULE = Rule(
    streamed=("steps",),
    capped=("batch", "hidden"),
    activations=IN_KERNELS,
    builders=("jaxops._ops.recurrent.gpu", "jaxops._ops.recurrent", "jaxops._cell"),
    lists=("lstm", "gru"),
)
_FEWEST_STEPS = 8  # The shortest that `tune` times.


def offer(step: Step, steps: int, batch: int, config: Config = ()) -> Offer | str:
    """The offer, or why the kernel cannot take this step. A `config` overrides the table's."""
    if isinstance(found := _examine(step), str):
        return found
    problem, options = found
    options = options | {"preferred": dict(config)} if config else options
    too_short = f"the GPU kernel is for {_FEWEST_STEPS} steps or more"
    xla_wins = too_short if steps < _FEWEST_STEPS else None
    return Offer(
        "recurrent", {**problem, "steps": steps, "batch": batch}, xla_wins, GPU_RULE, options
    )


@functools.lru_cache(maxsize=64)
def _examine(step: Step) -> tuple[dict[str, Any], dict[str, Any]] | str:
    if step.dtype != np.float32:
        return f"the GPU kernel takes float32, bfloat16 and float16, not {step.dtype}"
    try:
        blocked = blocks.split(step)
        _check(blocked)
    except UnsupportedError as error:
        return f"the GPU kernel takes no cell with {error}"
    dtype, cell = step.matrix_dtypes[blocked.matrix], fingerprint(blocked)
    products = tuple(zip(step.matrix_dtypes, step.precisions, strict=True))
    options = {"demands": _demands(blocked), "products": products}
    return {"dtype": dtype, "hidden": blocked.hidden, "cell": cell}, options


def _check(blocked: Blocked) -> None:
    """Raise unless both loops have only functions that the kernel knows, on whole blocks."""
    step, hidden, matrix, _ = blocked
    if schedule.transposed_product(step.nodes, step.d_carry, matrix) is None:
        raise UnsupportedError("a recurrent product that passes no gradient to the carry")

    def check(nodes: Sequence[Node], values: Iterable[Value], given: Sequence[int]) -> None:
        values = list(values)
        for n in ancestors(nodes, values, known=given):
            op = nodes[n].op
            if op not in (*FUNCTIONS, *blocks.LEAVES, *PRODUCTS, "literal"):
                raise UnsupportedError(f"{op}, which Mosaic GPU cannot lower")
            values.append(nodes[n].args)
        parts = [part for value in values for part in value]
        if any(p.start % hidden or p.width % hidden or nodes[p.node].width % hidden for p in parts):
            raise UnsupportedError(
                f"features that do not line up with the {hidden} that its recurrent product reads"
            )

    hoisted = [step.product(k) for k in range(len(step.d_products)) if k != matrix]
    results = [*step.carry, *step.outputs, whole(step.nodes, step.product(matrix))]
    check(step.nodes, [*results, *(whole(step.nodes, n) for n in hoisted)], hoisted)
    graph = schedule.backward(blocked, schedule.everything(step)).graph
    results = [*graph.d_carry, *filter(None, graph.d_vectors), *around.to_stack(step, graph)]
    check(graph.nodes, results, [])


def _demands(blocked: Blocked) -> tuple[int, int, int]:
    """The kernel's `Demands`. The types of the carry and the inputs are taken to be float32."""
    step, hidden, matrix, _ = blocked
    backward = schedule.backward(blocked, schedule.everything(step))
    forward = schedule.forward(blocked, backward.graph.saved)
    saved = schedule.saved_streams(blocked, backward, [step.dtype] * len(step.carry))
    dtypes = {"product": step.matrix_dtypes, "d_output": step.output_dtypes}
    dtypes["saved"] = tuple(stream.dtype for stream in saved)

    def size(reads: Iterable[Node], writes: Iterable[schedule.Stream]) -> int:
        arrays = [(n.width, dtypes[n.op][n.param] if n.op in dtypes else step.dtype) for n in reads]
        arrays += [(width(stream.value), stream.dtype) for stream in writes]
        flags = step.matrix_dtypes[matrix].itemsize
        return flags + sum(columns * dtype.itemsize for columns, dtype in arrays) // hidden

    outputs = map(schedule.Stream, step.outputs, step.output_dtypes)
    step_bytes = max(
        size((step.nodes[n] for n in forward.inputs + forward.ahead), [*outputs, *saved]),
        size((backward.graph.nodes[n] for n in backward.inputs), chain(*backward.stacks)),
    )
    reset_carry = sum(map(width, step.carry)) // hidden
    parts = step.matrix_shapes[matrix][1] // hidden
    return parts, max(forward.tiles, backward.tiles) + reset_carry, step_bytes
