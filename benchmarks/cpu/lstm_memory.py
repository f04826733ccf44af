"""Measure the memory that the LSTM saves for its backward pass, and its peak memory, on Linux."""

import math
from typing import Any

import jax

import jaxops
from benchmarks.common.lstm import LSTMInputs, LSTMShape, flax_rnn, make_inputs, ours
from benchmarks.common.timing import print_header, print_row
from benchmarks.cpu.memory import peak_mebibytes, set_up

SHAPES = [LSTMShape(1000, 8, 32, 32), LSTMShape(128, 16, 128, 128), LSTMShape(64, 32, 512, 512)]


def saved_floats(inputs: LSTMInputs, **options: Any) -> int:
    """What the backward pass keeps, apart from the weights and x."""

    def pullback(weights: jaxops.LSTMWeights, x: jax.Array) -> Any:
        return jax.vjp(lambda *args: jaxops.lstm(*args, time_major=True, **options), weights, x)[1]

    def size(tree: Any) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

    args = inputs.weights, inputs.x
    return size(jax.eval_shape(pullback, *args)) - size(args)


def main() -> None:
    set_up()
    print_header(
        "Forward and backward: floats saved over T B H, and peak MiB",
        ["T, B, I, H", "Saved", "Saved, checkpointed", "Peak", "Peak, checkpointed", "Peak, Flax"],
    )
    for base in SHAPES:
        for shape in base, base._replace(steps=10 * base.steps):
            inputs, outputs = make_inputs(shape), shape.steps * shape.batch * shape.hidden
            variants = [{"implementation": "simd", "checkpoint_every": n} for n in (None, 8)]
            print_row(
                shape,
                *(saved_floats(inputs, **options) / outputs for options in variants),
                *(peak_mebibytes(ours(inputs, True, **options)) for options in variants),
                peak_mebibytes(flax_rnn(inputs, True)),
            )


if __name__ == "__main__":
    main()
