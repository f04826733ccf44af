"""Benchmark the reductions, `batch_fc`, `aggregate` and the tensor operations against `jnp`.

Each figure is the time of the `jnp` line over that of jaxops, so above 1 jaxops is faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.common.inputs import normal
from benchmarks.common.timing import Jitted, print_header, print_row
from benchmarks.cpu.command import Timer, parse

Operation = Callable[..., Any]

MATRICES = {"square": (2000, 2000), "tall": (250_000, 16), "wide": (16, 250_000)}
LAYERS = {"square": (8, 256, 256, 256), "tall": (16, 8192, 16, 16), "wide": (8, 16, 1024, 512)}


def speedup(timer: Timer, ours: Operation, plain: Operation, *args: Any) -> float:
    return timer({"jnp": Jitted(plain, *args), "jaxops": Jitted(ours, *args)}).ratio(
        "jnp", "jaxops"
    )


def with_gradient(function: Operation) -> Operation:
    """The result and the gradients, with the result itself as the cotangent."""

    def both(*args: Array) -> Any:
        result, pullback = jax.vjp(function, *args)
        return result, pullback(result)

    return both


def along_each_axis(
    timer: Timer, title: str, rows: dict[str, tuple[Operation, Operation, Any]]
) -> None:
    cases = [(name, axis) for name in MATRICES for axis in (0, 1)]
    print_header(title, ["", *(f"{name}, axis {axis}" for name, axis in cases)])
    for label, (ours, plain, dtype) in rows.items():
        ratios = []
        for name, axis in cases:
            pair = [functools.partial(function, axis=axis) for function in (ours, plain)]
            pair = map(with_gradient, pair) if "gradient" in label else pair
            ratios.append(speedup(timer, *pair, normal(*MATRICES[name], dtype=dtype)))
        print_row(label, *ratios)


def reductions(timer: Timer) -> None:
    rows = {
        "`reduce_sum`": (jaxops.reduce_sum, jnp.sum, jnp.float32),
        "`reduce_max`": (jaxops.reduce_max, jnp.max, jnp.float32),
        "`reduce_min`, bfloat16": (jaxops.reduce_min, jnp.min, jnp.bfloat16),
        "`reduce_max` with gradient": (jaxops.reduce_max, jnp.max, jnp.float32),
    }
    along_each_axis(timer, "Reductions", rows)


def aggregates(timer: Timer) -> None:
    def distance(a: Array, b: Array) -> Array:
        return (a - jnp.tanh(b)) ** 2

    def ours(x: Array, axis: int, reduce: Any) -> Array:
        return jaxops.aggregate(distance, x, x[0], axis=axis, reduce=reduce)

    def plain(x: Array, axis: int, reduce: str) -> Array:
        return getattr(jnp, reduce)(distance(x, x[0]), axis)

    def row(reduce: str) -> tuple[Operation, Operation, Any]:
        return *(functools.partial(f, reduce=reduce) for f in (ours, plain)), jnp.float32

    rows = {
        "`aggregate`, sum": row("sum"),
        "`aggregate`, max": row("max"),
        "`aggregate`, sum with gradient": row("sum"),
    }
    along_each_axis(timer, "A function of a matrix and one row, reduced", rows)


def plain_batch_fc(x: Array, w: Array, b: Array, slot_axis: int = 0) -> Array:
    if slot_axis == 0:
        return jnp.einsum("sni,sio->sno", x, w) + b[:, None]
    return jnp.einsum("nsi,sio->nso", x, w) + b


def layers(timer: Timer) -> None:
    print_header("`batch_fc`", ["", *LAYERS])
    for slot_axis in (0, 1):
        pair = [
            functools.partial(f, slot_axis=slot_axis) for f in (jaxops.batch_fc, plain_batch_fc)
        ]
        for suffix, functions in [("", pair), (" with gradient", list(map(with_gradient, pair)))]:
            ratios = []
            for s, n, i, o in LAYERS.values():
                args = normal(s, n, i).swapaxes(0, slot_axis), normal(s, i, o), normal(s, o)
                ratios.append(speedup(timer, *functions, *args))
            print_row(f"`slot_axis={slot_axis}`{suffix}", *ratios)


def blend(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


TENSOR_OPS = {
    "`apply`": (functools.partial(jaxops.apply, blend), blend),
    "`add_n`": (lambda *xs: jaxops.add_n(xs), lambda a, b, c: a + b + c),
    "`concat`": (lambda *xs: jaxops.concat(xs, 1), lambda *xs: jnp.concatenate(xs, 1)),
    "`fill_any_like`": (
        lambda x, *_: jaxops.fill_any_like(x, 2),
        lambda x, *_: jnp.full_like(x, 2),
    ),
}


def tensors(timer: Timer) -> None:
    print_header("Operations on three matrices", ["", *MATRICES])
    for label, pair in TENSOR_OPS.items():
        matrices = (normal(3, *shape) for shape in MATRICES.values())
        print_row(label, *(speedup(timer, *pair, *xs) for xs in matrices))


def eager(timer: Timer) -> None:
    matrices = tuple(normal(3, 8, 8))
    calls = {
        "`reduce_sum`": (jaxops.reduce_sum, jnp.sum, matrices[:1]),
        "`reduce_max`": (jaxops.reduce_max, jnp.max, matrices[:1]),
        "`batch_fc`": (jaxops.batch_fc, plain_batch_fc, (*normal(2, 8, 8, 8), normal(8, 8))),
        **{label: (*pair, matrices) for label, pair in TENSOR_OPS.items()},
    }
    print_header("Microseconds for an eager call on tiny arrays", ["", "jaxops", "jnp"])
    for label, (ours, plain, arrays) in calls.items():
        args = jax.device_put(arrays)
        contenders = {
            name: lambda function=function, args=args: function(*args).block_until_ready()
            for name, function in [("jaxops", ours), ("jnp", plain)]
        }
        times = timer(contenders)
        print_row(label, *(1e6 * times.seconds(name) for name in contenders))


def main() -> None:
    args = parse(__doc__, [reductions, aggregates, layers, tensors, eager], rounds=11)
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()
