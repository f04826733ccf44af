"""The LSTM on a GPU, forward and backward, against XLA, Flax and cuDNN."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from benchmarks import cudnn_peers, lstm_problem
from benchmarks.lstm_problem import Shape
from benchmarks.race import (
    Contender,
    Times,
    best_ratio,
    check_agreement,
    print_header,
    print_row,
    race,
)
from jaxops._tuning.children import Failure

# As a fraction of the largest value. Flax keeps c and its sums over time in the 16-bit type.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 5e-3}
_FLAX_TOLERANCES = {**_TOLERANCES, "bfloat16": 0.25, "float16": 4e-2}


class Heat(NamedTuple):
    dtype: str
    shape: Shape
    rehearsal: bool = False  # In the interpreter, and so without cuDNN.


_USUAL_SHAPES = [
    Shape(steps, batch, hidden, hidden)
    for hidden, batch, steps in itertools.product((128, 256, 512), (16, 64), (256, 1024))
]
HEATS = [
    *(Heat(dtype, shape) for dtype in ("float16", "bfloat16") for shape in _USUAL_SHAPES),
    *(Heat("float16", Shape(*s)) for s in [(100, 5, 40, 100), (35, 256, 300, 300)]),
    *(Heat("float16", Shape(*s)) for s in [(128, 512, 256, 256), (128, 256, 512, 512)]),
    *(Heat("float32", Shape(256, 64, hidden, hidden)) for hidden in (64, 128, 256, 384)),
]
REHEARSAL = Heat("bfloat16", Shape(2, 2, 4, 8), rehearsal=True)
_PEERS = ["Flax", "XLA", "cuDNN", "cuDNN, ragged", "jax.experimental.rnn"]


def prepare(heat: Heat) -> Callable[[], Times]:
    """Compile the contenders and check that they agree. The result times them."""
    problem = lstm_problem.make_problem(heat.shape, jnp.dtype(heat.dtype))
    steps, batch = heat.shape[:2]
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, steps + 1, batch, np.int32)
    resets = rng.random((steps, batch)) < 0.02

    ours = functools.partial(lstm_problem.ours, problem, True)
    kernel = "interpret" if heat.rehearsal else "pallas"
    variants: dict[str, dict[str, Any]] = {
        "kernel": {},
        "kernel, ragged": {"lengths": lengths},
        "kernel, resets": {"resets": resets},
    }
    contenders: dict[str, Contender] = {}
    expected = {}
    for name, options in variants.items():
        contenders[name] = ours(implementation=kernel, **options)
        expected[name], xla = contenders[name](), ours(implementation="xla", **options)
        # XLA is the reference, so a kernel that disagrees with it fails the heat.
        check_agreement({"XLA": xla(), name: expected[name]}, _TOLERANCES[heat.dtype])
        if not options:
            contenders["XLA"] = xla

    def enter(name: str, build: Callable[[], cudnn_peers.Peer], like: str = "kernel") -> None:
        """A peer that fails or disagrees loses its own figure, and the others keep theirs."""
        tolerance = (_FLAX_TOLERANCES if name.startswith("Flax") else _TOLERANCES)[heat.dtype]
        try:
            contender, in_order = build()
            check_agreement({like: expected[like], name: in_order(contender())}, tolerance)
        except Exception as error:
            print(f"{name} is left out of {heat.dtype} {heat.shape}: {error}", file=sys.stderr)
        else:
            contenders[name] = contender

    def flax(unroll: int) -> cudnn_peers.Peer:
        return lstm_problem.flax_rnn(problem, True, unroll), lstm_problem.from_flax_result

    enter("Flax: rolled", lambda: flax(1))
    enter("Flax: unrolled", lambda: flax(8))
    if not heat.rehearsal:
        enter("cuDNN", lambda: cudnn_peers.pytorch(problem))
        enter("cuDNN, ragged", lambda: cudnn_peers.pytorch(problem, lengths), like="kernel, ragged")
        if heat.dtype == "float32":
            enter("jax.experimental.rnn", lambda: cudnn_peers.jax_rnn(problem))
    return lambda: race(contenders, rounds=1 if heat.rehearsal else 5)


def print_table(results: Sequence[tuple[Heat, Times | Failure]]) -> None:
    print_header("## lstm", ["Type", "T, B, I, H", "Ours, ms", *_PEERS, "Resets"])
    for heat, times in results:
        figures = [times.reason] if isinstance(times, Failure) else _figures(times)
        print_row(heat.dtype, heat.shape, *figures)


def _figures(times: Times) -> list[float | str]:
    ratios = [
        best_ratio(times, peer, "kernel, ragged" if "ragged" in peer else "kernel")
        for peer in _PEERS
    ]
    resets = times.ratio("kernel, resets", "kernel") - 1
    return [1000 * times.seconds("kernel"), *ratios, f"{resets:+.1%}"]
