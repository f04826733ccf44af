"""What a GPU runs when no kernel does, as compiled for an H100."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.gpu import h100

BATCH, HIDDEN = 64, 256


def training_step(steps, peephole):
    def loss(weights, x):
        _, ys = jaxops.lstm(weights, x, implementation="xla")
        return jnp.sum(ys.astype(jnp.float32) ** 2)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    kernel = array(HIDDEN, 4 * HIDDEN)
    peephole = array(3, HIDDEN) if peephole else None
    weights = jaxops.LSTMWeights(kernel, kernel, array(4 * HIDDEN), peephole)
    return jax.grad(loss, (0, 1)), (weights, array(BATCH, steps, HIDDEN)), (jax.P(), jax.P())


@pytest.mark.parametrize(("steps", "peephole", "launches"), [(256, False, 7.5), (103, True, 8)])
def test_an_lstm_trains_in_few_launches(steps, peephole, launches):
    report = h100.compile_in_child(training_step, steps, peephole)
    # Each pass needs a product and an update at each step: fewer would be a miscount.
    assert 4 <= report.executed / steps <= launches
    # Steps left over after the loops would copy the stacks, of which this is the largest.
    sums = steps * BATCH * 4 * HIDDEN * 4
    assert report.temporaries < 3.25 * sums


# Type, shape, k and `largest`. The number of rows tells which of them a sort belongs to.
BY_BLOCKS = [
    ("float32", (64, 131072), 64, True),
    ("bfloat16", (63, 50257), 50, True),
    ("float32", (62, 65537), 8, False),
    ("float32", (1, 128256), 40, True),
]
FULLY_SORTED = [("bfloat16", (8, 1000), 5, True), ("int32", (4096, 128), 4, False)]
ON_XLAS_KERNEL = ("float32", (61, 131072), 16, True)


def selections():
    problems = [*BY_BLOCKS, *FULLY_SORTED, ON_XLAS_KERNEL]

    def select(*xs):
        return [
            jaxops.top_k(x, k, largest=largest, implementation="xla")
            for x, (_, _, k, largest) in zip(xs, problems, strict=True)
        ]

    xs = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype, shape, *_ in problems]
    return select, xs, [jax.P()] * len(xs)


def test_top_k_sorts_few_entries_where_that_pays():
    report = h100.compile_in_child(selections)

    def sorts(rows):
        found = re.findall(rf"= \(?(\w+)\[{rows},(\d+)\].* sort\(", report.text)
        assert all(dtype == "s32" for dtype, _ in found)  # Floats could lose the order of NaNs.
        return [int(width) for _, width in found]

    for _, (rows, width), *_ in BY_BLOCKS:
        assert 0 < sum(sorts(rows)) < width / 15
    for _, (rows, width), *_ in FULLY_SORTED:
        assert sorts(rows) == [width]
    assert re.findall(r'= \((\w+\[.*?\]).*"__gpu\$TopK"', report.text) == ["f32[61,16]"]
    assert report.temporaries < 63 * 50257 * 2  # Less than a copy of any of the large inputs.
