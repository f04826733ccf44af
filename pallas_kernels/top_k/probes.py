"""Probes for each dtype and direction: one level, several levels, and precomputed maxima."""

from typing import Any

import jax.numpy as jnp

from pallas_kernels.options import KernelConfig
from pallas_kernels.top_k import top_k


def run() -> list[Any]:
    return [
        top_k(jnp.zeros((3, 131_075), "float32"), k=64, largest=True, config=KernelConfig()),
        top_k(jnp.zeros((4096, 4096), "bfloat16"), k=8, largest=False, config=KernelConfig()),
        top_k(jnp.zeros((65_536, 9), "float16"), k=2, largest=True, config=KernelConfig()),
    ]
