"""Which problems the time loop accepts, and its launch parameters."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.options import reason_against_layer
from pallas_kernels.sizes import BLOCK_SHARED_BYTES

ROWS = 8  # Sequences per cluster: the N of a tensor-core instruction.
UNITS = 32  # Hidden units per tile, and so per warpgroup: 8 for each of its four warps.
PREFETCH_REGISTERS = 32  # Taken from the weights' registers for loads in flight, when streaming.

_MAX_CLUSTER = 16  # The largest thread block cluster on Hopper.
_MAX_HIDDEN = {2: 768, 4: 512}  # By itemsize. Beyond these, a step would mostly wait for L2.
_MAX_PARTS = 4  # Of the recurrent product.
_WEIGHT_REGISTERS = 160  # Out of a thread's 255. The others hold a step's values and addresses.
_FREE_TILES = 14  # How many tiles of a step fit in those other registers.
_TILE_REGISTERS = 3  # For each further tile: two for its values, and one to compute them.
_MAX_TILES = 54  # With more, the weights' loads in flight would have no registers.
_CHUNKS = (8, 4, 2)


class LoopConfig(NamedTuple):
    """The tunable launch parameters. They affect results only through the order of sums."""

    chunk: int  # Time steps moved by one copy between global and shared memory.
    weight_registers: int  # The most registers that a thread spends on weights.
    interpret: bool = False


class Demands(NamedTuple):
    """The most that a cell needs on the GPU, in either pass and with every option on."""

    parts: int  # The width of the recurrent product, over the hidden units.
    tiles: int  # In registers at once.
    step_bytes: int  # Read and written at each step, for one unit of one sequence.


class KernelOptions(NamedTuple):
    """The static arguments of both kernels."""

    step: Any  # A `ForwardStep` or a `BackwardStep`.
    reverse: bool
    unpadded_hidden: int
    config: LoopConfig


def plan(
    *,
    dtype: DTypeLike,
    steps: int,
    batch: int,
    hidden: int,
    cell: str,
    demands: tuple[int, int, int],
    products: Iterable[tuple[DTypeLike, Any]],
    interpret: bool = False,
    preferred: Mapping[str, int] | None = None,
) -> LoopConfig | str:
    """Return a configuration, or the reason why the kernel declines this problem.

    `dtype` is the recurrent matrix's, and `products` has the type and precision of every matrix.
    `preferred` holds the fields of a tuned configuration, which is chosen if it fits.
    """
    del steps, batch, cell  # Any will do.
    dtype, demands = jnp.dtype(dtype), Demands(*demands)
    reasons = (reason_against_layer(*product) for product in products)
    if reason := next(filter(None, reasons), None) or _reason_against(demands, hidden, dtype):
        return reason
    if interpret and _interpreter_threads() < (needed := 2 * tiles_for(hidden)):
        return (
            f"interpreting {hidden} hidden units takes {needed} threads: "
            f"set PJRT_NPROC={needed} or more in the environment before importing JAX"
        )
    measured = preferred or {}
    config = LoopConfig(measured.get("chunk", 0), measured.get("weight_registers", 0))
    if not _fits(config, demands, hidden, dtype):
        config = candidates(demands, hidden, dtype)[0]
    return config._replace(interpret=interpret)


def candidates(demands: Demands, hidden: int, dtype: DTypeLike) -> list[LoopConfig]:
    """The configurations worth timing, or none if the problem does not fit.

    The first has the longest chunk that keeps all the weights on chip. The second, if any, fits two
    blocks on an SM, which is faster when there are more blocks than SMs. If no chunk keeps all the
    weights on chip, the chunk is 1: a longer one would stream more weights and spill registers.
    """
    if _reason_against(demands, hidden, jnp.dtype(dtype)):
        return []
    configs = [LoopConfig(chunk, _WEIGHT_REGISTERS) for chunk in _CHUNKS]
    fitting = ([c for c in configs if _on_chip(c, demands, hidden, dtype, n)] for n in (1, 2))
    on_chip = list(dict.fromkeys(longest_first[0] for longest_first in fitting if longest_first))
    # Streaming needs registers for more addresses, so one panel of weights gives up its registers.
    return on_chip or [LoopConfig(1, _WEIGHT_REGISTERS - _panel_registers(dtype))]


def tiles_for(hidden: int) -> int:
    """How many tiles the hidden units fill, made even because one `mma` yields two tiles."""
    return 2 * -(-hidden // (2 * UNITS))


def warpgroups_for(hidden: int) -> int:
    """Warpgroups in each block: one, unless the largest cluster has fewer blocks than tiles."""
    return -(-tiles_for(hidden) // _MAX_CLUSTER)


def registers_left(config: LoopConfig, tiles: int) -> int:
    """The registers for the weights, beside a step that keeps this many tiles."""
    return config.weight_registers - _TILE_REGISTERS * max(0, tiles - _FREE_TILES)


def register_panels(registers: int, dtype: DTypeLike) -> int:
    """How many `[2 * UNITS, UNITS]` panels of weights fit in `registers` registers a thread."""
    return max(registers, 0) // _panel_registers(dtype)


def shared_panels(
    chunk: int, step_bytes: int, hidden: int, dtype: DTypeLike, blocks_per_sm: int = 1
) -> int:
    """How many panels each warpgroup can keep in shared memory. Negative if nothing fits."""
    itemsize, tile, warpgroups = jnp.dtype(dtype).itemsize, ROWS * UNITS, warpgroups_for(hidden)
    received = 2 * tiles_for(hidden) * tile * itemsize
    copies = warpgroups * 2 * chunk * tile * step_bytes
    padding = 3 * 1024  # For barriers and alignment.
    room = BLOCK_SHARED_BYTES // blocks_per_sm - received - copies - padding
    return room // (warpgroups * 2 * UNITS * UNITS * itemsize)


def _reason_against(demands: Demands, hidden: int, dtype: jnp.dtype) -> str | None:
    if hidden > (limit := _MAX_HIDDEN.get(dtype.itemsize, 0)):
        return f"the GPU kernel takes at most {limit} {dtype} hidden units, not {hidden}"
    if demands.parts > _MAX_PARTS:
        return f"the GPU kernel takes a product for {_MAX_PARTS} gates at most, not {demands.parts}"
    if shared_panels(1, demands.step_bytes, hidden, dtype) < 0:
        return "the cell's inputs and outputs need too much shared memory for the GPU kernel"
    if demands.tiles > _MAX_TILES:
        return (
            f"the cell needs too many registers: it keeps {demands.tiles} numbers for each unit, "
            f"and the GPU kernel has room for {_MAX_TILES}"
        )
    return None


def _panel_registers(dtype: DTypeLike) -> int:
    return 4 * jnp.dtype(dtype).itemsize


def _fits(config: LoopConfig, demands: Demands, hidden: int, dtype: DTypeLike) -> bool:
    return (
        config.chunk in _CHUNKS
        and PREFETCH_REGISTERS <= config.weight_registers <= _WEIGHT_REGISTERS
        and _on_chip(config, demands, hidden, dtype)
    )


def _on_chip(
    config: LoopConfig, demands: Demands, hidden: int, dtype: DTypeLike, blocks_per_sm: int = 1
) -> bool:
    """Whether registers and shared memory hold all the weights."""
    in_registers = register_panels(registers_left(config, demands.tiles), dtype)
    count, warpgroups = tiles_for(hidden), warpgroups_for(hidden)
    # Each pass rounds up to even the number of tiles that its matmul yields.
    forward = -(-demands.parts // 2) * count
    backward = -(-count // (2 * warpgroups)) * warpgroups * demands.parts
    room = shared_panels(config.chunk, demands.step_bytes, hidden, dtype, blocks_per_sm)
    return max(0, max(forward, backward) - in_registers) <= room


def _interpreter_threads() -> int:
    """XLA's CPU threads. An interpreted warpgroup blocks one while it waits, so too few hang."""
    if threads := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC"):
        return int(threads)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
