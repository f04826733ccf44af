"""Race `top_k` against `lax.top_k` and PyTorch on a CPU.

Usage: python -m benchmarks.cpu.top_k long short types orders large_k tiny ends growth error
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

import jaxops
from benchmarks.common.timing import (
    Contender,
    check_agreement,
    jitted,
    print_header,
    print_row,
    race,
)

# Each makes its rows from standard normal ones.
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


class Case(NamedTuple):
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
        Case(1, 32_000, 50),
        Case(64, 32_000, 1),
        Case(64, 32_000, 8),
        Case(64, 131_072, 64),
        Case(1, 1_000_000, 1000),
        Case(1, 10_000_000, 100),
    ],
    "short": [
        Case(1_000_000, 4, 1),
        Case(250_000, 8, 2),
        Case(100_000, 16, 4),
        Case(16_384, 64, 8),
        Case(8192, 256, 8),
        Case(4096, 1000, 5),
    ],
    "types": [Case(16, 32_000, 8, dtype=name) for name in ("bfloat16", "float16", "int32")],
    "orders": [
        Case(*sizes, order)
        for sizes in [(32, 32_000, 50), (8192, 64, 8)]
        for order in list(ORDERS)[1:]
    ],
    "large_k": [
        Case(32_768, 8, 8),
        Case(2048, 128, 128),
        Case(256, 1000, 500),
        Case(8, 32_000, 4000),
        Case(1, 300_000, 300_000),
    ],
    "tiny": [Case(1, 1000, 5), Case(32, 64, 4)],
}

# Here an expert would call no top-k, but take the maximum or sort.
ENDS = [Case(1_000_000, 4, 1), Case(16_384, 64, 1), Case(64, 32_000, 1), Case(32_768, 8, 8)]

# The first two stay in a cache of 32 MiB, the third outgrows it, and the last never fits.
GROWTH = [
    Case(16, 20_000, 10),
    Case(16, 20_000, 10, "ascending"),
    Case(8, 200_000, 100),
    Case(4, 4_000_000, 100),
]


def contenders(case: Case) -> dict[str, Contender]:
    x, k = case.make(), case.k
    if case.dtype == "bfloat16":
        tensor = torch.from_numpy(x.astype(np.float32)).bfloat16()
    else:
        tensor = torch.from_numpy(x)
    everyone = {
        "ours": jitted(lambda x: jaxops.top_k(x, k), x),
        "lax.top_k": jitted(lambda x: lax.top_k(x, k), x),
        "PyTorch": lambda: torch.topk(tensor, k),
        "XLA path": jitted(lambda x: jaxops.top_k(x, k, implementation="xla"), x),
    }
    results = {name: tuple(run()) for name, run in everyone.items()}
    # PyTorch breaks ties in no fixed order, so only its values can be compared.
    np.testing.assert_array_equal(
        results.pop("PyTorch")[0].float(), np.asarray(results["ours"][0], np.float32)
    )
    for result in results.values():
        for found, expected in zip(result, results["lax.top_k"], strict=True):
            np.testing.assert_array_equal(found, expected)
    return everyone


def print_races(name: str, rounds: int) -> None:
    peers = ["lax.top_k", "PyTorch", "XLA path"]
    print_header(f"{name}: the peers' time over ours", ["Input", "k", "Ours, ms", *peers])
    for case in TABLES[name]:
        times = race(contenders(case), rounds)
        ratios = (times.ratio(peer, "ours") for peer in peers)
        print_row(case.label(), case.k, 1e3 * times.seconds("ours"), *ratios)


def end_contenders(case: Case) -> dict[str, Contender]:
    x, k = case.make(), case.k
    tensor = torch.from_numpy(x)

    def maximum(x: Array) -> tuple[Array, Array]:
        return x.max(-1, keepdims=True), x.argmax(-1, keepdims=True)

    def sort(x: Array) -> tuple[Array, Array]:
        indices = jnp.argsort(x, descending=True)
        return jnp.take_along_axis(x, indices, -1), indices

    everyone = {
        "ours": jitted(lambda x: jaxops.top_k(x, k), x),
        "JAX": jitted(maximum if k == 1 else sort, x),
        "PyTorch": lambda: tensor.max(-1, keepdim=True) if k == 1 else tensor.sort(-1, True),
    }
    check_agreement({name: tuple(run()) for name, run in everyone.items()}, tolerance=0)
    return everyone


def print_ends(rounds: int) -> None:
    peers = ["JAX", "PyTorch"]
    print_header("ends: a maximum's or a sort's time over ours", ["Input", "k", *peers])
    for case in ENDS:
        times = race(end_contenders(case), rounds)
        print_row(case.label(), case.k, *(times.ratio(peer, "ours") for peer in peers))


def print_growth(rounds: int) -> None:
    print_header("The time at ten times the width and k", ["Input", "k", "Ratio"])
    for usual in GROWTH:
        wide = usual._replace(width=10 * usual.width, k=10 * usual.k)
        runs = {
            name: jitted(functools.partial(jaxops.top_k, k=case.k), case.make())
            for name, case in {"usual": usual, "wide": wide}.items()
        }
        print_row(usual.label(), usual.k, race(runs, rounds).ratio("wide", "usual"))


def print_classification_error(rounds: int) -> None:
    def obvious(scores: Array, labels: Array, k: int) -> Array:
        best = scores.argmax(-1, keepdims=True) if k == 1 else lax.top_k(scores, k)[1]
        return (best != labels[:, None]).all(-1).astype(jnp.float32)

    print_header("classification_error: argmax or lax.top_k over ours", ["Input", "k", "Ratio"])
    for case in Case(100_000, 10, 1), Case(4096, 1000, 1), Case(4096, 1000, 5), Case(64, 32_000, 1):
        args = case.make(), np.random.default_rng(1).integers(case.width, size=case.rows)
        functions = {"ours": jaxops.classification_error, "obvious": obvious}
        runs = {n: jitted(functools.partial(f, k=case.k), *args) for n, f in functions.items()}
        check_agreement({name: run() for name, run in runs.items()}, tolerance=0)
        ratio = race(runs, rounds).ratio("obvious", "ours")
        print_row(case.label(), case.k, ratio)


def main() -> None:
    reports = {name: functools.partial(print_races, name) for name in TABLES}
    reports |= {"ends": print_ends, "growth": print_growth, "error": print_classification_error}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=reports)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.tables:
        reports[name](options.rounds)


if __name__ == "__main__":
    main()
