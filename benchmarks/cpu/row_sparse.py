"""Measure the time and memory of a row-sparse training step, against dense optax and PyTorch.

A step looks the rows up, differentiates their squared distance from a target, and updates the table
in place. PyTorch has `nn.Embedding(sparse=True)`, with `SGD`, `Adagrad` or `SparseAdam`.

Each library allocates its own table. Run with `GLIBC_TUNABLES=glibc.malloc.hugetlb=1` to give all
of them huge pages.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxops
from benchmarks.common.inputs import draw_ids, normal
from benchmarks.common.timing import Contender, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.memory import peak_mebibytes, set_up

RATE = 1e-5  # The hottest row sums thousands of gradients, so a usual rate makes SGD diverge.
BATCHES = 8  # Steps cycle through them, so that no step finds its rows in the cache.
OPTIMIZERS = {
    "SGD": optax.sgd(RATE),
    "Adagrad": optax.adagrad(0.01, initial_accumulator_value=0.1, eps=0),
    "Adam": optax.adam(0.01, eps=1e-12),
}


class TrainingCase(NamedTuple):
    optimizer: str
    rows: int
    width: int = 32
    count: int = 65_536
    kind: str = "Zipf"

    def __str__(self) -> str:
        return f"{self.optimizer}, {self.rows} x {self.width}, {self.count} {self.kind}"

    def table(self) -> np.ndarray:
        return np.resize(normal(1009, self.width), (self.rows, self.width))

    def batches(self) -> np.ndarray:
        return _batches(self.kind, self.count, self.rows)

    def target(self) -> np.ndarray:
        return normal(self.width) + 10  # Keeps gradients off 0: Adam's first step is their sign.


TABLES = {
    "peers": [TrainingCase(name, 10**6) for name in OPTIMIZERS],
    "others": [
        TrainingCase("SGD", 10**6, kind="uniform"),
        TrainingCase("Adam", 10**6, kind="uniform"),
        TrainingCase("SGD", 10**6, count=256),
        TrainingCase("Adagrad", 10**6, count=256),
        TrainingCase("Adagrad", 200_000, 100, 4096),
        TrainingCase("SGD", 50_000, 512, 8192),
        TrainingCase("Adam", 50_000, 512, 8192),
        TrainingCase("Adagrad", 3000, 10),
    ],
}


@functools.cache
def _batches(kind: str, count: int, rows: int) -> np.ndarray:
    return draw_ids(kind, BATCHES * count, rows).reshape(BATCHES, count)


def loss(rows: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.sum((rows - target) ** 2)


def sparse_step(tx: Any, table: Any, state: Any, ids: Any, target: Any, **options: Any) -> Any:
    row_grads = jax.grad(loss)(jaxops.embedding_lookup(table, ids), target)
    return jaxops.update_rows(tx, table, state, ids, row_grads, **options)


def dense_step(tx: Any, table: Any, state: Any, ids: Any, target: Any) -> Any:
    updates, state = tx.update(
        jax.grad(lambda table: loss(table[ids], target))(table), state, table
    )
    return optax.apply_updates(table, updates), state


def in_jax(case: TrainingCase, step: Callable[..., Any]) -> Contender:
    tx = OPTIMIZERS[case.optimizer]
    step = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    table, target = jnp.array(case.table()), jnp.array(case.target())
    state, batches = tx.init(table), itertools.cycle(map(jnp.array, case.batches()))

    def run() -> jax.Array:
        nonlocal table, state
        table, state = jax.block_until_ready(step(table, state, next(batches), target))
        return table

    return run


def in_torch(case: TrainingCase) -> Contender:
    """The loss's gradient is written out, which is faster than autograd's."""
    table, target = torch.tensor(case.table()), torch.tensor(case.target())
    embed = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    optimizer = {
        "SGD": lambda p: torch.optim.SGD(p, RATE),
        "Adagrad": lambda p: torch.optim.Adagrad(p, 0.01, initial_accumulator_value=0.1, eps=0),
        "Adam": lambda p: torch.optim.SparseAdam(p, 0.01, eps=1e-12),
    }[case.optimizer](list(embed.parameters()))
    batches = itertools.cycle(torch.from_numpy(case.batches()).long())
    torch.sparse.check_sparse_tensor_invariants.disable()

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        rows = embed(next(batches))
        rows.backward((rows.detach() - target).mul_(2))
        optimizer.step()
        return table

    return run


def first_changes(case: TrainingCase, contender: Contender) -> np.ndarray:
    """What the first step adds to its rows. In later steps, dense and lazy Adam differ."""
    ids = np.unique(case.batches()[0]).astype(np.int64)
    return np.asarray(contender()[ids]) - case.table()[ids]


def against_peers(cases: list[TrainingCase], timer: Timer) -> None:
    columns = ["Dense optax", "PyTorch", "XLA path"]
    print_header("Their time over ours", ["Optimizer, table, ids", "Ours, ms", *columns])
    for case in cases:
        contenders = {
            "ours": in_jax(case, sparse_step),
            "Dense optax": in_jax(case, dense_step),
            "PyTorch": in_torch(case),
            "XLA path": in_jax(case, functools.partial(sparse_step, implementation="xla")),
        }
        check_agreement({name: first_changes(case, c) for name, c in contenders.items()}, 1e-3)
        times = timer(contenders, tolerance=None)
        print_row(case, times.milliseconds("ours"), *(times.ratio(c, "ours") for c in columns))


def growth(timer: Timer) -> None:
    columns = ["Ours, ms", "Over 1,000,000 rows", "PyTorch", "Peak MiB", "Dense optax's peak"]
    print_header("10,000,000 rows, which are 1221 MiB", ["Optimizer", *columns])
    for name in OPTIMIZERS:
        small, large = TrainingCase(name, 10**6), TrainingCase(name, 10**7)
        dense_peak = round(peak_mebibytes(in_jax(large, dense_step)))
        ours = in_jax(large, sparse_step)
        peak = round(peak_mebibytes(ours))
        others = {"small": in_jax(small, sparse_step), "PyTorch": in_torch(large)}
        times = timer({"ours": ours, **others}, tolerance=None)
        ratios = times.ratio("ours", "small"), times.ratio("PyTorch", "ours")
        print_row(name, times.milliseconds("ours"), *ratios, peak, dense_peak)
        del ours, others


def main() -> None:
    tables = {name: functools.partial(against_peers, cases) for name, cases in TABLES.items()}
    args = parse(__doc__, tables | {"growth": growth}, rounds=5, seconds=3)
    set_up()
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
