"""The launch parameters of top-k, which depend only on the sizes."""

import itertools
import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.sizes import floor_power_of_2

_MAX_ITEMS = 8
MAX_K = _MAX_ITEMS * lanes.THREADS
_FULL_GPU = 2**16  # Threads that fill the GPU: about four blocks on each SM.
_LONG_ROW = 4096  # In vectors. For longer rows, a second launch beats one block reading alone.


class TopKTiling(NamedTuple):
    """Every number here is a power of two."""

    items: int  # The candidates that a thread sorts at a time.
    threads: int  # The threads that share one row.
    group_sizes: tuple[int, ...]  # The size of a group at each level, down to 1.
    precomputed: tuple[int, ...]  # The group sizes whose maxima get their own launch, ascending.
    vector: int  # The entries in one load.


def choose_tiling(rows: int, width: int, k: int, itemsize: int) -> TopKTiling:
    kept, vector = pl.next_power_of_2(k), lanes.VECTOR_BYTES // itemsize
    items = 4 if kept <= 4 else _MAX_ITEMS
    # Threads that share a row must merge their results. So use only enough threads to fill the GPU
    # and to read whole cache lines, and leave each thread a few rounds of work.
    wanted = max(_FULL_GPU // rows, min(width // (8 * max(kept, 16)), lanes.WARP), 2)
    threads = max(floor_power_of_2(min(wanted, width // 32, lanes.THREADS)), kept // items)

    # A level costs at least one round of all threads, and should discard 3/4 of its candidates.
    candidates = max(items * threads, 4 * kept)
    top, precomputed = floor_power_of_2(width // candidates), [1]
    if 2 * rows * threads < _FULL_GPU and width >= _LONG_ROW * vector and top >= 16:
        while top > 4 * vector * precomputed[-1] or len(precomputed) == 1:
            precomputed.append(min(top, lanes.WARP * vector * precomputed[-1]))
        top = top if top >= 4 * precomputed[-1] else precomputed[-1]
    else:  # Larger groups mean fewer candidates to sort, but more entries to read again.
        one_load = vector * min(threads, lanes.WARP)
        top = floor_power_of_2(min(top, 2 * math.isqrt(width // kept), one_load))
    if top < 4:
        return TopKTiling(items, threads, (1,), (), math.gcd(width, vector))

    group_sizes = [1]  # Grow by equal factors from each precomputed size to the next.
    for low, high in itertools.pairwise(sorted({*precomputed, top})):
        bits = math.log2(high // low)
        levels = max(1, math.ceil((bits - 1) / math.log2(candidates // kept)))
        group_sizes += [low << int(bits * n / levels) for n in range(1, levels + 1)]
    return TopKTiling(items, threads, tuple(reversed(group_sizes)), tuple(precomputed[1:]), vector)
