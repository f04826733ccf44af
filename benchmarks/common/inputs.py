"""Random arrays, ids and sparse matrices, and a contender that also takes gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from benchmarks.common.timing import Contender, Jitted


def draw_ids(kind: str, count: int, limit: int) -> np.ndarray:
    """Ids that are "uniform", "Zipf" (the hot ones are spread over the table), or all "one"."""
    random = np.random.default_rng(0)
    if kind == "Zipf":
        odds = 1 / np.arange(1, limit + 1)
        ids = random.choice(random.permutation(limit), count, p=odds / odds.sum())
    else:
        ids = np.full(count, limit // 3) if kind == "one" else random.integers(limit, size=count)
    return ids.astype(np.int32)


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype, copy=False)


def with_gradients(
    function: Callable[..., Any], cotangent: Any, *args: Any, fixed: int = 0
) -> Contender:
    """The result, and the gradients of all but the first `fixed` arguments."""

    def both(cotangent: Any, *args: Any) -> Any:
        result, pullback = jax.vjp(functools.partial(function, *args[:fixed]), *args[fixed:])
        return result, *pullback(cotangent)

    return Jitted(both, cotangent, *args)


class Product(NamedTuple):
    """A square sparse matrix, and the width of the dense side."""

    size: int
    per_row: int
    width: int
    kind: str = "uniform"  # Or "skewed" row lengths, or "hot" columns.

    def __str__(self) -> str:
        return f"{self.size}, {self.per_row}, {self.width}, {self.kind}"

    def matrix(self) -> Any:
        """PyTorch requires sorted, unique columns, so duplicate entries are merged."""
        rows, cols = self.coordinates()
        return scipy.sparse.csr_array((normal(len(rows)), (rows, cols)), (self.size, self.size))

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        count = self.size * self.per_row
        rows = np.repeat(np.arange(self.size, dtype=np.int32), self.per_row)
        if self.kind == "skewed":
            rows = draw_ids("Zipf", count, self.size)
        cols = draw_ids("Zipf" if self.kind == "hot" else "uniform", count, self.size)
        return rows, np.random.default_rng(1).permutation(cols)


class Bags(NamedTuple):
    """A table, and a batch of bags of one length."""

    rows: int
    width: int
    batch: int
    length: int
    kind: str = "uniform"  # Of ids, as in `draw_ids`.

    def __str__(self) -> str:
        return f"{self.rows} x {self.width}, {self.batch} x {self.length}, {self.kind}"

    def ids(self) -> np.ndarray:
        return draw_ids(self.kind, self.batch * self.length, self.rows).reshape(self.batch, -1)
