"""The LSTM's heats on a GPU, and the table of their figures. `gpu_race.py` runs each."""

import itertools
from collections.abc import Sequence

from benchmarks.gpu_race import Heat
from benchmarks.race import Times, best_ratio, print_header, print_row
from jaxops._tuning.children import Failure
from jaxops._tuning.lstm_problem import Shape

_TARGET_SHAPES = [
    Shape(steps, batch, hidden, hidden)
    for hidden, batch, steps in itertools.product((128, 256, 512), (16, 64), (256, 1024))
]
HEATS = [
    *(Heat(dtype, shape) for dtype in ("float16", "bfloat16") for shape in _TARGET_SHAPES),
    *(Heat("float16", Shape(*s)) for s in [(100, 5, 40, 100), (35, 256, 300, 300)]),
    *(Heat("float16", Shape(*s)) for s in [(128, 512, 256, 256), (128, 256, 512, 512)]),
    *(Heat("float32", Shape(256, 64, hidden, hidden)) for hidden in (64, 128, 256, 384)),
]
REHEARSAL = Heat("bfloat16", Shape(2, 2, 4, 8), rehearsal=True)
_PEERS = ["Flax", "XLA", "cuDNN", "cuDNN, ragged", "jax.experimental.rnn"]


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
