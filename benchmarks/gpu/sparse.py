"""The sparse kernels on a GPU. A dense row's bytes count once for each entry that reads it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.common.inputs import Bags, Product
from benchmarks.gpu.contenders import Contenders


class SparseCase(NamedTuple):
    op: Literal["CSR @ dense", "sampled", "bag", "bag with gradient", "scatter-add"]
    sizes: Any  # A `Product` for "CSR @ dense" and "sampled", and otherwise `Bags`.
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.op}, {self.sizes}, {self.dtype}"


CASES = [
    SparseCase("CSR @ dense", Product(400_000, 10, 64)),
    SparseCase("CSR @ dense", Product(400_000, 10, 64, "skewed")),
    SparseCase("CSR @ dense", Product(100_000, 20, 300), "bfloat16"),
    SparseCase("CSR @ dense", Product(800_000, 5, 19)),
    SparseCase("CSR @ dense", Product(400_000, 10, 1)),
    SparseCase("sampled", Product(200_000, 10, 128)),
    SparseCase("bag", Bags(1_000_000, 32, 4096, 16)),
    SparseCase("bag", Bags(500_000, 128, 16_384, 50)),
    SparseCase("bag", Bags(500_000, 128, 16_384, 50, "Zipf"), "bfloat16"),
    SparseCase("bag with gradient", Bags(500_000, 128, 16_384, 50, "Zipf")),
    SparseCase("scatter-add", Bags(100_000, 128, 500_000, 1)),
    SparseCase("scatter-add", Bags(100_000, 128, 500_000, 1, "one")),
    SparseCase("scatter-add", Bags(100_000, 128, 500_000, 1), "bfloat16"),
    SparseCase("scatter-add", Bags(100_000, 128, 500_000, 1, "Zipf"), "bfloat16"),
]
SMOKE_TEST = SparseCase("bag", Bags(9, 8, 4, 3))


def contenders(case: SparseCase) -> Contenders:
    if isinstance(case.sizes, Product):
        return _sampled(case) if case.op == "sampled" else _product(case)
    return _scatter_add(case) if case.op == "scatter-add" else _bag(case)


def _product(case: SparseCase) -> Contenders:
    size, (indices, offsets) = case.sizes.size, _structure(case.sizes)
    values, dense = _normal(case, len(indices)), _normal(case, size, case.sizes.width)

    def function(implementation: Any, indices: Any, offsets: Any, values: Any, dense: Any) -> Any:
        matrix = jaxops.CSR(values, indices, offsets, (size, size))
        return jaxops.sparse_matmul(matrix, dense, implementation=implementation)

    def pytorch(indices: Any, offsets: Any, values: Any, dense: Any) -> Callable[[], Any]:
        import torch

        matrix = torch.sparse_csr_tensor(offsets, indices, values, (size, size))
        operand = dense[:, 0] if case.sizes.width == 1 else dense  # Takes cuSPARSE's SpMV.
        return lambda: (matrix @ operand).view(size, -1)

    moved = _row_bytes(case) * (len(indices) + size) + indices.nbytes + values.nbytes
    return Contenders(function, (indices, offsets, values, dense), moved, {}, {"PyTorch": pytorch})


def _sampled(case: SparseCase) -> Contenders:
    size, (indices, offsets) = case.sizes.size, _structure(case.sizes)
    a = _normal(case, size, case.sizes.width)

    def function(implementation: Any, indices: Any, offsets: Any, a: Any, b: Any) -> Any:
        pattern = jaxops.CSR(None, indices, offsets, (size, size))
        return jaxops.sampled_matmul(a, b.T, pattern, implementation=implementation).data

    def pytorch(indices: Any, offsets: Any, a: Any, b: Any) -> Callable[[], Any]:
        import torch

        pattern = torch.sparse_csr_tensor(offsets, indices, a.new_zeros(len(indices)), (size, size))
        return lambda: torch.sparse.sampled_addmm(pattern, a, b.T, beta=0).values()

    moved = _row_bytes(case) * (len(indices) + size) + 2 * indices.nbytes
    return Contenders(function, (indices, offsets, a, a[::-1]), moved, {}, {"PyTorch": pytorch})


def _bag(case: SparseCase) -> Contenders:
    sizes, gradient = case.sizes, case.op == "bag with gradient"
    ids, table = jnp.asarray(sizes.ids()), _normal(case, sizes.rows, sizes.width)

    def run(pool: Callable[[Any], Any], table: Any) -> Any:
        sums, pullback = jax.vjp(pool, table)
        return (sums, *pullback(sums)) if gradient else sums

    def function(implementation: Any, ids: Any, table: Any) -> Any:
        return run(lambda t: jaxops.embedding_bag(t, ids, implementation=implementation), table)

    def indexed(ids: Any, table: Any) -> Any:
        return run(lambda t: t[ids].sum(1), table)

    def pytorch(ids: Any, table: Any) -> Callable[[], Any]:
        import torch

        table.requires_grad_(gradient)
        offsets = torch.arange(sizes.batch).to(ids) * sizes.length

        def call() -> Any:
            sums = torch.nn.functional.embedding_bag(ids.view(-1), table, offsets, mode="sum")
            return (sums.detach(), *torch.autograd.grad(sums, table, sums)) if gradient else sums

        return call

    moved = _row_bytes(case) * (ids.size + sizes.batch) + ids.nbytes
    moved = 2 * moved + table.nbytes if gradient else moved
    return Contenders(function, (ids, table), moved, {"Plain JAX": indexed}, {"PyTorch": pytorch})


def _scatter_add(case: SparseCase) -> Contenders:
    """Every contender copies the table."""
    sizes = case.sizes
    ids, table = jnp.asarray(sizes.ids()[:, 0]), _normal(case, sizes.rows, sizes.width)
    rows = _normal(case, sizes.batch, sizes.width)
    if sizes.kind == "Zipf":  # The peers add in 16 bits, and would lose a long sum.
        rows = rows.at[200:].set(0)

    def function(implementation: Any, table: Any, ids: Any, rows: Any) -> Any:
        return jaxops.embedding_scatter_add(table, ids, rows, implementation=implementation)

    return Contenders(
        function,
        (table, ids, rows),
        2 * table.nbytes + ids.nbytes + rows.nbytes,
        {"Plain JAX": lambda table, ids, rows: table.at[ids].add(rows)},
        {"PyTorch": lambda table, ids, rows: lambda: table.index_add(0, ids, rows)},
    )


def _structure(sizes: Product) -> tuple[jax.Array, jax.Array]:
    """Indices and offsets. The columns are sorted and unique, as PyTorch requires."""
    rows, columns = sizes.coordinates()
    places = np.sort(rows.astype(np.int64) * sizes.size + columns)
    rows, columns = np.divmod(places[np.diff(places, prepend=-1) != 0], sizes.size)
    offsets = np.searchsorted(rows, np.arange(sizes.size + 1))
    return jnp.asarray(columns, jnp.int32), jnp.asarray(offsets, jnp.int32)


def _normal(case: SparseCase, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape), impl="rbg"), shape, case.dtype)


def _row_bytes(case: SparseCase) -> int:
    return case.sizes.width * jnp.dtype(case.dtype).itemsize
