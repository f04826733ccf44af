"""Benchmark attention on a graph: `sampled_matmul`, `softmax` and `sparse_matmul` for each head.

Each column of ratios is a contender's time over that of `vmap`, so above 1 `vmap` is faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.common.inputs import Product, normal, with_gradients
from benchmarks.common.timing import Contender, Jitted, print_header, print_row
from benchmarks.cpu.command import parse

GRAPHS = [(Product(2_000, 10, 8), 8), (Product(20_000, 20, 16), 8), (Product(20_000, 20, 64), 3)]


def attend(graph: Any, q: Any, k: Any, v: Any, *, implementation: Any) -> Any:
    options = {"implementation": implementation}
    scores = jaxops.sampled_matmul(q / q.shape[1] ** 0.5, k.T, graph, **options)
    return jaxops.sparse_matmul(jaxops.softmax(scores, **options), v, **options)


def mapped(head: Callable[..., Any], graph: Any, *qkv: Any) -> Any:
    return jax.vmap(functools.partial(head, graph))(*qkv)


def looped(head: Callable[..., Any], graph: Any, *qkv: Any) -> Any:
    return jnp.stack([head(graph, *one) for one in zip(*qkv, strict=True)])


def by_segments(edges: Any, q: Any, k: Any, v: Any) -> Any:
    """Plain JAX, given each edge's two ends."""
    rows, cols = edges
    segments = {"segment_ids": rows, "num_segments": len(q), "indices_are_sorted": True}
    scores = (q[rows] * k[cols]).sum(1) / q.shape[1] ** 0.5
    weights = jnp.exp(scores - jax.ops.segment_max(jax.lax.stop_gradient(scores), **segments)[rows])
    weights /= jax.ops.segment_sum(weights, **segments)[rows]
    return jax.ops.segment_sum(weights[:, None] * v[cols], **segments)


def row(args: Any, case: Product, heads: int, *, gradients: bool) -> None:
    a = case.matrix()
    g, *qkv = normal(4, heads, case.size, case.width)
    head = functools.partial(attend, implementation=args.implementation)

    def contender(over_heads: Callable[..., Any], head: Any, graph: Any) -> Contender:
        run = functools.partial(over_heads, head)
        return (
            with_gradients(run, g, graph, *qkv, fixed=1) if gradients else Jitted(run, graph, *qkv)
        )

    contenders = {}
    for factor in 1, 8:
        graph = getattr(jaxops, args.format).from_scipy(a, capacity=factor * a.nnz)
        for over_heads in mapped, looped:
            contenders[f"{over_heads.__name__} {factor}"] = contender(over_heads, head, graph)
    times = args.timer(contenders)
    # Apart, since JAX frees so much memory that whatever runs next may stall on page faults.
    plain = contender(mapped, by_segments, a.tocoo().coords)
    with_jax = args.timer({"mapped 1": contenders["mapped 1"], "JAX": plain})
    print_row(
        f"{case.size}, {case.per_row}, {heads} x {case.width}",
        "Gradients" if gradients else "Forward",
        1e3 * times.seconds("mapped 1"),
        times.ratio("looped 1", "mapped 1"),
        with_jax.ratio("JAX", "mapped 1"),
        1e3 * times.seconds("mapped 8"),
        times.ratio("looped 8", "mapped 8"),
    )


def main() -> None:
    args = parse(
        __doc__,
        rounds=5,
        seconds=1,
        format={"choices": ("CSR", "CSC"), "default": "CSR"},
        implementation={"choices": ("simd", "xla")},
    )
    columns = "`vmap`, ms", "Loop", "JAX", "At 8 x the capacity, ms", "Loop, at 8 x"
    print_header("Graph attention", ["Nodes, edges each, heads", "Pass", *columns])
    for case, heads in GRAPHS:
        for gradients in False, True:
            row(args, case, heads, gradients=gradients)


if __name__ == "__main__":
    main()
