"""The LSTM on a GPU, against our XLA path, Flax and cuDNN."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import lstm as lstm_problem
from benchmarks.common.lstm import Shape
from benchmarks.common.timing import Times, best_ratio, race
from benchmarks.gpu import cudnn_peer
from benchmarks.gpu.compare import Entrant, Kernel, as_it_is, compare
from jaxops._tuning.jobs import Step, Steps

# As a fraction of the largest value. The peers keep c or their sums over time in 16 bits.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 5e-3}
_PEER_TOLERANCES = {**_TOLERANCES, "bfloat16": 0.25, "float16": 4e-2}
_NO_KERNEL = "kernel is left out: it did not launch"


class Heat(NamedTuple):
    dtype: str
    shape: Shape
    train: bool = True
    rows: Literal["full", "ragged", "resets"] = "full"

    def __str__(self) -> str:
        rows = "" if self.rows == "full" else f", {self.rows}"
        return f"{self.dtype} {self.shape}, {'training' if self.train else 'forward'}{rows}"


def _square(batch: int, hidden: int) -> Shape:
    return Shape(256, batch, hidden, hidden)


_THREE_SIZES = _square(64, 256), _square(16, 128), _square(16, 768)
HEADLINES = [Heat("float16", shape, train) for train in (True, False) for shape in _THREE_SIZES]
HEATS = [  # In order of worth.
    *(Heat("float16", _square(b, h)) for b, h in itertools.product((64, 16), (256, 128, 512, 768))),
    *(Heat("float16", _square(64, hidden), rows="ragged") for hidden in (128, 256, 512, 768)),
    *(Heat("float32", _square(64, hidden)) for hidden in (512, 128)),
    *(Heat("bfloat16", _square(64, hidden)) for hidden in (256, 512)),
    *(Heat("float16", shape, train=False) for shape in _THREE_SIZES),
    Heat("float16", _square(64, 256), rows="resets"),
    *(Heat("float16", Shape(*s)) for s in [(100, 5, 40, 100), (35, 20, 650, 650)]),
    *(Heat("float16", Shape(*s)) for s in [(1024, 16, 256, 256), (128, 512, 256, 256)]),
]
REHEARSAL = Heat("float16", Shape(2, 2, 4, 8))


def row(
    heat: Heat, kernel: Kernel | None, *, autotune: bool, unrolls: Sequence[int] = (4, 8, 16)
) -> Steps:
    """A job. With no `kernel` the others are still timed."""
    yield Step("making the inputs")
    problem = lstm_problem.make_problem(heat.shape, jnp.dtype(heat.dtype))
    (steps, batch, _, _), train, rng = heat.shape, heat.train, np.random.default_rng(1)
    lengths = rng.integers(1, steps + 1, batch, np.int32) if heat.rows == "ragged" else None
    resets = rng.random((steps, batch)) < 0.02 if heat.rows == "resets" else None
    ours = functools.partial(lstm_problem.ours, problem, train, lengths, resets)
    on_gpu = jax.default_backend() == "gpu"
    tolerance, for_peers = _TOLERANCES[heat.dtype], _PEER_TOLERANCES[heat.dtype]

    def flax(unroll: int) -> Any:
        contender = lstm_problem.flax_rnn(problem, train, unroll)
        return (contender, lstm_problem.from_flax_result) if train else as_it_is(contender)

    entrants = {}
    if kernel:
        entrants["kernel"] = Entrant(lambda: as_it_is(ours(implementation=kernel)), tolerance)
    if resets is None:
        cudnn = problem, train, lengths, "cuda" if on_gpu else "cpu"
        entrants["cuDNN"] = Entrant(functools.partial(cudnn_peer.pytorch, *cudnn), for_peers)
    for unroll in unrolls if heat.rows == "full" else ():
        build = functools.partial(flax, unroll)
        entrants[f"Flax: unroll={unroll}"] = Entrant(build, for_peers)

    timer = functools.partial(race, rounds=5 if on_gpu else 1)
    xla = ours(implementation="xla")
    times, notes = yield from compare(xla, entrants, timer, autotune=autotune, norm=np.inf)
    return {**_figures(times), "notes": notes if kernel else [_NO_KERNEL, *notes]}


def _figures(times: Times) -> dict[str, Any]:
    peers = dict.fromkeys(name.partition(":")[0] for name in times.turns)
    ours = [name for name in ("kernel", "XLA") if name in peers]
    figures: dict[str, Any] = {f"{name}, ms": times.milliseconds(name) for name in ours}
    for base, peer in itertools.product(ours, peers):
        if peer not in ("kernel", base):
            figures[f"{peer} / {base}"] = best_ratio(times, peer, base)
    return figures | {"seconds": times.turns}
