"""Benchmark `jaxops.recurrent` against `lax.scan` of the same cell."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

import jaxops
from benchmarks.common.cells import CELLS, Cell
from benchmarks.common.lstm import LSTMShape
from benchmarks.common.timing import Jitted, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.shapes import AWKWARD_SHAPES, SHAPES

Loop = Callable[..., Any]  # (cell, weights, carry, x) -> (carry, outputs), with time first.


def scan(cell: Cell, weights: Any, carry: Any, x: Any) -> Any:
    return lax.scan(jax.vmap(functools.partial(cell.step, weights)), carry, x)


def ours(cell: Cell, weights: Any, carry: Any, x: Any, **options: Any) -> Any:
    step = functools.partial(cell.step, weights)
    return jaxops.recurrent(step, carry, x, time_major=True, **options)


def built_in_lstm(_: Cell, w: Any, carry: Any, x: Any) -> Any:
    weights = jaxops.LSTMWeights(w["W"], w["U"], w["b"])
    return jaxops.lstm(weights, x, initial_carry=carry, time_major=True)


def make_inputs(cell: Cell, shape: LSTMShape) -> tuple:
    """The weights, the carry, x, and the outputs' cotangent."""
    (steps, batch, features, hidden), rng = shape, np.random.default_rng(0)
    # Small weights keep the recurrence from amplifying the contenders' rounding.
    weights = jax.tree.map(lambda w: w / 2, cell.random_weights(rng, features, hidden))
    carry = cell.random_carry(rng, (batch,), hidden)
    x = rng.standard_normal((steps, batch, features), np.float32)
    width = jax.tree.leaves(carry)[-1].shape[-1]
    return weights, carry, x, rng.standard_normal((steps, batch, width), np.float32)


def training_step(loop: Loop, cell: Cell) -> Callable[..., Any]:
    def both(weights: Any, carry: Any, x: Any, d_outputs: Any) -> Any:
        ys, pullback = jax.vjp(lambda w, x: loop(cell, w, carry, x)[1], weights, x)
        return ys, pullback(d_outputs)

    return both


def inference(loop: Loop, cell: Cell) -> Callable[..., Any]:
    return lambda weights, carry, x, _: loop(cell, weights, carry, x)[1]


def speed(
    names: Sequence[str],
    shapes: Sequence[LSTMShape],
    timer: Timer,
    *,
    work: Callable[[Loop, Cell], Callable[..., Any]],
    loop: Loop = ours,
) -> None:
    print_header("The time of lax.scan over ours", ["T, B, I, H", *names])
    for shape in shapes:
        ratios = []
        for name in names:
            cell = CELLS[name]
            args = make_inputs(cell, shape)
            contenders = {"scan": Jitted(work(scan, cell), *args)}
            contenders["ours"] = Jitted(work(loop, cell), *args)
            ratios.append(timer(contenders).ratio("scan", "ours"))
        print_row(shape, *ratios)


def plain_lstm(_: Sequence[str], shapes: Sequence[LSTMShape], timer: Timer) -> None:
    print_header("An LSTM as a plain function: its time over jaxops.lstm's", [*map(str, shapes)])
    cell, loops = CELLS["LSTM"], {"plain": ours, "built in": built_in_lstm}
    ratios = []
    for shape in shapes:
        args = make_inputs(cell, shape)
        contenders = {name: Jitted(training_step(f, cell), *args) for name, f in loops.items()}
        ratios.append(timer(contenders).ratio("plain", "built in"))
    print_row(*ratios)


def costs(names: Sequence[str], shapes: Sequence[LSTMShape], _: Timer) -> None:
    """On the third shape, or the last."""
    shape = shapes[:3][-1]
    print_header(
        f"At {shape}: floats saved for each of T B H, and seconds to trace and compile",
        ["Cell", "Saved", "By lax.scan", "Seconds", "For lax.scan", "Ratio"],
    )
    for name in names:
        cell = CELLS[name]
        args = make_inputs(cell, shape)
        saved = [
            _saved(loop, cell, *args[:3]) / (np.prod(shape) / shape[2]) for loop in (ours, scan)
        ]
        rounds = [[_compile_seconds(loop, cell, args) for loop in (ours, scan)] for _ in range(3)]
        seconds = np.median(rounds, axis=0)
        print_row(name, *saved, *seconds, seconds[0] / seconds[1])


def _saved(loop: Loop, cell: Cell, weights: Any, carry: Any, x: Any) -> int:
    """The floats that one more sequence of this length adds to the residuals, apart from x."""

    def count(x: Any) -> int:
        pullback = jax.eval_shape(
            lambda x: jax.vjp(functools.partial(loop, cell), weights, carry, x)[1], x
        )
        return sum(leaf.size for leaf in jax.tree.leaves(pullback)) - x.size

    return count(np.concatenate([x, x])) - count(x)


def _compile_seconds(loop: Loop, cell: Cell, args: tuple) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(training_step(loop, cell)).lower(*args).compile()
    return time.perf_counter() - start


def main() -> None:
    on_xla = functools.partial(ours, implementation="xla")
    tables = {
        "train": functools.partial(speed, work=training_step),
        "forward": functools.partial(speed, work=inference),
        "train_on_xla": functools.partial(speed, work=training_step, loop=on_xla),
        "forward_on_xla": functools.partial(speed, work=inference, loop=on_xla),
        "plain_lstm": plain_lstm,
        "costs": costs,
    }
    shape = {"nargs": 4, "type": int, "action": "append", "metavar": tuple("TBIH")}
    cell = {"choices": CELLS, "action": "append"}
    args = parse(__doc__, tables, rounds=7, shape=shape, cell=cell)
    shapes = [LSTMShape(*sizes) for sizes in args.shape] if args.shape else SHAPES + AWKWARD_SHAPES
    for table in args.tables:
        table(args.cell or list(CELLS), shapes, args.timer)


if __name__ == "__main__":
    main()
