"""Which problems the kernels take, and how they are launched."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.lstm.cell import GATES, Cell
from pallas_kernels.options import reason_against_layer
from pallas_kernels.sizes import BLOCK_SHARED_BYTES

ROWS = 8  # Sequences per cluster: the N of a tensor-core instruction.
UNITS = 32  # Hidden units per block: 8 for each of its four warps.
MAX_BLOCKS = 16  # The largest cluster that Hopper can launch.
PEEPHOLE_REGISTERS = 24  # What peepholes take from the weights in the backward kernel.

_WEIGHT_REGISTERS = 160  # Of a thread's 255. The rest hold a step's values and addresses.
_CHUNKS = (8, 4, 2)


class Config(NamedTuple):
    """How to launch the kernels. Every configuration computes the same thing."""

    chunk: int  # Time steps moved by one copy between global and shared memory.
    weight_registers: int  # The most that a thread spends on weights; shared memory holds the rest.
    interpret: bool = False


def plan(
    *,
    steps: int,
    batch: int,
    in_features: int,
    hidden: int,
    dtype: DTypeLike,
    cell: Cell,
    interpret: bool = False,
    preferred: Mapping[str, int] | None = None,
) -> Config | str:
    """Return a configuration for this problem, or the reason why there is none.

    `preferred` holds the fields of a measured configuration, which is chosen if it fits.
    """
    del steps, batch, in_features  # Any will do.
    dtype = jnp.dtype(dtype)
    if reason := reason_against_layer(dtype, cell.precision, cell.gate_fn, cell.activation_fn):
        return reason
    configs = candidates(hidden, dtype)
    if not configs:
        return f"the GPU kernel cannot hold the weights of {hidden} {dtype} hidden units on chip"
    if interpret and _interpreter_threads() < (needed := 2 * blocks_for(hidden)):
        return (
            f"interpreting {hidden} hidden units takes {needed} threads: "
            f"set PJRT_NPROC={needed} or more in the environment before importing JAX"
        )
    measured = preferred or {}
    config = Config(measured.get("chunk", 0), measured.get("weight_registers", 0))
    return (config if _fits(config, hidden, dtype) else configs[0])._replace(interpret=interpret)


def candidates(hidden: int, dtype: DTypeLike) -> list[Config]:
    """The configurations worth timing, or none if the weights do not fit.

    The first has the longest chunk that fits. The second, if any, lets two blocks share a
    multiprocessor, which pays when there are more blocks than multiprocessors.
    """
    configs = [Config(chunk, _WEIGHT_REGISTERS) for chunk in _CHUNKS]
    fitting = ([c for c in configs if _fits(c, hidden, dtype, sharers)] for sharers in (1, 2))
    return list(dict.fromkeys(longest_first[0] for longest_first in fitting if longest_first))


def blocks_for(hidden: int) -> int:
    """The size of a cluster. It is even, because a product yields two blocks' tiles at once."""
    return 2 * -(-hidden // (2 * UNITS))


def panels_within(registers: int, dtype: DTypeLike) -> int:
    """How many `[2 * UNITS, UNITS]` panels of weights fit in so many registers of each thread."""
    return registers // (4 * jnp.dtype(dtype).itemsize)


def _fits(config: Config, hidden: int, dtype: DTypeLike, sharers: int = 1) -> bool:
    blocks = blocks_for(hidden)
    return (
        config.chunk in _CHUNKS
        and PEEPHOLE_REGISTERS <= config.weight_registers <= _WEIGHT_REGISTERS
        and blocks <= MAX_BLOCKS
        and sharers * _shared_bytes(config, blocks, dtype) <= BLOCK_SHARED_BYTES
    )


def _shared_bytes(config: Config, blocks: int, dtype: DTypeLike) -> int:
    """A bound on the shared memory of either kernel, with every option on."""
    itemsize, tile = jnp.dtype(dtype).itemsize, ROWS * UNITS
    held = panels_within(config.weight_registers - PEEPHOLE_REGISTERS, dtype)
    weights = max(0, blocks * GATES // 2 - held) * 2 * UNITS * UNITS * itemsize
    mailbox = 2 * blocks * tile * itemsize
    # Gates in and out, three more tiles of this type and two of float32, in each of two slots.
    streams = 2 * config.chunk * tile * ((2 * GATES + 3) * itemsize + 2 * 4)
    return weights + mailbox + streams + 6 * 1024  # Barriers, and padding for alignment.


def _interpreter_threads() -> int:
    """Each simulated block holds one of XLA's threads while it waits. Too few would hang."""
    if threads := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC"):
        return int(threads)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
