"""Random inputs for timing an LSTM, time-major."""

from typing import Any, NamedTuple

import numpy as np

from jaxops._ops.lstm.weights import LSTMWeights


class Shape(NamedTuple):
    steps: int
    batch: int
    features: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @property
    def forward_flops(self) -> int:
        return 8 * self.steps * self.batch * self.hidden * (self.features + self.hidden)


class Problem(NamedTuple):
    weights: LSTMWeights
    x: np.ndarray
    d_outputs: np.ndarray


def make_problem(shape: Shape, dtype: Any = np.float32) -> Problem:
    rng = np.random.default_rng(0)

    def normal(*dims: int, scale: float = 1.0) -> Any:
        return (scale * rng.standard_normal(dims, np.float32)).astype(dtype)

    steps, batch, features, hidden = shape
    weights = LSTMWeights(
        normal(features, 4 * hidden, scale=features**-0.5),
        normal(hidden, 4 * hidden, scale=hidden**-0.5),
        normal(4 * hidden, scale=0.1),
    )
    return Problem(weights, normal(steps, batch, features), normal(steps, batch, hidden))
