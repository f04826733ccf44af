"""CUDA-style programming of each thread, for what Pallas lacks: masks, gathers and shuffles.

A *value* is a `[THREADS]` array with one element in each thread, and a *vector* is a list of
values. Elementwise `jnp` functions work on values, and a scalar may be passed as a value. Control
flow must be uniform across the block. Each primitive is inline PTX on a GPU, and is emulated in the
interpreter, where a data race or an illegal access raises an error.
"""

# ruff: noqa: F401
from pallas_kernels.lanes.collectives import ballot, exchange, reduce, shuffle
from pallas_kernels.lanes.memory import VECTOR_BYTES, launch, load, store, syncthreads
from pallas_kernels.lanes.values import (
    THREADS,
    WARP,
    Vector,
    divide,
    full,
    instruction,
    popcount,
    scalar,
    thread_idx,
)
