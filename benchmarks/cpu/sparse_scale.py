"""Measure how the sparse and table operations scale, on Linux. `large` needs 8 GiB of memory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxops
from benchmarks.common.inputs import Product, draw_ids, normal, with_gradients
from benchmarks.common.timing import Contender, Jitted, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.memory import peak_mebibytes, set_up

ROWS, WIDTH = 5000, 64
IMPLEMENTATIONS = "simd", "xla"


def operations(per_row: int, implementation: Any) -> Iterator[tuple[str, Contender]]:
    """Each operation, with its gradients. Only the number of entries depends on `per_row`."""
    s, x = jaxops.CSR.from_scipy(Product(ROWS, per_row, WIDTH).matrix()), normal(ROWS, WIDTH)
    ids = draw_ids("Zipf", ROWS * per_row, ROWS).reshape(ROWS, per_row)
    options = {"implementation": implementation}

    def product(s: Any, data: Any, x: Any) -> Any:
        return jaxops.sparse_matmul(jaxops.CSR(data, s.indices, s.indptr, s.shape), x, **options)

    def sampled(s: Any, a: Any, b: Any) -> Any:
        return jaxops.sampled_matmul(a, b.T, s, **options).data

    def bag(ids: Any, table: Any, weights: Any) -> Any:
        return jaxops.embedding_bag(table, ids, weights=weights, **options)

    yield "sparse_matmul", with_gradients(product, x, s, s.data, x, fixed=1)
    yield "sampled_matmul", with_gradients(sampled, s.data, s, x, x, fixed=1)
    yield "embedding_bag", with_gradients(bag, x, ids, x, normal(ROWS, per_row), fixed=1)


def growth(timer: Timer) -> None:
    print_header(
        f"With gradients, from 20 to 200 entries in each of {ROWS} rows. At 200, entries x width"
        f" would be {ROWS * 200 * WIDTH * 4 / 2**20:.0f} MiB.",
        ["Operation", "Implementation", "Time at 200, over that at 20", "Peak MiB at 20", "At 200"],
    )
    for implementation in IMPLEMENTATIONS:
        pairs = zip(operations(20, implementation), operations(200, implementation), strict=True)
        for (name, small), (_, large) in pairs:
            ratio = timer({"small": small, "large": large}, tolerance=None).ratio("large", "small")
            print_row(name, implementation, ratio, peak_mebibytes(small), peak_mebibytes(large))


def large(_: Timer) -> None:
    """The rows of each result repeat with a prime period, so that every row can be checked."""
    rows, width, period = 2**19 + 4001, 1025, 997
    table, every = normal(period, width), np.arange(rows, dtype=np.int32)
    ids = every % period
    s = jaxops.CSR(None, ids, np.arange(rows + 1), (rows, period))
    print_header(
        "Results of over 2 GiB", ["Operation", "Implementation", "GiB", "Rows that differ"]
    )

    def check(name: str, implementation: Any, function: Callable[..., Any], *args: Any) -> None:
        result = np.asarray(Jitted(function, *args)())
        blocks = (result[i : i + period] for i in range(0, rows, period))
        wrong = sum((block != table[: len(block)]).any(1).sum() for block in blocks)
        print_row(name, implementation, result.nbytes / 2**30, wrong)
        if wrong:
            raise ArithmeticError(f"{name} is wrong on {implementation!r}")

    check("embedding_lookup", "xla", jaxops.embedding_lookup, table, ids)
    for implementation in IMPLEMENTATIONS:
        multiply = functools.partial(jaxops.sparse_matmul, implementation=implementation)
        pool = functools.partial(jaxops.embedding_bag, implementation=implementation)
        check("embedding_bag", implementation, pool, table, ids[:, None])
        check("CSR times dense", implementation, multiply, s, table)
        check("CSC times dense", implementation, multiply, s.tocsc(), table)


def main() -> None:
    args = parse(__doc__, [growth, large], rounds=5)
    set_up()
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
