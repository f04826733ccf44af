"""Try every configuration of the LSTM kernel over a grid of sizes, and keep the best of each."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dispatch.table import Entry
from jaxops._ops.lstm import xla
from jaxops._ops.lstm.options import check_cell
from jaxops._tuning import agreement, clock
from jaxops._tuning.children import Failure
from jaxops._tuning.clock import Contender, Times
from jaxops._tuning.lstm_problem import Shape, make_problem
from pallas_kernels import lstm as kernel

# `table.lookup_lstm` says which other sizes each of these speaks for.
_HIDDEN = (128, 256, 384, 512)
_STEPS_AND_BATCH = ((256, 32), (64, 128), (8, 256), (16, 1024))
_ROUNDS = 9


class Trial(NamedTuple):
    """One configuration, at several lengths and batch sizes."""

    dtype: str
    hidden: int
    config: kernel.Config
    sizes: Sequence[tuple[int, int]]

    def __str__(self) -> str:
        return f"{self.dtype}, H = {self.hidden}, {_fields(self.config)}"

    def prepare(self) -> Callable[[], list[Times]]:
        """Compile and check every size, and return the function that times them."""
        loops = {"kernel": functools.partial(kernel.lstm, config=self.config), "xla": xla.lstm}
        races = []
        for steps, batch in self.sizes:
            args = _arguments(Shape(steps, batch, self.hidden, self.hidden), self.dtype)
            pair = {name: _training(loop, *args) for name, loop in loops.items()}
            agreement.check(pair["kernel"](), pair["xla"](), agreement.TOLERANCES[self.dtype])
            races.append(pair)
        return lambda: [clock.race(pair, 1 if self.config.interpret else _ROUNDS) for pair in races]


def trials(rehearse: bool) -> list[Trial]:
    if rehearse:
        config = kernel.candidates(8, "bfloat16")[0]._replace(interpret=True)
        return [Trial("bfloat16", 8, config, [(2, 2)])]
    return [
        Trial(dtype, hidden, config, _STEPS_AND_BATCH)
        for dtype, hidden in itertools.product(agreement.TOLERANCES, _HIDDEN)
        for config in kernel.candidates(hidden, dtype)
    ]


def entries(results: Sequence[tuple[Trial, list[Times] | Failure]]) -> list[Entry]:
    """An entry for each size, with the fastest configuration of those that were right."""
    passed: dict[tuple[str, int, int, int], list[tuple[kernel.Config, Times]]] = {}
    for trial, outcome in results:
        for n, (steps, batch) in enumerate(trial.sizes):
            timed = passed.setdefault((trial.dtype, trial.hidden, batch, steps), [])
            if not isinstance(outcome, Failure):
                timed.append((trial.config, outcome[n]))
    return [Entry(*sizes, *_fastest(timed)) for sizes, timed in passed.items()]


def _fastest(
    timed: Sequence[tuple[kernel.Config, Times]],
) -> tuple[dict[str, int] | None, float | None, float | None]:
    if not timed:
        return None, None, None
    config, times = min(timed, key=lambda pair: pair[1].seconds("kernel"))
    return _fields(config), times.milliseconds("kernel"), times.milliseconds("xla")


def _fields(config: kernel.Config) -> dict[str, int]:
    return {name: value for name, value in config._asdict().items() if name != "interpret"}


def _arguments(shape: Shape, dtype: str) -> tuple[Any, Any]:
    """The weights, a carry and x; and a cotangent for each result."""
    weights, x, d_outputs = make_problem(shape, jnp.dtype(dtype))
    carry, d_carry = ((a[-1].astype(np.float32), a[0]) for a in (d_outputs, x))
    return jax.device_put(((tuple(weights), carry, x), (d_carry, d_outputs, None)))


def _training(loop: Callable[..., Any], arguments: Any, cotangents: Any) -> Contender:
    lstm = functools.partial(loop, cell=check_cell(0.0, None), reverse=False, return_cells=False)

    def values_and_gradients(arguments: Any, cotangents: Any) -> Any:
        values, pullback = jax.vjp(lambda *floats: lstm(*floats, None, None), *arguments)
        return values, pullback(cotangents)

    return clock.jitted(values_and_gradients, arguments, cotangents)
