"""Which problems the LSTM kernels accept, and their launch parameters."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.lstm.cell import GATES, CellOptionsLike
from pallas_kernels.options import reason_against_layer
from pallas_kernels.sizes import BLOCK_SHARED_BYTES

ROWS = 8  # Sequences per cluster: the N of a tensor-core instruction.
UNITS = 32  # Hidden units per tile, and so per warpgroup: 8 for each of its four warps.
PREFETCH_REGISTERS = 32  # Taken from the weights' registers for loads in flight, when streaming.

_MAX_CLUSTER = 16  # The largest thread block cluster on Hopper.
_MAX_HIDDEN = {2: 768, 4: 512}  # By itemsize. Beyond these, a step would mostly wait for L2.
_WEIGHT_REGISTERS = 160  # Out of a thread's 255. The others hold a step's values and addresses.
_CHUNKS = (8, 4, 2)


class LSTMConfig(NamedTuple):
    """The tunable launch parameters. They affect results only through the order of sums."""

    chunk: int  # Time steps moved by one copy between global and shared memory.
    weight_registers: int  # The most registers that a thread spends on weights.
    interpret: bool = False


class LSTMKernelOptions(NamedTuple):
    """The static arguments of both kernels."""

    cell: CellOptionsLike
    reverse: bool
    return_cells: bool
    unpadded_hidden: int
    config: LSTMConfig


def plan(
    *,
    steps: int,
    batch: int,
    in_features: int,
    hidden: int,
    dtype: DTypeLike,
    cell: CellOptionsLike,
    interpret: bool = False,
    preferred: Mapping[str, int] | None = None,
) -> LSTMConfig | str:
    """Return a configuration, or the reason why the kernel declines this problem.

    `preferred` holds the fields of a tuned configuration, which is chosen if it fits.
    """
    del steps, batch, in_features  # Any will do.
    dtype = jnp.dtype(dtype)
    if reason := reason_against_layer(dtype, cell.precision, cell.gate_fn, cell.activation_fn):
        return reason
    configs = candidates(hidden, dtype)
    if not configs:
        limit = _MAX_HIDDEN[dtype.itemsize]
        return f"the GPU kernel takes at most {limit} {dtype} hidden units, not {hidden}"
    if interpret and _interpreter_threads() < (needed := 2 * tiles_for(hidden)):
        return (
            f"interpreting {hidden} hidden units takes {needed} threads: "
            f"set PJRT_NPROC={needed} or more in the environment before importing JAX"
        )
    measured = preferred or {}
    config = LSTMConfig(measured.get("chunk", 0), measured.get("weight_registers", 0))
    return (config if _fits(config, hidden, dtype) else configs[0])._replace(interpret=interpret)


def candidates(hidden: int, dtype: DTypeLike) -> list[LSTMConfig]:
    """The configurations worth timing, or none if there are too many hidden units.

    The first has the longest chunk that keeps all the weights on chip. The second, if any, fits two
    blocks on an SM, which is faster when there are more blocks than SMs. If no chunk keeps all the
    weights on chip, the chunk is 1: a longer one would stream more weights and spill registers.
    """
    if hidden > _MAX_HIDDEN.get(jnp.dtype(dtype).itemsize, 0):
        return []
    configs = [LSTMConfig(chunk, _WEIGHT_REGISTERS) for chunk in _CHUNKS]
    fitting = ([c for c in configs if _on_chip(c, hidden, dtype, per_sm)] for per_sm in (1, 2))
    on_chip = list(dict.fromkeys(longest_first[0] for longest_first in fitting if longest_first))
    # Streaming needs registers for more addresses, so one panel of weights gives up its registers.
    return on_chip or [LSTMConfig(1, _WEIGHT_REGISTERS - _panel_registers(dtype))]


def tiles_for(hidden: int) -> int:
    """How many tiles the hidden units fill, made even because one `mma` yields two tiles."""
    return 2 * -(-hidden // (2 * UNITS))


def warpgroups_for(hidden: int) -> int:
    """Warpgroups in each block: one, unless the largest cluster has fewer blocks than tiles."""
    return -(-tiles_for(hidden) // _MAX_CLUSTER)


def peephole_registers(hidden: int) -> int:
    """The registers that peepholes take from the weights in the backward kernel."""
    return 24 if warpgroups_for(hidden) == 1 else 32


def register_panels(registers: int, dtype: DTypeLike) -> int:
    """How many `[2 * UNITS, UNITS]` panels of weights fit in `registers` registers a thread."""
    return max(registers, 0) // _panel_registers(dtype)


def shared_panels(chunk: int, hidden: int, dtype: DTypeLike, blocks_per_sm: int = 1) -> int:
    """How many panels each warpgroup can keep in shared memory, with every option on."""
    itemsize, tile, warpgroups = jnp.dtype(dtype).itemsize, ROWS * UNITS, warpgroups_for(hidden)
    received = 2 * tiles_for(hidden) * tile * itemsize
    # Double buffers for: gates in and out, three more tiles of this dtype, and two of float32.
    copies = warpgroups * 2 * chunk * tile * ((2 * GATES + 3) * itemsize + 2 * 4)
    padding = 3 * 1024  # For barriers and alignment.
    room = BLOCK_SHARED_BYTES // blocks_per_sm - received - copies - padding
    return room // (warpgroups * 2 * UNITS * UNITS * itemsize)


def _panel_registers(dtype: DTypeLike) -> int:
    return 4 * jnp.dtype(dtype).itemsize


def _fits(config: LSTMConfig, hidden: int, dtype: DTypeLike) -> bool:
    return (
        config.chunk in _CHUNKS
        and peephole_registers(hidden) <= config.weight_registers <= _WEIGHT_REGISTERS
        and _on_chip(config, hidden, dtype)
    )


def _on_chip(config: LSTMConfig, hidden: int, dtype: DTypeLike, blocks_per_sm: int = 1) -> bool:
    """Whether registers and shared memory hold all the weights, with every option on."""
    in_registers = register_panels(config.weight_registers - peephole_registers(hidden), dtype)
    warpgroups = warpgroups_for(hidden)
    # The backward kernel has more panels, because it rounds the number of blocks up to even.
    pairs = -(-tiles_for(hidden) // (2 * warpgroups))
    in_shared = max(0, pairs * warpgroups * GATES - in_registers)
    return in_shared <= shared_panels(config.chunk, hidden, dtype, blocks_per_sm)


def _interpreter_threads() -> int:
    """XLA's CPU threads. An interpreted warpgroup blocks one while it waits, so too few hang."""
    if threads := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC"):
        return int(threads)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
