"""Which problems the kernels take, and the `custom_vjp` around them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.batch_fc import backward, forward, tiling
from pallas_kernels.batching import counting_examples
from pallas_kernels.launch import PyTree
from pallas_kernels.options import Activation, reason_against_layer

MAX_FEATURES = 256  # The most rows that one copy moves, and the most columns of one product.

Residuals = tuple[Array, Array, Array | None, Array | None]  # x, w, b and y.


class Config(NamedTuple):
    """How to run the kernels. Their tilings follow from the sizes."""

    interpret: bool = False


def plan(
    *,
    dtype: DTypeLike,
    slots: int,
    batch: int,
    in_features: int,
    out_features: int,
    aligned: bool,
    activation: Activation,
    precision: lax.Precision | None,
    interpret: bool = False,
) -> Config | str:
    """Return a configuration for this problem, or the reason why there is none."""
    del slots, batch, aligned  # Any will do.
    if reason := reason_against_layer(dtype, precision, activation):
        return reason
    if max(in_features, out_features) > MAX_FEATURES:
        return (
            f"the GPU kernel takes up to {MAX_FEATURES} features in and out, "
            f"not {in_features} and {out_features}"
        )
    return Config(interpret)


def batch_fc(
    x: Array, w: Array, b: Array | None, *, activation: Activation, slot_axis: int, config: Config
) -> Array:
    """`activation(x[s] @ w[s] + b[s])`, for arrays of one type with no empty axis."""
    return _batch_fc(activation, slot_axis, config, x, w, b)


def _forward(
    activation: Activation, slot_axis: int, config: Config, x: Array, w: Array, b: Array | None
) -> tuple[Array, Residuals]:
    def run(examples: int, x: Array, w: Array, b: Array | None) -> Array:
        return forward.run(
            _aligned(x),
            _aligned(w, axes=2),
            _aligned(b),
            activation=activation,
            slot_axis=slot_axis,
            tiling=tiling.for_forward(_sizes(examples, x, w, slot_axis)),
            interpret=config.interpret,
        )

    y = counting_examples(run)(x, w, b)[..., : w.shape[2]]
    return y, (x, w, b, None if activation.name == "linear" else y)


def _backward(
    activation: Activation, slot_axis: int, config: Config, residuals: Residuals, dy: Array
) -> tuple[Array, Array, Array | None]:
    x, w, b, y = residuals
    has_bias = b is not None

    def run(examples: int, x: Array, w: Array, y: Array | None, dy: Array) -> PyTree:
        return backward.run(
            _aligned(x),
            _aligned(w, axes=2),
            _aligned(y),
            _aligned(dy),
            has_bias=has_bias,
            activation=activation,
            slot_axis=slot_axis,
            tiling=tiling.for_backward(_sizes(examples, x, w, slot_axis), reads_y=y is not None),
            interpret=config.interpret,
        )

    grads = counting_examples(run)(x, w, y, dy)
    return jax.tree.map(lambda grad, a: grad[tuple(map(slice, a.shape))], grads, (x, w, b))


def _sizes(examples: int, x: Array, w: Array, slot_axis: int) -> tiling.Sizes:
    return tiling.Sizes(x.dtype, examples * len(w), x.shape[1 - slot_axis], *w.shape[1:])


def _aligned(array: PyTree, axes: int = 1) -> PyTree:
    """Pad the last axes with zeros: a copy needs each row to start at a multiple of 16 bytes."""

    def pad(array: Array) -> Array:
        extra = [(0, -size % (16 // array.dtype.itemsize)) for size in array.shape[-axes:]]
        return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + extra)

    return jax.tree.map(pad, array)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _batch_fc(
    activation: Activation, slot_axis: int, config: Config, x: Array, w: Array, b: Array | None
) -> Array:
    return _forward(activation, slot_axis, config, x, w, b)[0]


_batch_fc.defvjp(_forward, _backward)
