"""What the kernels take, and how they are launched."""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import lanes
from pallas_kernels.options import reason_against_type
from pallas_kernels.sizes import power_of_2_within

_MOST_SLOTS = 8
_MOST_K = _MOST_SLOTS * lanes.THREADS
_MOST_ROWS = 2**30
_FULL_CARD = 2**16  # Threads: about four blocks on each multiprocessor.
_LONG_ROW = 4096  # Vectors. Past this, a second launch is quicker than one block reading alone.


class Config(NamedTuple):
    """How one problem is launched. Every number is a power of two."""

    slots: int  # The candidates that a thread sorts at a time.
    threads: int  # Of one row.
    spans: tuple[int, ...]  # The size of a group at each level, down to 1.
    stored: tuple[int, ...]  # The spans whose maxima get a launch of their own, smallest first.
    vector: int  # The entries in one load.
    interpret: bool = False


def plan(
    *, dtype: DTypeLike, rows: int, width: int, k: int, interpret: bool = False
) -> Config | str:
    """Return a configuration for this problem, or the reason why there is none."""
    dtype = jnp.dtype(dtype)
    if reason := reason_against_type(dtype):
        return reason
    if k > _MOST_K:
        return f"the GPU kernel holds at most {_MOST_K} entries of a row on chip, and k is {k}"
    if rows > _MOST_ROWS:
        return f"the GPU kernel takes at most {_MOST_ROWS} rows, not {rows}"
    config = _choose(rows, width, pl.next_power_of_2(k), lanes.VECTOR_BYTES // dtype.itemsize)
    return config._replace(interpret=interpret)


def _choose(rows: int, width: int, kept: int, vector: int) -> Config:
    slots = 4 if kept <= 4 else _MOST_SLOTS
    # Threads that share a row must merge their findings. So take only enough of them to fill the
    # card and to read whole cache lines, and leave each a few rounds of work.
    wanted = max(_FULL_CARD // rows, min(width // (8 * max(kept, 16)), lanes.WARP), 2)
    threads = max(power_of_2_within(min(wanted, width // 32, lanes.THREADS)), kept // slots)

    # A level costs no less than one round of all the threads, and pays if it keeps a quarter.
    candidates = max(slots * threads, 4 * kept)
    top, stored = power_of_2_within(width // candidates), [1]
    if 2 * rows * threads < _FULL_CARD and width >= _LONG_ROW * vector and top >= 16:
        while top > 4 * vector * stored[-1] or len(stored) == 1:
            stored.append(min(top, lanes.WARP * vector * stored[-1]))
        top = top if top >= 4 * stored[-1] else stored[-1]
    else:  # Larger groups leave fewer to sort, but more to read again.
        one_load = vector * min(threads, lanes.WARP)
        top = power_of_2_within(min(top, 2 * math.isqrt(width // kept), one_load))
    if top < 4:
        return Config(slots, threads, (1,), (), math.gcd(width, vector))

    spans = [1]  # In even steps from each stored span to the next.
    for low, high in itertools.pairwise(sorted({*stored, top})):
        bits = math.log2(high // low)
        levels = max(1, math.ceil((bits - 1) / math.log2(candidates // kept)))
        spans += [low << int(bits * n / levels) for n in range(1, levels + 1)]
    return Config(slots, threads, tuple(reversed(spans)), tuple(stored[1:]), vector)
