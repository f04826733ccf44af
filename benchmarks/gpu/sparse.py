"""The sparse kernels' heats. The bytes count a dense row each time that an entry names it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.common.sparse import Bags, Product
from benchmarks.gpu.contenders import Lineup


class Heat(NamedTuple):
    op: Literal["CSR @ dense", "sampled", "bag", "bag with gradient", "scatter-add"]
    case: Any  # A `Product` for the first two, and else `Bags`.
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.op}, {self.case}, {self.dtype}"


HEATS = [
    Heat("CSR @ dense", Product(400_000, 10, 64)),
    Heat("CSR @ dense", Product(400_000, 10, 64, "skewed")),
    Heat("CSR @ dense", Product(100_000, 20, 300), "bfloat16"),
    Heat("CSR @ dense", Product(800_000, 5, 19)),
    Heat("CSR @ dense", Product(400_000, 10, 1)),
    Heat("sampled", Product(200_000, 10, 128)),
    Heat("bag", Bags(1_000_000, 32, 4096, 16)),
    Heat("bag", Bags(500_000, 128, 16_384, 50)),
    Heat("bag", Bags(500_000, 128, 16_384, 50, "Zipf"), "bfloat16"),
    Heat("bag with gradient", Bags(500_000, 128, 16_384, 50, "Zipf")),
    Heat("scatter-add", Bags(100_000, 128, 500_000, 1)),
    Heat("scatter-add", Bags(100_000, 128, 500_000, 1, "one")),
    Heat("scatter-add", Bags(100_000, 128, 500_000, 1), "bfloat16"),
    Heat("scatter-add", Bags(100_000, 128, 500_000, 1, "Zipf"), "bfloat16"),
]
REHEARSAL = Heat("bag", Bags(9, 8, 4, 3))


def lineup(heat: Heat) -> Lineup:
    if isinstance(heat.case, Product):
        return _sampled(heat) if heat.op == "sampled" else _product(heat)
    return _scatter_add(heat) if heat.op == "scatter-add" else _bag(heat)


def _product(heat: Heat) -> Lineup:
    size, (indices, offsets) = heat.case.size, _structure(heat.case)
    values, dense = _normal(heat, len(indices)), _normal(heat, size, heat.case.width)

    def function(implementation: Any, indices: Any, offsets: Any, values: Any, dense: Any) -> Any:
        matrix = jaxops.CSR(values, indices, offsets, (size, size))
        return jaxops.sparse_matmul(matrix, dense, implementation=implementation)

    def pytorch(indices: Any, offsets: Any, values: Any, dense: Any) -> Callable[[], Any]:
        import torch

        matrix = torch.sparse_csr_tensor(offsets, indices, values, (size, size))
        operand = dense[:, 0] if heat.case.width == 1 else dense  # Takes cuSPARSE's SpMV.
        return lambda: (matrix @ operand).view(size, -1)

    moved = _row_bytes(heat) * (len(indices) + size) + indices.nbytes + values.nbytes
    return Lineup(function, (indices, offsets, values, dense), moved, {}, {"PyTorch": pytorch})


def _sampled(heat: Heat) -> Lineup:
    size, (indices, offsets) = heat.case.size, _structure(heat.case)
    a = _normal(heat, size, heat.case.width)

    def function(implementation: Any, indices: Any, offsets: Any, a: Any, b: Any) -> Any:
        pattern = jaxops.CSR(None, indices, offsets, (size, size))
        return jaxops.sampled_matmul(a, b.T, pattern, implementation=implementation).data

    def pytorch(indices: Any, offsets: Any, a: Any, b: Any) -> Callable[[], Any]:
        import torch

        pattern = torch.sparse_csr_tensor(offsets, indices, a.new_zeros(len(indices)), (size, size))
        return lambda: torch.sparse.sampled_addmm(pattern, a, b.T, beta=0).values()

    moved = _row_bytes(heat) * (len(indices) + size) + 2 * indices.nbytes
    return Lineup(function, (indices, offsets, a, a[::-1]), moved, {}, {"PyTorch": pytorch})


def _bag(heat: Heat) -> Lineup:
    case, gradient = heat.case, heat.op == "bag with gradient"
    ids, table = jnp.asarray(case.ids()), _normal(heat, case.rows, case.width)

    def run(pool: Callable[[Any], Any], table: Any) -> Any:
        sums, pullback = jax.vjp(pool, table)
        return (sums, *pullback(sums)) if gradient else sums

    def function(implementation: Any, ids: Any, table: Any) -> Any:
        return run(lambda t: jaxops.embedding_bag(t, ids, implementation=implementation), table)

    def indexed(ids: Any, table: Any) -> Any:
        return run(lambda t: t[ids].sum(1), table)

    def pytorch(ids: Any, table: Any) -> Callable[[], Any]:
        import torch

        table, offsets = (
            table.requires_grad_(gradient),
            torch.arange(case.batch).to(ids) * case.length,
        )

        def call() -> Any:
            sums = torch.nn.functional.embedding_bag(ids.view(-1), table, offsets, mode="sum")
            return (sums.detach(), *torch.autograd.grad(sums, table, sums)) if gradient else sums

        return call

    moved = _row_bytes(heat) * (ids.size + case.batch) + ids.nbytes
    moved = 2 * moved + table.nbytes if gradient else moved
    return Lineup(function, (ids, table), moved, {"Plain JAX": indexed}, {"PyTorch": pytorch})


def _scatter_add(heat: Heat) -> Lineup:
    """Every contender copies the table."""
    case = heat.case
    ids, table = jnp.asarray(case.ids()[:, 0]), _normal(heat, case.rows, case.width)
    rows = _normal(heat, case.batch, case.width)
    if case.kind == "Zipf":  # The peers add in 16 bits, and would lose a long sum.
        rows = rows.at[200:].set(0)

    def function(implementation: Any, table: Any, ids: Any, rows: Any) -> Any:
        return jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation)

    return Lineup(
        function,
        (table, ids, rows),
        2 * table.nbytes + ids.nbytes + rows.nbytes,
        {"Plain JAX": lambda table, ids, rows: table.at[ids].add(rows)},
        {"PyTorch": lambda table, ids, rows: lambda: table.index_add(0, ids, rows)},
    )


def _structure(case: Product) -> tuple[jax.Array, jax.Array]:
    """Indices and offsets. The columns are sorted and unique, as PyTorch requires."""
    rows, columns = case.coordinates()
    places = np.sort(rows.astype(np.int64) * case.size + columns)
    rows, columns = np.divmod(places[np.diff(places, prepend=-1) != 0], case.size)
    offsets = np.searchsorted(rows, np.arange(case.size + 1))
    return jnp.asarray(columns, jnp.int32), jnp.asarray(offsets, jnp.int32)


def _normal(heat: Heat, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape), impl="rbg"), shape, heat.dtype)


def _row_bytes(heat: Heat) -> int:
    return heat.case.width * jnp.dtype(heat.dtype).itemsize
