"""One LSTM problem, and the contenders that are written in JAX.

Everything is time-major, the native layout of PyTorch and onnxruntime. A forward contender returns
the outputs. A training contender also returns the gradients of the weights and of x, in the order
outputs, x, kernel, recurrent kernel, bias.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import jaxops
from benchmarks.common.timing import Contender, jitted
from jaxops import convert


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
    weights: jaxops.LSTMWeights
    x: np.ndarray
    d_outputs: np.ndarray


def make_problem(shape: Shape, dtype: Any = np.float32) -> Problem:
    rng = np.random.default_rng(0)

    def normal(*dims: int, scale: float = 1.0) -> Any:
        return (scale * rng.standard_normal(dims, np.float32)).astype(dtype)

    steps, batch, features, hidden = shape
    weights = jaxops.LSTMWeights(
        normal(features, 4 * hidden, scale=features**-0.5),
        normal(hidden, 4 * hidden, scale=hidden**-0.5),
        normal(4 * hidden, scale=0.1),
    )
    return Problem(weights, normal(steps, batch, features), normal(steps, batch, hidden))


def jax_contender(
    outputs: Callable[..., jax.Array], params: Any, problem: Problem, train: bool, *more: Any
) -> Contender:
    def with_gradients(params: Any, x: jax.Array, d_outputs: jax.Array, *more: Any) -> Any:
        ys, pullback = jax.vjp(lambda params, x: outputs(params, x, *more), params, x)
        d_params, d_x = pullback(d_outputs)
        return ys, d_x, d_params

    if train:
        return jitted(with_gradients, params, problem.x, problem.d_outputs, *more)
    return jitted(outputs, params, problem.x, *more)


def ours(
    problem: Problem,
    train: bool,
    lengths: np.ndarray | None = None,
    resets: np.ndarray | None = None,
    **options: Any,
) -> Contender:
    options = {"time_major": True} | options

    def outputs(weights: jaxops.LSTMWeights, x: jax.Array, lengths: Any, resets: Any) -> jax.Array:
        return jaxops.lstm(weights, x, seq_lengths=lengths, resets=resets, **options)[1]

    return jax_contender(outputs, problem.weights, problem, train, lengths, resets)


def from_flax_result(result: Any) -> Any:
    """A training result of `flax_rnn` in the common order. This is not timed."""
    ys, d_x, d_params = result
    ((d_weights,),) = convert.from_flax(d_params)
    return ys, d_x, d_weights


def _make_flax_cell(problem: Problem) -> nn.OptimizedLSTMCell:
    return nn.OptimizedLSTMCell(
        problem.d_outputs.shape[-1],
        param_dtype=problem.x.dtype,
        # `apply` traces the initialiser, and the default one refuses 16-bit types.
        recurrent_kernel_init=nn.initializers.zeros,
    )


def flax_rnn(problem: Problem, train: bool, unroll: int = 1) -> Contender:
    rnn = nn.RNN(_make_flax_cell(problem), time_major=True, unroll=unroll)

    def outputs(params: Any, x: jax.Array) -> Any:
        return rnn.apply({"params": {"cell": params}}, x)

    return jax_contender(outputs, convert.to_flax([(problem.weights,)]), problem, train)


def _cell_inputs(problem: Problem) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    return (problem.d_outputs[0], problem.d_outputs[1]), problem.x[0]


def our_cell(problem: Problem, implementation: Any) -> Contender:
    step = functools.partial(jaxops.lstm_cell, implementation=implementation)
    return jitted(step, problem.weights, *_cell_inputs(problem))


def flax_cell(problem: Problem) -> Contender:
    cell, params = _make_flax_cell(problem), convert.to_flax([(problem.weights,)])
    return jitted(cell.apply, {"params": params}, *_cell_inputs(problem))
