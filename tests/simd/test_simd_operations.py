"""Each instruction of the time loop, against `evaluate` in float64, at every vector width."""

import jax
import numpy as np
import pytest

from jaxops._cell.evaluate import ELEMENTWISE, REDUCTIONS
from jaxops._simd import library
from jaxops._simd.program import OPS
from tests.simd.programs import run_operation

pytestmark = [
    pytest.mark.usefixtures("simd"),
    pytest.mark.optimize(False),
    pytest.mark.version_independent,
]

TINY = np.finfo(np.float32).tiny
FUSED = {
    "add_add": (3, lambda f, a, b, c: f("add", f("add", a, b), c)),
    "mul_add": (3, lambda f, a, b, c: f("add", f("mul", a, b), c)),
    "mul_mul_add": (4, lambda f, a, b, c, d: f("add", f("mul", a, b), f("mul", c, d))),
    "mul_tanh_grad": (3, lambda f, a, b, y: f("tanh_grad", f("mul", a, b), y)),
    "mul_logistic_grad": (3, lambda f, a, b, y: f("logistic_grad", f("mul", a, b), y)),
}
BINARY = "add sub mul div rem pow atan2 max min eq ne lt le tanh_grad logistic_grad".split()  # noqa: SIM905
TOLERANCES = {"erfc": 6e-7}


def operands(count):
    """For one operand the whole range, and for more every combination of some values."""
    special = [0, 0.5, 1, 1.5, 2.5, 88.5, 88.72, 88.73, 65519, 65520, 2**23 - 0.5, np.inf, np.nan]
    sizes = [special, np.geomspace(1e-30, 3e38, 5000), np.linspace(0, 100, 20000)]
    sizes += [np.linspace(0, 2, 5000), 1 - np.geomspace(1e-7, 0.1, 50)]
    sizes = np.concatenate(sizes) if count == 1 else np.array([0, 0.3, 1, 2, 7.7, np.inf, np.nan])
    grids = np.meshgrid(*[np.float32([sizes, -sizes]).ravel()] * count)
    return [np.resize(grid, (-(-grid.size // 37), 37)) for grid in grids]


def test_every_operation_of_the_graph_has_an_instruction():
    assert {*ELEMENTWISE, *REDUCTIONS} - {*OPS} == {"to_float32"}  # That one becomes a copy.
    assert {*OPS[OPS.index("copy") + 1 :]} - {*ELEMENTWISE} == {*FUSED}


@pytest.mark.parametrize("op", [op for op in ELEMENTWISE if op != "to_float32"])
def test_an_operation_is_accurate_over_the_whole_range(op):
    arrays = operands(3 if op == "select" else 1 + (op in BINARY))
    with jax.enable_x64(), np.errstate(all="ignore"):
        expected = np.float32(ELEMENTWISE[op](*map(np.float64, arrays)))
    for width in library.widths():
        actual = run_operation(op, *arrays, width=width)
        np.testing.assert_allclose(actual, expected, TOLERANCES.get(op, 3e-7), atol=2 * TINY)


@pytest.mark.parametrize("op", FUSED)
def test_a_fused_operation_gives_the_same_numbers_as_its_parts(op):
    count, unfused = FUSED[op]
    arrays = np.random.default_rng(0).normal(size=(count, 9, 37)).astype(np.float32)
    for width in library.widths():

        def run(*args, width=width):
            return run_operation(*args, width=width)

        np.testing.assert_array_equal(run(op, *arrays), unfused(run, *arrays))


@pytest.mark.parametrize("columns", [1, 3, 16, 21])
def test_reductions_and_broadcasts(columns):
    x = np.random.default_rng(0).normal(size=(3 * columns + 2, columns)).astype(np.float32)
    x[0], x[1] = 1 + abs(x[0]), -1 - abs(x[1])
    for n, special in enumerate([np.nan, np.inf, -np.inf]):
        np.fill_diagonal(x[2 + n * columns :][:columns], special)
    for width in library.widths():
        for op, reduce in REDUCTIONS.items():
            actual = run_operation(op, x, columns=1, width=width)
            np.testing.assert_allclose(actual, reduce(x, axis=1, keepdims=True), rtol=1e-6)
        actual = run_operation("broadcast", x[:, :1], columns=columns, width=width)
        np.testing.assert_array_equal(actual, x[:, [0] * columns])
