"""Thread block clusters that exchange tiles through distributed shared memory at every step.

In each *round*, every warpgroup sends one tile to every block, including its own, and then waits
for all the tiles sent to its block. Rounds alternate between two buffers. No other barrier is
needed: a peer sends round n + 2 only after it has received this block's round n + 1, and this block
sends round n + 1 only after it has read round n.

On a GPU, `st.async` stores into a peer's shared memory and an mbarrier counts the bytes.
`plgpu.async_store_smem` would add a GPU-wide fence for each peer. The interpreter supports neither,
so it follows the same protocol through global memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith

from pallas_kernels import ptx
from pallas_kernels.batching import with_vmap_size
from pallas_kernels.launch import PyTree, Ref, interpreted
from pallas_kernels.launch import launch as _launch
from pallas_kernels.recurrent import tiles
from pallas_kernels.recurrent.config import ROWS, UNITS, KernelOptions, warpgroups_for

_SCALAR = plgpu.Layout.WG_SPLAT(())
_TIMEOUT = 3  # Ticks of `%globaltimer_hi`, which last 4.3 s each.


class Exchange(NamedTuple):
    buffers: Ref  # [2, sender, warpgroup, UNITS, ROWS]. The interpreter adds a first axis: block.
    mbarriers: Ref  # One for each of the two buffers.
    block_barrier: Ref  # For `sync_block` in the interpreter. None on a GPU.
    warpgroup: Array | int  # `tiles.warpgroup()`, computed once outside the time loop.
    steps: int  # There is one more round than this.


def launch(
    kernel: Callable[[PyTree, PyTree, Exchange, KernelOptions], None],
    inputs: PyTree,
    out_type: PyTree,
    options: KernelOptions,
    *,
    like: jax.ShapeDtypeStruct,
    name: str,
) -> PyTree:
    """Run `kernel` with one warpgroup for each tile of `like`, whose shape is `[T, B, H]`."""
    steps, batch, hidden = like.shape
    warpgroups = warpgroups_for(hidden)
    clusters, blocks = pl.cdiv(batch, ROWS), hidden // (warpgroups * UNITS)
    buffers = 2, blocks, warpgroups, UNITS, ROWS
    if options.config.interpret:
        gmem = jax.ShapeDtypeStruct((clusters, blocks, *buffers), like.dtype)
        mbarriers = plgpu.ClusterBarrier(
            collective_axes=("block",), num_arrivals=warpgroups, num_barriers=2
        )
        scratch = None, mbarriers, plgpu.Barrier(num_arrivals=warpgroups)
    else:
        gmem = None
        scratch = plgpu.SMEM(buffers, like.dtype), plgpu.SMEM((2, 2), jnp.int32), None

    def body(
        inputs: PyTree, out: tuple[PyTree, Ref], buffers: Ref, mbarriers: Ref, barrier: Ref
    ) -> None:
        outputs, gmem = out
        if interpreted():
            buffers = gmem.at[lax.axis_index("cluster")]
        else:
            _init_mbarriers(mbarriers)
        exchange = Exchange(buffers, mbarriers, barrier, tiles.warpgroup(), steps)
        kernel(inputs, outputs, exchange, options)

    operands, tree = jax.tree.flatten(inputs)

    @with_vmap_size
    def run(_: int, *operands: Array) -> PyTree:
        return _launch(
            body,
            [tree.unflatten(operands)],
            (out_type, gmem),
            grid={"cluster": clusters},
            cluster={"block": blocks},
            warpgroups=warpgroups,
            scratch=scratch,
            name=name,
            interpret=options.config.interpret,
            approx_math=True,
        )[0]

    return run(*operands)


def send(exchange: Exchange, round_: Array | int, outgoing: Sequence[Array]) -> None:
    """Send `outgoing[n]` to block n.

    Every block must receive every round, even the last, or a tile could reach one that has exited.
    """
    stage, me = round_ & 1, (lax.axis_index("block"), exchange.warpgroup)
    outgoing = [tile.astype(exchange.buffers.dtype) for tile in outgoing]
    if interpreted():
        exchange.buffers[:, stage, *me] = jnp.stack(outgoing).mT
        plgpu.barrier_arrive(exchange.mbarriers.at[stage])
    else:
        _store_async(exchange.buffers.at[stage, *me], exchange.mbarriers.at[stage], outgoing)


def receive(exchange: Exchange, round_: Array | int, overlap: Sequence[Array] = ()) -> Ref:
    """Wait for a round, and return its tiles as `[sender, warpgroup, UNITS, ROWS]`.

    The tiles in `overlap` are computed before the wait, while the round is in flight.
    """
    stage = round_ & 1
    if interpreted():
        plgpu.barrier_wait(exchange.mbarriers.at[stage])
        received = exchange.buffers.at[lax.axis_index("block"), stage]
    else:
        if overlap:
            _compute_now(list(overlap))
        received = exchange.buffers.at[stage]
        size = received.size * received.dtype.itemsize
        _wait_mbarrier(exchange.mbarriers.at[stage], (round_ >> 1) & 1, size)
    return received


def sync_block(exchange: Exchange) -> None:
    """`__syncthreads`: make each warp's stores to shared memory visible to the whole block."""
    if not interpreted():
        ptx.inline()(lambda: ptx.run("bar.sync 0;"))()
    elif tiles.warpgroups() > 1:  # The interpreter runs a warpgroup as one thread.
        plgpu.barrier_arrive(exchange.block_barrier)
        plgpu.barrier_wait(exchange.block_barrier)


def _init_mbarriers(mbarriers: Ref) -> None:
    @ptx.inline((plgpu.RefType(),))
    def emit(mbarriers: Any) -> None:
        ptx.run(
            """.reg .pred leader;
            setp.eq.u32 leader, $1, 0;
            @leader mbarrier.init.shared::cta.b64 [$0], 1;
            @leader mbarrier.init.shared::cta.b64 [$0 + 8], 1;
            fence.mbarrier_init.release.cluster;
            barrier.cluster.arrive.aligned;
            barrier.cluster.wait.aligned;""",
            utils.memref_ptr(mbarriers),
            mgpu.thread_idx(),
        )

    emit(mbarriers)


def _store_async(place: Ref, mbarrier: Ref, outgoing: list[Array]) -> None:
    """Store `outgoing[n]` at `place` in block n. Each thread stores two adjacent elements."""
    size = 2 * place.dtype.itemsize

    @ptx.inline((plgpu.RefType(), plgpu.RefType(), [tiles.LAYOUT] * len(outgoing)))
    def emit(place: Any, mbarrier: Any, outgoing: list[Any]) -> None:
        thread = arith.remui(mgpu.thread_idx(), mgpu.c(128, ir.IntegerType.get_signless(32)))
        for block, tile in enumerate(outgoing):
            ptx.run(
                f""".reg .b32 place, arrival;
                mad.lo.u32 place, $2, {size}, $0;
                mapa.shared::cluster.u32 place, place, {block};
                mapa.shared::cluster.u32 arrival, $1, {block};
                st.async.shared::cluster.mbarrier::complete_tx::bytes.b{8 * size}
                    [place], $3, [arrival];""",
                utils.memref_ptr(place),
                utils.memref_ptr(mbarrier),
                thread,
                ptx.pack(ptx.scalars(tile)),
            )

    emit(place, mbarrier, outgoing)


def _compute_now(values: list[Array]) -> None:
    """ptxas delays arithmetic until its result is used, so use the values in a no-op sleep."""

    @ptx.inline(([tiles.LAYOUT] * len(values),))
    def emit(values: list[Any]) -> None:
        words = [word for value in values for word in ptx.words(value)]
        ptx.run(
            ".reg .pred rarely; setp.eq.u32 rarely, $0, 1; @rarely nanosleep.u32 0;",
            functools.reduce(arith.xori, words),
        )

    emit(values)


def _wait_mbarrier(mbarrier: Ref, parity: Array | int, size: int) -> None:
    """Wait until `size` bytes have arrived, which they may have done already.

    After a timeout, trap. A trap fails the launch, whereas spinning forever would hang the GPU.
    """

    @ptx.inline((plgpu.RefType(), _SCALAR))
    def emit(mbarrier: Any, parity: Any) -> None:
        ptx.run(
            f""".reg .pred leader, done, late;
            .reg .u32 start, waited;
            setp.eq.u32 leader, $2, 0;
            @leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};
            mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
            @done bra arrived;
            mov.u32 start, %globaltimer_hi;
            retry:
            mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
            @done bra arrived;
            mov.u32 waited, %globaltimer_hi;
            sub.u32 waited, waited, start;
            setp.ge.u32 late, waited, {_TIMEOUT};
            @!late bra retry;
            trap;
            arrived:""",
            utils.memref_ptr(mbarrier),
            parity.registers.item(),
            mgpu.thread_idx(),
        )

    emit(mbarrier, jnp.int32(parity))
