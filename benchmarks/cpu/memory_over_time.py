"""Watch resident memory through a long run, on Linux."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops
from benchmarks.common.timing import print_header, print_row
from benchmarks.cpu.memory import mebibytes
from jaxops.nnx import LSTM, BatchFC, Embed, RowOptimizer

Call = Callable[[], Any]
ROWS, WIDTH = 10_000, 32
RNG = np.random.default_rng(0)


class Tagger(nnx.Module):
    """A stacked LSTM, then a separate dense layer for each time step."""

    def __init__(self, steps: int, rngs: nnx.Rngs) -> None:
        self.lstm = LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.1, rngs=rngs)
        self.head = BatchFC(steps, WIDTH, 10, slot_axis=1, rngs=rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        return self.head(self.lstm(x, seq_lengths=lengths)[1])


def training_steps(batch: int = 16, steps: int = 20) -> Call:
    """Each call trains on a new batch, with a row-sparse table and a dense model."""
    embed, model = Embed(ROWS, WIDTH, rngs=nnx.Rngs(0)), Tagger(steps, nnx.Rngs(1))
    dense = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    sparse = RowOptimizer(embed, optax.adam(1e-3))

    @nnx.jit
    def step(parts: Any, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        embed, model, dense, sparse = parts

        def loss(model: Tagger, rows: jax.Array) -> jax.Array:
            return jaxops.cross_entropy_with_logits(model(rows, lengths), ids % 10).mean()

        value, (grads, row_grads) = nnx.value_and_grad(loss, argnums=(0, 1))(model, embed(ids))
        dense.update(model, grads)
        sparse.update(embed, ids, row_grads)
        return value

    def call() -> jax.Array:
        ids, lengths = RNG.integers(ROWS, size=(batch, steps)), RNG.integers(steps + 1, size=batch)
        return step((embed, model, dense, sparse), ids, lengths)

    return call


def eager_calls() -> Call:
    """Each call runs an operation of every family outside `jit`, on the next of three shapes."""
    weights = jaxops.lstm_init(jax.random.key(0), WIDTH, WIDTH)
    table, tx = jnp.ones((ROWS, WIDTH)), optax.sgd(0.1)
    shapes = itertools.cycle([(1, 7), (16, 20), (33, 101)])

    def call() -> list[Any]:
        batch, steps = next(shapes)
        ids = RNG.integers(ROWS, size=(batch, steps))
        x = jaxops.embedding_lookup(table, ids)
        rows = np.arange(batch).repeat(steps)
        matrix = jaxops.CSR.from_coo(np.ones(ids.size), rows, ids.ravel(), shape=(batch, ROWS))
        return [
            jaxops.lstm(weights, x, seq_lengths=RNG.integers(steps + 1, size=batch)),
            jax.grad(lambda x: jaxops.stacked_lstm([(weights, weights)], x)[1].sum())(x),
            jaxops.batch_fc(x, jnp.ones((batch, WIDTH, 4)), activation="relu"),
            jaxops.top_k(x, 3),
            jaxops.reduce_max(x, axis=1),
            jaxops.apply(lambda a: a * a, x),
            jaxops.sequence_softmax(x.ravel(), [0, steps, x.size]),
            jaxops.embedding_bag(table, ids),
            jaxops.update_rows(tx, table, tx.init(table), ids, x),
            matrix @ table,
        ]

    return call


def watch(call: Call, count: int) -> list[float]:
    """Resident MiB after each fifth of the calls."""
    readings = []
    for _ in range(5):
        for _ in range(count // 5):
            jax.block_until_ready(call())
        readings.append(mebibytes())
    return readings


def main() -> None:
    print_header("Resident MiB", ["Run", *(f"After {n}%" for n in range(20, 101, 20))])
    for name, make, count in (
        ("training steps", training_steps, 10_000),
        ("rounds of ten eager calls", eager_calls, 1_000),
    ):
        print_row(f"{count:,} {name}", *(f"{size:.1f}" for size in watch(make(), count)))


if __name__ == "__main__":
    main()
