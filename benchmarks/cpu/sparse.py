"""Benchmark the sparse products and the table operations against JAX and PyTorch.

Each column is a contender's time over ours, so above 1 jaxops is faster.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import sparse as jax_sparse

import jaxops
from benchmarks.common.inputs import Bags, Product, draw_ids, normal, with_gradients
from benchmarks.common.timing import Contender, Jitted, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse

PRODUCT = "Size, per row, width, kind"
PRODUCTS = [
    Product(20_000, 20, 64),
    Product(20_000, 20, 64, "skewed"),
    Product(20_000, 20, 64, "hot"),
    Product(100_000, 5, 19),
    Product(2_000, 100, 300),
    Product(50_000, 10, 1),
]
BAG = "Table, ids, kind"
BAGS = [
    Bags(1_000_000, 32, 4096, 16),
    Bags(1_000_000, 32, 4096, 16, "Zipf"),
    Bags(100_000, 64, 2048, 50),
    Bags(30_000, 300, 256, 100, "Zipf"),
    Bags(10_000, 10, 16_384, 3),
]
COLUMNS = ["Ours, ms", "JAX", "PyTorch", "XLA path"]


def compare(
    timer: Timer, case: object, ours: Callable[[Any], Contender], *peers: Mapping[str, Contender]
) -> None:
    """Print a row. If a peer has several recipes, the fastest recipe counts."""
    groups = [*peers, {"xla": ours("xla")}]
    contenders = {"ours": ours(None)} | {name: c for group in groups for name, c in group.items()}
    times = timer(contenders)
    ratios = (min(times.ratio(name, "ours") for name in group) for group in groups)
    print_row(case, 1e3 * times.seconds("ours"), *ratios)


def torch_csr(a: Any, index_type: torch.dtype = torch.int32) -> torch.Tensor:
    structure = (torch.tensor(x, dtype=index_type) for x in (a.indptr, a.indices))
    return torch.sparse_csr_tensor(*structure, torch.tensor(a.data), a.shape)


def product_row(
    timer: Timer, case: Product, *, transposed: bool = False, gradients: bool = False
) -> None:
    a, x, g = case.matrix(), normal(case.size, case.width), normal(case.width, case.size).T.copy()

    def contender(multiply: Callable[..., Any]) -> Contender:
        args = a.indices, a.indptr, a.data, x
        return with_gradients(multiply, g, *args, fixed=2) if gradients else Jitted(multiply, *args)

    def ours(implementation: Any) -> Contender:
        def multiply(indices: Any, indptr: Any, data: Any, x: Any) -> Any:
            s = jaxops.CSR(data, indices, indptr, a.shape)
            return jaxops.sparse_matmul(s.T if transposed else s, x, implementation=implementation)

        return contender(multiply)

    def bcsr(indices: Any, indptr: Any, data: Any, x: Any) -> Any:
        s = jax_sparse.BCSR(
            (data, indices, indptr), shape=a.shape, indices_sorted=True, unique_indices=True
        )
        return (s.to_bcoo().T if transposed else s) @ x

    # With int32 indices, PyTorch's gradient is wrong once size x size does not fit them.
    index_type = torch.int64 if gradients and case.size**2 >= 2**31 else torch.int32
    s = torch_csr(a, index_type).requires_grad_(gradients)
    dense = torch.tensor(x, requires_grad=gradients)

    def pytorch(*reduce: str) -> Any:
        y = torch.sparse.mm(s.t() if transposed else s, dense, *reduce)
        if not gradients:
            return y
        d_s, d_dense = torch.autograd.grad(y, (s, dense), torch.from_numpy(g))
        return y.detach(), d_s.values(), d_dense

    recipes = {"mm": pytorch}
    if not transposed:
        recipes["mm with a reduction"] = functools.partial(pytorch, "sum")
    if gradients and case.size > 20_000:  # The gradient of "mm" builds size x size floats.
        del recipes["mm"]
    compare(timer, case, ours, {"BCSR": contender(bcsr)}, recipes)


def product(timer: Timer, **options: bool) -> None:
    print_header(", ".join(["CSR times dense", *options]), [PRODUCT, *COLUMNS])
    for case in PRODUCTS:
        product_row(timer, case, **options)


def sampled_row(timer: Timer, case: Product) -> None:
    a, x, y = case.matrix(), normal(case.size, case.width), normal(case.width, case.size).T.copy()
    pattern, where = jaxops.CSR.from_scipy(a), np.stack(a.tocoo().coords, 1)

    def ours(implementation: Any) -> Contender:
        sample = functools.partial(jaxops.sampled_matmul, implementation=implementation)
        return Jitted(lambda x, y, pattern: sample(x, y.T, pattern).data, x, y, pattern)

    def bcoo(x: Any, y: Any, where: Any) -> Any:
        return jax_sparse.bcoo_dot_general_sampled(
            x, y.T, where, dimension_numbers=(((1,), (0,)), ((), ()))
        )

    def gathered(x: Any, y: Any, where: Any) -> Any:
        return (x[where[:, 0]] * y[where[:, 1]]).sum(1)

    args = torch_csr(a), torch.tensor(x), torch.tensor(y).T
    compare(
        timer,
        case,
        ours,
        {"BCOO": Jitted(bcoo, x, y, where)},
        {"PyTorch": lambda: torch.sparse.sampled_addmm(*args, beta=0).values()},
        {"gathered": Jitted(gathered, x, y, where)},
    )


def sampled(timer: Timer) -> None:
    print_header("Sampled product", [PRODUCT, *COLUMNS[:-1], "Two gathers", COLUMNS[-1]])
    for case in PRODUCTS:
        sampled_row(timer, case)


def bag_row(timer: Timer, case: Bags, *, gradients: bool) -> None:
    table, ids, g = normal(case.rows, case.width), case.ids(), normal(case.batch, case.width)

    def contender(pool: Callable[..., Any]) -> Contender:
        return (
            with_gradients(pool, g, ids, table, fixed=1) if gradients else Jitted(pool, ids, table)
        )

    def ours(implementation: Any) -> Contender:
        return contender(
            lambda ids, table: jaxops.embedding_bag(table, ids, implementation=implementation)
        )

    weight, bags = torch.tensor(table, requires_grad=gradients), torch.tensor(ids)

    def pytorch() -> Any:
        y = torch.nn.functional.embedding_bag(bags, weight, mode="sum")
        return (
            (y.detach(), *torch.autograd.grad(y, weight, torch.from_numpy(g))) if gradients else y
        )

    compare(
        timer,
        case,
        ours,
        {"JAX": contender(lambda ids, table: table[ids].sum(1))},
        {"PyTorch": pytorch},
    )


def bag(timer: Timer) -> None:
    for gradients in False, True:
        print_header("embedding_bag" + ", with the table's gradient" * gradients, [BAG, *COLUMNS])
        for case in BAGS:
            bag_row(timer, case, gradients=gradients)


def in_place(update: Callable[..., Any], table: Any, *args: Any) -> Contender:
    """A contender that keeps updating one donated table."""
    update = jax.jit(update, donate_argnums=0)
    table, args = jax.device_put((jnp.array(table), args))

    def step() -> Any:
        nonlocal table
        table = update(table, *args)
        return table.block_until_ready()

    return step


def scatter(timer: Timer) -> None:
    paths = "simd", "xla"
    print_header(
        "Scatter-add of 65,536 rows into a donated table, and the time over that for uniform ids",
        ["Table, type, ids", "Ours, ms", "`.at[].add`", *(f'"{n}", over uniform' for n in paths)],
    )
    recipes = {
        "ours": jaxops.embedding_scatter_add,
        "JAX": lambda table, ids, rows: table.at[ids].add(rows),
        **{n: functools.partial(jaxops.embedding_scatter_add, implementation=n) for n in paths},
    }
    kinds = "uniform", "Zipf", "one"
    for size, width, dtype in (
        (1_000_000, 32, "float32"),
        (1_000_000, 32, "bfloat16"),
        (1000, 100, "float32"),
    ):
        # Sums of a few ones are exact in any order, so even 16-bit recipes can be compared.
        table, rows = np.zeros((size, width), dtype), np.zeros((65_536, width), dtype)
        rows[:200] = 1
        contenders = {}
        for kind in kinds:
            ids = draw_ids(kind, len(rows), size)
            found = {f"{kind} {name}": in_place(f, table, ids, rows) for name, f in recipes.items()}
            check_agreement({name: contender() for name, contender in found.items()})
            contenders |= found
        times = timer(contenders, tolerance=None)
        for kind in kinds:
            print_row(
                f"{size} x {width}, {dtype}, {kind}",
                1e3 * times.seconds(f"{kind} ours"),
                times.ratio(f"{kind} JAX", f"{kind} ours"),
                *(times.ratio(f"{kind} {name}", f"uniform {name}") for name in paths),
            )


def lookup_row(timer: Timer, case: Bags, dtype: str) -> None:
    table, ids = normal(case.rows, case.width).astype(dtype), case.ids()
    g = np.zeros((*ids.shape, case.width), dtype)
    g[0] = 1  # As in `scatter`.
    recipes = {
        "ours": lambda ids, table: jaxops.embedding_lookup(table, ids),
        "JAX": lambda ids, table: jnp.take(table, ids, 0),
    }
    ratios = []
    for contenders in (
        {name: Jitted(f, ids, table) for name, f in recipes.items()},
        {name: with_gradients(f, g, ids, table, fixed=1) for name, f in recipes.items()},
    ):
        ratios.append(timer(contenders).ratio("JAX", "ours"))
    print_row(f"{case}, {dtype}", *ratios)


def lookup(timer: Timer) -> None:
    print_header(
        "embedding_lookup against `jnp.take`", [f"{BAG}, type", "Forward", "With the gradient"]
    )
    for case in BAGS[1], BAGS[3], BAGS[4]:
        for dtype in "float32", "bfloat16":
            lookup_row(timer, case, dtype)


def main() -> None:
    tables = {table.__name__: table for table in (product, sampled, bag, scatter, lookup)}
    tables |= {n: functools.partial(product, **{n: True}) for n in ("gradients", "transposed")}
    args = parse(__doc__, tables, rounds=7)
    warnings.filterwarnings("ignore", "Sparse")  # PyTorch's notice that its CSR is in beta.
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
