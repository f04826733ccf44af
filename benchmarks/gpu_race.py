"""Race the GPU kernel against its peers at one size, forward and backward."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from benchmarks import gpu_peers, lstm_problem
from benchmarks.lstm_problem import Shape
from benchmarks.race import Contender, Times, check_agreement, race

# As a fraction of the largest value. Flax keeps c and its sums over time in the 16-bit type.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 5e-3}
_FLAX_TOLERANCES = {**_TOLERANCES, "bfloat16": 0.25, "float16": 4e-2}


class Heat(NamedTuple):
    dtype: str
    shape: Shape
    rehearsal: bool = False  # In the interpreter, and so without cuDNN.


def prepare(heat: Heat) -> Callable[[], Times]:
    """Compile the contenders and check that they agree. The result times them."""
    problem = lstm_problem.make_problem(heat.shape, jnp.dtype(heat.dtype))
    steps, batch = heat.shape[:2]
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, steps + 1, batch, np.int32)
    resets = rng.random((steps, batch)) < 0.02

    ours = functools.partial(lstm_problem.ours, problem, True)
    kernel = "interpret" if heat.rehearsal else "pallas"
    contenders: dict[str, Contender] = {
        "kernel": ours(implementation=kernel),
        "kernel, ragged": ours(lengths, implementation=kernel),
        "kernel, resets": ours(resets=resets, implementation=kernel),
    }
    expected = {name: contender() for name, contender in contenders.items()}

    def enter(name: str, build: Callable[[], gpu_peers.Peer], like: str = "kernel") -> None:
        """A peer that fails or disagrees loses its own figure, and the others keep theirs."""
        tolerance = (_FLAX_TOLERANCES if name.startswith("Flax") else _TOLERANCES)[heat.dtype]
        try:
            contender, in_order = build()
            check_agreement({like: expected[like], name: in_order(contender())}, tolerance)
        except Exception as error:
            print(f"{name} is left out of {heat.dtype} {heat.shape}: {error}", file=sys.stderr)
        else:
            contenders[name] = contender

    def xla(**options: Any) -> gpu_peers.Peer:
        return ours(implementation="xla", **options), lambda result: result

    def flax(unroll: int) -> gpu_peers.Peer:
        return lstm_problem.flax_rnn(problem, True, unroll), lstm_problem.from_flax_result

    enter("XLA", xla)
    enter("XLA, resets", lambda: xla(resets=resets), like="kernel, resets")
    enter("Flax: rolled", lambda: flax(1))
    enter("Flax: unrolled", lambda: flax(8))
    if not heat.rehearsal:
        enter("cuDNN", lambda: gpu_peers.pytorch(problem))
        enter("cuDNN, ragged", lambda: gpu_peers.pytorch(problem, lengths), like="kernel, ragged")
        if heat.dtype == "float32":
            enter("jax.experimental.rnn", lambda: gpu_peers.jax_rnn(problem))
    return lambda: race(contenders, rounds=1 if heat.rehearsal else 5)
