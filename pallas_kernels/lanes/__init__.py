"""Programming a block thread by thread, for what Pallas lacks: masks, gathers and shuffles.

A *value* is a `[THREADS]` array with one element in each thread, and a *vector* is a list of
values. Elementwise `jnp` functions work on values, and a scalar may stand for one. All threads take
the same branches and loops. Each primitive is inline PTX on the card and has a stand-in for the
interpreter, which fails on a race and on any access that a card would not allow.
"""

from pallas_kernels.lanes.collectives import ballot, exchange, reduce, shuffle
from pallas_kernels.lanes.memory import VECTOR_BYTES, launch, load, store, sync
from pallas_kernels.lanes.values import (
    THREADS,
    WARP,
    Vector,
    count_ones,
    divide,
    full,
    index,
    instruction,
    scalar,
)

__all__ = [
    "THREADS",
    "VECTOR_BYTES",
    "WARP",
    "Vector",
    "ballot",
    "count_ones",
    "divide",
    "exchange",
    "full",
    "index",
    "instruction",
    "launch",
    "load",
    "reduce",
    "scalar",
    "shuffle",
    "store",
    "sync",
]
