"""Try every configuration of the LSTM kernel over a grid of sizes, and keep the best of each."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from jaxops._dispatch.table import Entry
from jaxops._tuning import trial
from jaxops._tuning.children import Failure, measure_each
from jaxops._tuning.trial import Shape, Timing, Trial
from pallas_kernels import lstm as kernel


class Grid(NamedTuple):
    """The sizes to time. `table.lookup_lstm` says which others each one speaks for."""

    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    hidden: tuple[int, ...] = (128, 256, 384, 512)
    shapes: tuple[Shape, ...] = ((256, 32), (64, 128), (8, 256), (16, 1024))
    interpret: bool = False  # To rehearse with no GPU.


def tune(
    grid: Grid,
    *,
    workers: int,
    seconds: float,
    prepare: Callable[[Trial], Callable[[], list[Timing]]] = trial.prepare,
) -> list[Entry]:
    """Return an entry for each size, and print each configuration that fails."""
    trials = [
        Trial(dtype, hidden, config._replace(interpret=grid.interpret), grid.shapes)
        for dtype, hidden in itertools.product(grid.dtypes, grid.hidden)
        for config in kernel.candidates(hidden, dtype)
    ]
    console = Console()
    passed: dict[tuple[str, int], list[tuple[Trial, list[Timing]]]] = {}
    outcomes = measure_each(prepare, trials, workers=workers, seconds=seconds)
    for tried, outcome in track(outcomes, "Tuning the LSTM", total=len(trials), console=console):
        results = passed.setdefault((tried.dtype, tried.hidden), [])
        if isinstance(outcome, Failure):
            name = f"{tried.dtype}, H = {tried.hidden}, {_fields(tried.config)}"
            console.out(f"Rejected {name}: {outcome.reason}", highlight=False)
        else:
            results.append((tried, outcome))
    return [
        Entry(dtype, hidden, batch, steps, *_fastest(results, n))
        for (dtype, hidden), results in passed.items()
        for n, (steps, batch) in enumerate(grid.shapes)
    ]


def _fastest(
    results: Sequence[tuple[Trial, list[Timing]]], shape: int
) -> tuple[dict[str, int] | None, float | None, float | None]:
    if not results:
        return None, None, None
    best, timings = min(results, key=lambda result: result[1][shape].kernel_ms)
    return _fields(best.config), timings[shape].kernel_ms, timings[shape].xla_ms


def _fields(config: kernel.Config) -> dict[str, int]:
    return {"chunk": config.chunk, "weight_registers": config.weight_registers}
