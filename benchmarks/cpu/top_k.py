"""Benchmark `top_k` against `lax.top_k` and PyTorch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

import jaxops
from benchmarks.common.timing import Contender, Jitted, print_header, print_row
from benchmarks.cpu.command import Timer, parse

# Each function turns standard normal rows into the input.
ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random": lambda x: x,
    "ascending": np.sort,
    "descending": lambda x: -np.sort(x),
    "all equal": np.ones_like,
    "few values": np.round,
    "mostly -inf": lambda x: np.where(x > 2.5, x, -np.inf),
    "sawtooth": lambda x: 0 * x + np.arange(x.shape[-1]) % (x.shape[-1] // 7),
    "noisy rise": lambda x: x + np.arange(x.shape[-1]) / 10,
}


class Scores(NamedTuple):
    rows: int
    width: int
    k: int
    order: str = "random"
    dtype: str = "float32"

    def label(self) -> str:
        notes = [note for note in (self.order, self.dtype) if note not in ("random", "float32")]
        return ", ".join([f"{self.rows} x {self.width}", *notes])

    def make(self) -> np.ndarray:
        x = np.random.default_rng(0).standard_normal((self.rows, self.width), np.float32)
        scale = 1e6 if self.dtype == "int32" else 1
        return (scale * ORDERS[self.order](x)).astype(jnp.dtype(self.dtype))


TABLES = {
    "long": [
        Scores(1, 32_000, 50),
        Scores(64, 32_000, 1),
        Scores(64, 32_000, 8),
        Scores(64, 131_072, 64),
        Scores(1, 1_000_000, 1000),
        Scores(1, 10_000_000, 100),
    ],
    "short": [
        Scores(1_000_000, 4, 1),
        Scores(250_000, 8, 2),
        Scores(100_000, 16, 4),
        Scores(16_384, 64, 8),
        Scores(8192, 256, 8),
        Scores(4096, 1000, 5),
    ],
    "types": [Scores(16, 32_000, 8, dtype=name) for name in ("bfloat16", "float16", "int32")],
    "orders": [
        Scores(*sizes, order)
        for sizes in [(32, 32_000, 50), (8192, 64, 8)]
        for order in list(ORDERS)[1:]
    ],
    "large_k": [
        Scores(32_768, 8, 8),
        Scores(2048, 128, 128),
        Scores(256, 1000, 500),
        Scores(8, 32_000, 4000),
        Scores(1, 300_000, 300_000),
    ],
    "tiny": [Scores(1, 1000, 5), Scores(32, 64, 4)],
}

# With k = 1 or k = width, a maximum or a sort can replace top-k.
ENDS = [Scores(1_000_000, 4, 1), Scores(16_384, 64, 1), Scores(64, 32_000, 1), Scores(32_768, 8, 8)]

# At ten times the width, the third input outgrows a 32 MiB cache. The last input never fits.
GROWTH = [
    Scores(16, 20_000, 10),
    Scores(16, 20_000, 10, "ascending"),
    Scores(8, 200_000, 100),
    Scores(4, 4_000_000, 100),
]

ERRORS = [Scores(*x) for x in [(100_000, 10, 1), (4096, 1000, 1), (4096, 1000, 5), (64, 32_000, 1)]]


def contenders(case: Scores) -> dict[str, Contender]:
    x, k = case.make(), case.k
    if case.dtype == "bfloat16":
        tensor = torch.from_numpy(x.astype(np.float32)).bfloat16()
    else:
        tensor = torch.from_numpy(x)
    runs = {
        "ours": Jitted(lambda x: jaxops.top_k(x, k), x),
        "lax.top_k": Jitted(lambda x: lax.top_k(x, k), x),
        "PyTorch": lambda: torch.topk(tensor, k),
        "XLA path": Jitted(lambda x: jaxops.top_k(x, k, implementation="xla"), x),
    }
    results = {name: tuple(run()) for name, run in runs.items()}
    # PyTorch breaks ties in no fixed order, so only its values can be compared.
    np.testing.assert_array_equal(
        results.pop("PyTorch")[0].float(), np.asarray(results["ours"][0], np.float32)
    )
    for result in results.values():
        for found, expected in zip(result, results["lax.top_k"], strict=True):
            np.testing.assert_array_equal(found, expected)
    return runs


def against_peers(name: str, timer: Timer) -> None:
    peers = ["lax.top_k", "PyTorch", "XLA path"]
    print_header(f"{name}: the peers' time over ours", ["Input", "k", "Ours, ms", *peers])
    for case in TABLES[name]:
        times = timer(contenders(case), tolerance=None)
        ratios = (times.ratio(peer, "ours") for peer in peers)
        print_row(case.label(), case.k, 1e3 * times.seconds("ours"), *ratios)


def end_contenders(case: Scores) -> dict[str, Contender]:
    x, k = case.make(), case.k
    tensor = torch.from_numpy(x)

    def maximum(x: Array) -> tuple[Array, Array]:
        return x.max(-1, keepdims=True), x.argmax(-1, keepdims=True)

    def sort(x: Array) -> tuple[Array, Array]:
        indices = jnp.argsort(x, descending=True)
        return jnp.take_along_axis(x, indices, -1), indices

    return {
        "ours": Jitted(lambda x: jaxops.top_k(x, k), x),
        "JAX": Jitted(maximum if k == 1 else sort, x),
        "PyTorch": lambda: tuple(tensor.max(-1, True) if k == 1 else tensor.sort(-1, True)),
    }


def ends(timer: Timer) -> None:
    peers = ["JAX", "PyTorch"]
    print_header("ends: a maximum's or a sort's time over ours", ["Input", "k", *peers])
    for case in ENDS:
        times = timer(end_contenders(case), tolerance=0)
        print_row(case.label(), case.k, *(times.ratio(peer, "ours") for peer in peers))


def growth(timer: Timer) -> None:
    print_header("The time at ten times the width and k", ["Input", "k", "Ratio"])
    for usual in GROWTH:
        wide = usual._replace(width=10 * usual.width, k=10 * usual.k)
        runs = {
            name: Jitted(functools.partial(jaxops.top_k, k=case.k), case.make())
            for name, case in {"usual": usual, "wide": wide}.items()
        }
        print_row(usual.label(), usual.k, timer(runs, tolerance=None).ratio("wide", "usual"))


def error(timer: Timer) -> None:
    def obvious(scores: Array, labels: Array, k: int) -> Array:
        best = scores.argmax(-1, keepdims=True) if k == 1 else lax.top_k(scores, k)[1]
        return (best != labels[:, None]).all(-1).astype(jnp.float32)

    print_header("classification_error: argmax or lax.top_k over ours", ["Input", "k", "Ratio"])
    for case in ERRORS:
        args = case.make(), np.random.default_rng(1).integers(case.width, size=case.rows)
        functions = {"ours": jaxops.classification_error, "obvious": obvious}
        runs = {n: Jitted(functools.partial(f, k=case.k), *args) for n, f in functions.items()}
        print_row(case.label(), case.k, timer(runs, tolerance=0).ratio("obvious", "ours"))


def main() -> None:
    tables = {name: functools.partial(against_peers, name) for name in TABLES}
    args = parse(__doc__, tables | {"ends": ends, "growth": growth, "error": error}, rounds=5)
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
