"""Probes for the three products and each dtype, on CSR rows and on bags."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.options import KernelConfig
from pallas_kernels.sparse import sparse

_ROWS, _PER_ROW, _COLUMNS = 300, 16, 500


def run() -> list[Any]:
    return [*_probe("float32", 19, bags=False), *_probe("bfloat16", 128, bags=True)]


def _probe(dtype: str, width: int, *, bags: bool) -> list[Any]:
    indices = jnp.zeros((_ROWS, _PER_ROW) if bags else _ROWS * _PER_ROW, jnp.int32)
    offsets = jnp.zeros(0 if bags else _ROWS + 1, jnp.int32)
    values = jnp.zeros(indices.shape, jnp.float32)
    outer, inner = jnp.zeros((_ROWS, width), dtype), jnp.zeros((_COLUMNS, width), dtype)
    product = functools.partial(sparse, indices, offsets, config=KernelConfig())
    like = functools.partial(jax.eval_shape, lambda x: x)
    half = inner.astype(jnp.float16)
    return [
        product(values[:0] if bags else values, inner, want="outer", like=like(outer)),
        product(values, outer, half if bags else None, want="inner", like=like(half)),
        product(outer, inner, want="values", like=like(values)),
    ]
