"""Benchmark `linear_cross_entropy` and `matmul_top_k` against lines that hold all the scores."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import jaxops
from benchmarks.common.timing import Jitted, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.memory import temporary_mebibytes

Functions = Mapping[str, Callable[..., Any]]

# Rows, features and classes.
LAYERS = [(2048, 256, 32_000), (700, 200, 10_001), (64, 512, 100_003), (20_000, 64, 1000)]
LAYERS += [(512, 1024, 16_384), (512, 128, 9000), (256, 64, 1000), (4096, 256, 10), (32, 32, 100)]
# Queries, features, items and k.
SEARCHES = [(256, 32, 1_000_000, 100), (1, 32, 10_000_000, 10), (5000, 64, 20_001, 10)]
SEARCHES += [(64, 128, 200_000, 2000), (50, 256, 100_000, 10), (16, 32, 10_000, 10), (1, 8, 100, 5)]


def _losses() -> Functions:
    def plain(loss: Callable[..., Array]) -> Callable[..., Array]:
        return lambda x, kernel, bias, labels: loss(x @ kernel + bias, labels)

    def fused(x: Array, kernel: Array, bias: Array, labels: Array) -> Array:
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias)

    def with_gradients(losses: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda *args: losses(*args).mean(), (0, 1, 2))

    return {
        "ours": with_gradients(fused),
        "optax": with_gradients(plain(optax.softmax_cross_entropy_with_integer_labels)),
        "unfused": with_gradients(plain(jaxops.cross_entropy_with_logits)),
    }


def _searches(k: int) -> Functions:
    return {
        "ours": functools.partial(jaxops.matmul_top_k, k=k),
        "unfused": lambda queries, items: jaxops.top_k(queries @ items.T, k),
    }


def _layer(rows: int, features: int, classes: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    shapes = (rows, features), (features, classes), classes
    x, kernel, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return x, kernel / features**0.5, bias, rng.integers(classes, size=rows, dtype=np.int32)


def _vectors(queries: int, features: int, items: int) -> list[np.ndarray]:
    """Whole numbers, so that no order of summation changes the ranking."""
    rng = np.random.default_rng(0)
    return [np.round(64 * rng.standard_normal((n, features), np.float32)) for n in (queries, items)]


def _row(timer: Timer, sizes: tuple[int, ...], functions: Functions, args: Any) -> None:
    times = timer({name: Jitted(f, *args) for name, f in functions.items()})
    ratios = [times.ratio(name, "ours") for name in functions if name != "ours"]
    memory = [temporary_mebibytes(function, *args) for function in functions.values()]
    print_row(", ".join(map(str, sizes)), 1e3 * times.seconds("ours"), *ratios, *memory)


def loss(timer: Timer) -> None:
    columns = ["Ours, ms", "optax", "Unfused", "MiB", "optax, MiB", "Unfused, MiB"]
    print_header("With gradients: the peers' time over ours", ["Rows, D, V", *columns])
    for sizes in LAYERS:
        _row(timer, sizes, _losses(), _layer(*sizes))


def search(timer: Timer) -> None:
    columns = ["Ours, ms", "Unfused", "MiB", "Unfused, MiB"]
    print_header("The unfused line's time over ours", ["Queries, D, N, k", *columns])
    for sizes in SEARCHES:
        _row(timer, sizes, _searches(sizes[3]), _vectors(*sizes[:3]))


def growth(timer: Timer) -> None:
    def loss_at(rows: int, classes: int) -> float:
        shapes = (rows, 256), (256, classes), (classes,)
        floats = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        labels = jax.ShapeDtypeStruct((rows,), np.int32)
        return temporary_mebibytes(_losses()["ours"], *floats, labels)

    def search_at(*counts: int) -> float:
        vectors = [jax.ShapeDtypeStruct((count, 32), np.float32) for count in counts]
        return temporary_mebibytes(_searches(100)["ours"], *vectors)

    print_header("MiB of temporaries", ["", "First row above", "10x rows", "10x classes or items"])
    for name, at, rows, n in ("Loss", loss_at, 2048, 32_000), ("Search", search_at, 256, 10**6):
        print_row(name, at(rows, n), at(10 * rows, n), at(rows, 10 * n))


def main() -> None:
    args = parse(__doc__, [loss, search, growth], rounds=5)
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
