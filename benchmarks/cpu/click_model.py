"""Time a Linen click model's training step with `row_sparse`, against hand-written glue and optax.

The tables train with Adagrad and the rest with Adam. The glue looks the rows up outside the model,
hands them in by `nn.intercept_methods`, and calls `update_rows` for each table. For a bag it writes
out a gradient for each entry.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks.common.inputs import draw_ids, normal
from benchmarks.common.timing import Contender, check_agreement, print_header, print_row
from benchmarks.cpu.command import parse

BATCHES = 8  # Steps cycle through them, so that no step finds its rows in the cache.
TABLES, REST = optax.adagrad(0.05), optax.adam(1e-3)


class Case(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    length: int = 0  # Of a weighted bag, or 0 for one look-up.

    def __str__(self) -> str:
        ids = f"{self.batch} bags of {self.length}" if self.length else f"{self.batch} ids"
        return f"{self.tables} x {self.rows} x {self.width}, {ids}"


CASES = [
    Case(26, 80_000, 16, 4096),
    Case(26, 80_000, 16, 256),
    Case(2, 1_000_000, 16, 4096, 50),
    Case(1, 500_000, 128, 1024, 100),
]


class Model(nn.Module):
    case: Case

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        slots = []
        for i, column in enumerate(ids):
            embed = jaxops.linen.Embed(self.case.rows, self.case.width, name=f"table{i}")
            slots.append(
                embed.bag(column, weights=decay(column)) if self.case.length else embed(column)
            )
        x = jnp.concatenate(slots, axis=1)
        for features in 128, 64:
            x = nn.relu(nn.Dense(features)(x))
        return nn.Dense(1)(x)[:, 0]


def decay(ids: jax.Array) -> jax.Array:
    return jnp.broadcast_to(0.98 ** jnp.arange(ids.shape[-1]), ids.shape)


def loss(model: Model, params: Any, ids: jax.Array, clicks: jax.Array) -> jax.Array:
    logits: Any = model.apply({"params": params}, ids)
    return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()


def with_optax(tx: Any, wrap: Callable[..., Any], model: Model) -> tuple[Any, Any]:
    def step(params: Any, state: Any, *batch: jax.Array) -> Any:
        value, grads = wrap(jax.value_and_grad(functools.partial(loss, model)))(params, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return tx.init, step


def with_glue(model: Model) -> tuple[Any, Any]:
    names = [f"table{i}" for i in range(model.case.tables)]

    def split(params: Any) -> tuple[list[jax.Array], Any]:
        rest = {name: x for name, x in params.items() if name not in names}
        return [params[name]["embedding"] for name in names], rest

    def init(params: Any) -> Any:
        tables, rest = split(params)
        return [TABLES.init(table) for table in tables], REST.init(rest)

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        if model.case.length:
            return jaxops.embedding_bag(table, ids, weights=decay(ids))
        return jaxops.embedding_lookup(table, ids)

    def step(params: Any, state: Any, ids: jax.Array, clicks: jax.Array) -> Any:
        def of_rows(rows: list[jax.Array], rest: Any) -> jax.Array:
            def hand_in(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
                if context.module.name in names and context.method_name in ("__call__", "bag"):
                    return rows[names.index(context.module.name)]
                return method(*args, **kwargs)

            with nn.intercept_methods(hand_in):
                return loss(model, params | rest, ids, clicks)

        tables, rest = split(params)
        value, (row_grads, grads) = jax.value_and_grad(of_rows, (0, 1))(
            [*map(read, tables, ids)], rest
        )
        updates, rest_state = REST.update(grads, state[1], rest)
        new: Any = optax.apply_updates(rest, updates)
        states = []
        for name, table, old, column, rows in zip(
            names, tables, state[0], ids, row_grads, strict=True
        ):
            entries = decay(column)[..., None] * rows[:, None] if model.case.length else rows
            table, table_state = jaxops.update_rows(TABLES, table, old, column, entries)
            new[name] = {"embedding": table}
            states.append(table_state)
        return new, (states, rest_state), value

    return init, step


def contender(model: Model, init: Any, step: Any) -> tuple[Contender, float]:
    """A step that returns its loss, and the MiB of its temporaries."""
    case = model.case
    shape = BATCHES, case.tables, case.batch, *[case.length] * bool(case.length)
    all_ids = [*map(jnp.array, draw_ids("Zipf", int(np.prod(shape)), case.rows).reshape(shape))]
    clicks, batches = jnp.array(normal(case.batch) > 0, jnp.float32), itertools.cycle(all_ids)
    shapes = jax.eval_shape(model.init, jax.random.key(0), all_ids[0])["params"]
    params = jax.tree.map(lambda x: jnp.array(np.resize(normal(1009) / 10, x.shape)), shapes)
    state = init(params)
    step = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, all_ids[0], clicks).compile()

    def run() -> jax.Array:
        nonlocal params, state
        params, state, value = jax.block_until_ready(step(params, state, next(batches), clicks))
        return value

    return run, step.memory_analysis().temp_size_in_bytes / 2**20


def labels(params: Any) -> Any:
    return {name: "tables" if name.startswith("table") else "rest" for name in params}


def main() -> None:
    case_option = {"type": int, "nargs": "+", "default": range(len(CASES)), "help": "which rows"}
    args = parse(__doc__, rounds=7, seconds=3, cases=case_option)
    columns = ["Ours, ms", "Glue", "Dense optax", "Ours, MiB", "Glue, MiB"]
    print_header("Their time over ours, and temporaries", ["Tables, each one's ids", *columns])
    for case in (CASES[i] for i in args.cases):
        model, sparse = Model(case), jaxops.table_optimizer(TABLES, rest=REST)
        dense = optax.partition({"tables": TABLES, "rest": REST}, labels)
        runs = {
            "ours": contender(model, *with_optax(sparse, jaxops.row_sparse, model)),
            "glue": contender(model, *with_glue(model)),
            "dense": contender(model, *with_optax(dense, lambda f: f, model)),
        }
        check_agreement({name: [run(), run(), run()] for name, (run, _) in runs.items()}, 1e-3)
        # In pairs, since whatever follows the dense step finds the caches empty.
        times, with_dense = (
            args.timer({name: runs[name][0] for name in ("ours", other)}, tolerance=None)
            for other in ("glue", "dense")
        )
        ratios = times.ratio("glue", "ours"), with_dense.ratio("dense", "ours")
        print_row(case, times.milliseconds("ours"), *ratios, runs["ours"][1], runs["glue"][1])


if __name__ == "__main__":
    main()
