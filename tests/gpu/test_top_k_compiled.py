"""The top-k kernel as compiled for an H100."""

import jax
import jax.numpy as jnp

import jaxops
from jaxops._dispatch import table
from tests.gpu import h100

# Type, shape and k. Each takes one launch, and a few long rows one more for their maxima.
LONG = [("float32", (64, 131072), 64)]
OTHERS = [
    ("bfloat16", (50_000, 50257), 256),
    ("float32", (4096, 20001), 1024),
    ("float16", (65536, 64), 8),
    ("float32", (1, 1), 1),
]


def every_kind_of_launch():
    jax.config.update("jax_enable_x64", True)
    problems = LONG + OTHERS

    def select(*xs):
        return [
            jaxops.top_k(x, k, largest=k != 256, implementation="pallas")
            for x, (_, _, k) in zip(xs, problems, strict=True)
        ]

    xs = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype, shape, _ in problems]
    return select, xs, [jax.P()] * len(xs)


def test_nothing_spills_and_nothing_is_copied():
    report = h100.compile_in_child(every_kind_of_launch)
    assert report.launches == len(report.kernels) == 2 * len(LONG) + len(OTHERS)
    assert [kernel.spill_bytes for kernel in report.kernels] == [0] * report.launches
    assert [report.count(name) for name in ("fusion", "copy", "sort")] == [0, 0, 0]
    assert report.temporaries < 64 * 131072 * 4 / 50


def step_on_a_tuned_card():
    problem = {"dtype": "float32", "rows": 96, "width": 1001, "k": 4}
    measured = table.Measurement(problem, 1.0, 2.0)
    table.update(table.user_path(h100.KIND), h100.KIND, {"top_k": [measured]})

    @jax.checkpoint
    def loss(x):
        return (jax.vmap(lambda x: jaxops.top_k(x, 4)[0], 1)(x) ** 2).sum()

    def step(x):
        by_rows = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        smallest = jax.shard_map(lambda x: jaxops.top_k(x, 2, largest=False), **by_rows)
        return jax.grad(loss)(x), smallest(x)

    return step, [jax.ShapeDtypeStruct((64, 3, 1001), jnp.float32)], [jax.P("data")]


def test_a_table_picks_the_kernel_and_sharded_rows_are_not_gathered():
    report = h100.compile_in_child(step_on_a_tuned_card, gpus=2)
    assert (report.launches, report.count("all-gather"), report.count("sort")) == (2, 0, 0)
