"""The command line that the CPU benchmarks share."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.common.timing import Times, benchmark
from jaxops._simd import library
from jaxops._tuning.pool import CORES

Timer = Callable[..., Times]  # `benchmark`, with the command line's rounds and seconds.


def parse(
    description: str | None,
    tables: Sequence[Callable[..., None]] | Mapping[str, Callable[..., None]] = (),
    *,
    rounds: int,
    seconds: float = 0,
    **options: Mapping[str, Any],
) -> argparse.Namespace:
    """Read the command line, set PyTorch's threads, and print the versions in use.

    The result has `tables`, the functions that the user named, and a `timer`. Each of `options`
    holds the arguments of `add_argument` for a further option.
    """
    by_name = tables if isinstance(tables, Mapping) else {f.__name__: f for f in tables}
    parser = argparse.ArgumentParser(description=description)
    if by_name:
        parser.add_argument("tables", nargs="+", choices=by_name)
    parser.add_argument("--rounds", type=int, default=rounds, help="the minimum for a row")
    parser.add_argument("--seconds", type=float, default=seconds, help="the minimum for a row")
    for name, settings in options.items():
        parser.add_argument(f"--{name}", **settings)
    args = parser.parse_args()
    args.tables = [by_name[name] for name in getattr(args, "tables", ())]
    args.timer = functools.partial(benchmark, rounds=args.rounds, seconds=args.seconds)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(CORES)  # As many as XLA uses.
    loaded = filter(None, map(sys.modules.get, ("jax", "flax", "torch", "onnxruntime")))
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in loaded)
    print(f"{library.unavailable() or library.widths()[0]}, {CORES} threads, {versions}")
    return args
