"""Probes for each dtype and kind, on rows and columns: short, unaligned, and split among blocks."""

import functools
from typing import Any

import jax.numpy as jnp

from pallas_kernels.options import KernelConfig
from pallas_kernels.reduce import reduce

_PROBES: Any = [
    ("float32", "sum", (3, 1_000_003, 1)),
    ("bfloat16", "max", (2**20, 16, 1)),
    ("float16", "min", (1, 1_000_003, 3)),
    ("float32", "max", (64, 32, 1024)),
]


def run() -> list[Any]:
    middle = functools.partial(reduce, axes=range(1, 2), config=KernelConfig())
    return [middle(jnp.zeros(shape, t), kind=kind, dtype=t) for t, kind, shape in _PROBES]
