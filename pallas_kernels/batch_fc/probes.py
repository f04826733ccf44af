"""Probes for each dtype and layout, with padded rows, several bands, and split slots."""

import functools
from typing import Any

import jax.numpy as jnp

from pallas_kernels.batch_fc import batch_fc
from pallas_kernels.options import ActivationProtocol, KernelConfig
from pallas_kernels.probing import with_gradients


def run(
    sigmoid: ActivationProtocol,
    relu: ActivationProtocol,
    tanh: ActivationProtocol,
    linear: ActivationProtocol,
) -> list[Any]:
    return [
        _probe("float32", sigmoid, (2, 4099, 11), 19, slot_axis=0),
        _probe("bfloat16", relu, (256, 200, 256), 256, slot_axis=1),
        _probe("bfloat16", tanh, (3, 5, 8), 8, slot_axis=0),
        _probe("float16", linear, (3, 5, 64), 64, slot_axis=0),
    ]


def _probe(
    dtype: str, fn: ActivationProtocol, shape: tuple[int, ...], out_features: int, slot_axis: int
) -> Any:
    layer = functools.partial(batch_fc, activation=fn, slot_axis=slot_axis, config=KernelConfig())
    slots = shape[slot_axis]
    b = None if fn.name == "linear" else jnp.zeros((slots, out_features), dtype)
    w = jnp.zeros((slots, shape[2], out_features), dtype)
    return with_gradients(layer, jnp.zeros(shape, dtype), w, b)
