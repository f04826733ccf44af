"""The kernel that narrows each row down, level by level, to its k best entries."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes
from pallas_kernels.launch import Ref
from pallas_kernels.top_k import network
from pallas_kernels.top_k.config import Config
from pallas_kernels.top_k.levels import Level, candidates, levels
from pallas_kernels.top_k.network import Entry, Run
from pallas_kernels.top_k.rows import Order

_HALF = 0xFFFF


def select(tiers: Mapping[int, Array], k: int, order: Order, config: Config) -> tuple[Array, Array]:
    """The bits and columns of the best entries of `tiers[1]`. `levels.py` explains the tiers."""
    height, width = tiers[1].shape
    slots, threads = config.slots, config.threads
    team = pl.cdiv(pl.next_power_of_2(k), slots)  # The threads that hold k entries between them.
    block_rows = lanes.THREADS // threads
    packed = order.size == 16 and width <= _HALF  # One word then holds a key and its position.
    nowhere = _HALF if packed else jnp.iinfo(jnp.int32).max

    def join(key: Array, position: Array) -> Entry:
        """The complement sends a tie to the lower position."""
        return ((key << 16) | (position ^ _HALF),) if packed else (key, ~position)

    def split(entry: Entry) -> tuple[Array, Array]:
        return (entry[0] >> 16, ~entry[0] & _HALF) if packed else (entry[0], ~entry[1])

    def kernel(tiers: Mapping[int, Ref], outputs: tuple[Ref, Ref], winners: Ref) -> None:
        own, lane = lanes.divide(lanes.index(), threads)
        number = lax.axis_index("block") * block_rows + own
        path = levels(tiers, jnp.minimum(number, height - 1), k, config)
        steps = [pl.cdiv(level.inside + level.outside, slots * threads) for level in path]
        zero = lanes.full(0, jnp.int32)
        blank = [join(zero, zero)] * slots

        def fetch(level: Level, step: Array) -> Run:
            return [join(*c) for c in candidates(level, step, winners, nowhere, order, config)]

        # The levels differ only in what they fetch. As a loop, they share one copy of the network.
        def narrow(depth: Array, _: Run) -> Run:
            count = lax.switch(depth, [functools.partial(jnp.int32, n) for n in steps])
            ways = [functools.partial(fetch, level) for level in path]
            fetch_here = functools.partial(lax.switch, depth, ways)
            run = network.best(fetch_here, count, blank, team, threads)
            if len(path) > 1:
                lanes.sync()
                _store(winners, own, lane, [split(entry)[1] for entry in run])
                lanes.sync()
            return run

        run = lax.fori_loop(jnp.int32(0), jnp.int32(len(path)), narrow, blank)
        keys, columns = zip(*map(split, run), strict=True)
        _store(outputs[0], number, lane, list(map(order.bits, keys)))
        _store(outputs[1], number, lane, columns)

    return lanes.launch(
        kernel,
        [tiers],
        tuple(jax.ShapeDtypeStruct((height, k), dtype) for dtype in (tiers[1].dtype, jnp.int32)),
        grid={"block": pl.cdiv(height, block_rows)},
        scratch=[plgpu.SMEM((block_rows, team * slots), jnp.int32)],
        name="top_k_select",
        interpret=config.interpret,
    )


def _store(matrix: Ref, number: Array, lane: Array, values: Sequence[Array]) -> None:
    """Write as much of a sorted run as a row of `matrix` holds."""
    height, width = matrix.shape
    vector = math.gcd(width, len(values), 4)
    for n in range(0, min(len(values), width), vector):
        rank = lane * len(values) + n
        mask = (number < height) & (rank < width)
        lanes.store(matrix, (number, rank), values[n : n + vector], mask)
