"""Measure the LSTM's memory on a CPU. Run `python -m benchmarks.cpu.lstm_memory` on Linux."""

import math
from typing import Any

import jax

import jaxops
from benchmarks.common.lstm import Problem, Shape, flax_rnn, make_problem, ours
from benchmarks.common.timing import print_header, print_row
from benchmarks.cpu.resident import peak_mebibytes, set_up

SHAPES = [Shape(1000, 8, 32, 32), Shape(128, 16, 128, 128), Shape(64, 32, 512, 512)]


def saved_floats(problem: Problem, **options: Any) -> int:
    """What the backward pass keeps, apart from the weights and x."""

    def pullback(weights: jaxops.LSTMWeights, x: jax.Array) -> Any:
        return jax.vjp(lambda *args: jaxops.lstm(*args, time_major=True, **options), weights, x)[1]

    def size(tree: Any) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

    inputs = problem.weights, problem.x
    return size(jax.eval_shape(pullback, *inputs)) - size(inputs)


def main() -> None:
    set_up()
    print_header(
        "Forward and backward: floats saved over T B H, and peak MiB",
        ["T, B, I, H", "Saved", "Saved, checkpointed", "Peak", "Peak, checkpointed", "Peak, Flax"],
    )
    for base in SHAPES:
        for shape in base, base._replace(steps=10 * base.steps):
            problem, outputs = make_problem(shape), shape.steps * shape.batch * shape.hidden
            variants = [{"implementation": "simd", "checkpoint_every": n} for n in (None, 8)]
            print_row(
                shape,
                *(saved_floats(problem, **options) / outputs for options in variants),
                *(peak_mebibytes(ours(problem, True, **options)) for options in variants),
                peak_mebibytes(flax_rnn(problem, True)),
            )


if __name__ == "__main__":
    main()
