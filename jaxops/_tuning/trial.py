"""Check one configuration of the LSTM kernel against XLA, and time the two."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._ops.lstm import xla
from jaxops._ops.lstm.options import check_cell
from pallas_kernels import lstm as kernel

Shape = tuple[int, int]  # Steps and batch.

# The error allowed in each array, relative to its norm: a few roundings of the type, or of TF32.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 3e-3}
_ROUNDS = 9


class Trial(NamedTuple):
    dtype: str
    hidden: int
    config: kernel.Config
    shapes: tuple[Shape, ...]


class Timing(NamedTuple):
    kernel_ms: float
    xla_ms: float


def prepare(trial: Trial) -> Callable[[], list[Timing]]:
    """Compile and check every shape, and return the function that times them."""
    ours, theirs = _training(kernel.lstm, config=trial.config), _training(xla.lstm)
    problems = [_problem(shape, trial.hidden, trial.dtype) for shape in trial.shapes]
    for problem in problems:
        check(ours(*problem), theirs(*problem), _TOLERANCES[trial.dtype])
    return lambda: [Timing(*_race([ours, theirs], problem)) for problem in problems]


def check(actual: Any, expected: Any, tolerance: float) -> None:
    """Raise unless every array is within `tolerance` of the one expected."""
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = (np.asarray(array, np.float32) for array in pair)
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:  # Nor is NaN.
            raise ArithmeticError(f"a result of shape {got.shape} is off by {error:.2g}")


def _training(implementation: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    lstm = functools.partial(
        implementation, cell=check_cell(0.0, None), reverse=False, return_cells=False, **options
    )

    @jax.jit
    def values_and_gradients(arguments: Any, cotangents: Any) -> Any:
        values, pullback = jax.vjp(lambda *floats: lstm(*floats, None, None), *arguments)
        return values, pullback(cotangents)

    return values_and_gradients


def _problem(shape: Shape, hidden: int, dtype: str) -> Any:
    rng = np.random.default_rng(0)

    def normal(*dims: int, scale: float = 1.0, dtype: str = dtype) -> np.ndarray:
        return (scale * rng.standard_normal(dims, np.float32)).astype(jnp.dtype(dtype))

    def carry() -> tuple[np.ndarray, np.ndarray]:
        return normal(shape[1], hidden, dtype="float32"), normal(shape[1], hidden)

    kernels = normal(2, hidden, 4 * hidden, scale=hidden**-0.5)
    weights = *kernels, normal(4 * hidden, scale=0.1), None
    x, d_outputs = normal(2, *shape, hidden)
    return jax.device_put(((weights, carry(), x), (carry(), d_outputs, None)))


def _race(functions: list[Callable[..., Any]], problem: Any) -> list[float]:
    """Median milliseconds of each function. They take turns, so that noise hits them alike."""

    def milliseconds(function: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*problem))
        return 1000 * (time.perf_counter() - start)

    rounds = [[milliseconds(function) for function in functions] for _ in range(_ROUNDS)]
    return [round(statistics.median(times), 3) for times in zip(*rounds, strict=True)]
