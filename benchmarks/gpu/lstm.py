"""The LSTM on a GPU, against our XLA path, Flax and cuDNN."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import lstm
from benchmarks.common.lstm import LSTMShape
from benchmarks.common.timing import Jitted, Times, benchmark
from jaxops._tuning.agreement import ContenderSpec, compile_and_check
from jaxops._tuning.jobs import Step, Steps, gpu_step

# As a fraction of the largest value. The peers keep c or their sums over time in 16 bits.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 5e-3}
PEER_TOLERANCES = {**_TOLERANCES, "bfloat16": 0.25, "float16": 4e-2}


class LSTMCase(NamedTuple):
    dtype: str
    shape: LSTMShape
    train: bool = True
    rows: Literal["full", "ragged", "resets"] = "full"

    def __str__(self) -> str:
        rows = "" if self.rows == "full" else f", {self.rows}"
        return f"{self.dtype} {self.shape}, {'training' if self.train else 'forward'}{rows}"


def _square(batch: int, hidden: int) -> LSTMShape:
    return LSTMShape(256, batch, hidden, hidden)


_THREE_SIZES = _square(64, 256), _square(16, 128), _square(16, 768)
HEADLINES = [LSTMCase("float16", shape, train) for train in (True, False) for shape in _THREE_SIZES]
CASES = [  # The most useful first.
    *(
        LSTMCase("float16", _square(b, h))
        for b, h in itertools.product((64, 16), (256, 128, 512, 768))
    ),
    *(LSTMCase("float16", _square(64, hidden), rows="ragged") for hidden in (128, 256, 512, 768)),
    *(LSTMCase("float32", _square(64, hidden)) for hidden in (512, 128)),
    *(LSTMCase("bfloat16", _square(64, hidden)) for hidden in (256, 512)),
    *(LSTMCase("float16", shape, train=False) for shape in _THREE_SIZES),
    LSTMCase("float16", _square(64, 256), rows="resets"),
    *(LSTMCase("float16", LSTMShape(*s)) for s in [(100, 5, 40, 100), (35, 20, 650, 650)]),
    *(LSTMCase("float16", LSTMShape(*s)) for s in [(1024, 16, 256, 256), (128, 512, 256, 256)]),
]
SMOKE_TEST = LSTMCase("float16", LSTMShape(2, 2, 4, 8))


def row(
    case: LSTMCase,
    kernel: str | None,
    *,
    autotune: bool,
    unrolls: Sequence[int] = (4, 8, 16),
    gru: bool = False,
) -> Steps:
    """A job that returns one row of the report. If `kernel` is None, only the others are timed."""
    yield Step("making the inputs")
    inputs = lstm.make_inputs(case.shape, jnp.dtype(case.dtype), gru=gru)
    (steps, batch, _, _), train, rng = case.shape, case.train, np.random.default_rng(1)
    lengths = rng.integers(1, steps + 1, batch, np.int32) if case.rows == "ragged" else None
    resets = rng.random((steps, batch)) < 0.02 if case.rows == "resets" else None
    ours = functools.partial(lstm.ours, inputs, train, lengths, resets)
    on_gpu, for_peers = jax.default_backend() == "gpu", PEER_TOLERANCES[case.dtype]

    specs = {}
    if resets is None:
        build = functools.partial(lstm.pytorch, inputs, train, lengths, "cuda" if on_gpu else "cpu")
        convert = functools.partial(lstm.from_pytorch_result, steps=steps)
        specs["cuDNN"] = ContenderSpec(build, for_peers, convert=convert)
    for unroll in unrolls if case.rows == "full" else ():
        build = functools.partial(lstm.flax_rnn, inputs, train, unroll)
        convert = lstm.from_flax_result if train else lambda outputs: outputs
        specs[f"Flax: unroll={unroll}"] = ContenderSpec(build, for_peers, convert=convert)
    return (yield from _compare(case.dtype, ours, specs, kernel, autotune=autotune))


def _compare(
    dtype: str,
    ours: Callable[..., Jitted],
    peers: Mapping[str, ContenderSpec],
    kernel: str | None,
    *,
    autotune: bool,
) -> Steps:
    """`ours` takes an `implementation`."""
    on_gpu, build = jax.default_backend() == "gpu", functools.partial(ours, implementation=kernel)
    specs = {"kernel": ContenderSpec(build, _TOLERANCES[dtype], is_kernel=True)} if kernel else {}
    specs |= peers
    xla = ours(implementation="xla")
    passed, dropped = yield from compile_and_check(xla, specs, autotune=autotune, norm=np.inf)
    if not kernel:
        dropped["kernel"] = "it did not launch"
    yield gpu_step("timing")
    times = benchmark(passed, rounds=5 if on_gpu else 1, tolerance=None)
    return {**_figures(times), "dropped": dropped, "seconds": times.samples}


def _figures(times: Times) -> dict[str, float]:
    """Flax has a contender for each `unroll`, and the fastest counts."""
    ours = [name for name in ("kernel", "XLA") if name in times.samples]
    figures = {f"{name}, ms": times.milliseconds(name) for name in ours}
    for base, peer in itertools.product(ours, times.samples):
        if peer not in ("kernel", base):
            column = f"{peer.partition(':')[0]} / {base}"
            figures[column] = min(times.ratio(peer, base), figures.get(column, np.inf))
    return figures
