"""A block's share of the recurrent product, with its weights on chip for the whole sequence.

The weights are the left operand and the batch is the right one, because the tensor cores need 16
rows but only 8 columns. `mma` takes both from registers, so unlike `wgmma` it needs no fence
between the arrival of a tile and its use.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import ptx
from pallas_kernels.launch import Ref, interpreted
from pallas_kernels.lstm import tiles
from pallas_kernels.lstm.config import ROWS, UNITS, panels_within

Pair = tuple[Array, Array]  # One instruction yields a part of two tiles.
Result = TypeVar("Result")

_PANEL = plgpu.Layout.MMA_LHS(jnp.uint16)
_CHAINS = 4  # Independent sums that it takes to keep the tensor cores busy.


class Weights(NamedTuple):
    """A block's `[2 * UNITS, UNITS]` panels: the first in registers, the rest in shared memory."""

    held: list[Array]
    shared: list[Ref]


def to_panels(weights: Array) -> Array:
    """Turn `[block, output tile, unit, input tile, unit]` into `[block, panel, 2 * UNITS, UNITS]`.

    A panel takes one input tile to a pair of output tiles, whose rows alternate in eights. It is
    stored as 16-bit words: Mosaic has no layout for TF32, but a pair of halves goes to the very
    register that a TF32 value should.
    """
    if weights.dtype == jnp.float32:  # The tensor cores would truncate.
        weights = lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=10)
    blocks, outputs, _, inputs, _ = weights.shape
    split = weights.reshape(blocks, outputs // 2, 2, UNITS // 8, 8, inputs, UNITS)
    panels = lax.bitcast_convert_type(split.transpose(0, 5, 1, 3, 2, 4, 6), jnp.uint16)
    return panels.reshape(blocks, inputs * outputs // 2, 2 * UNITS, -1)


def with_weights(
    panels: Ref, dtype: DTypeLike, registers: int, body: Callable[[Weights], Result]
) -> Result:
    """Bring this block's panels on chip, and keep them there while `body` runs."""
    panels = panels.at[lax.axis_index("block")]
    count = min(panels.shape[0], panels_within(registers, dtype))
    held = [plgpu.load(panels.at[n], layout=_PANEL, optimized=False) for n in range(count)]
    rest = panels.shape[0] - count
    if not rest:
        return body(Weights(held, []))

    def scoped(shared: Ref, ready: Ref) -> Result:
        plgpu.copy_gmem_to_smem(panels.at[pl.ds(count, rest)], shared, ready)
        plgpu.barrier_wait(ready)
        return body(Weights(held, [shared.at[n] for n in range(rest)]))

    shared = tiles.buffer((rest, *panels.shape[1:]), panels.dtype)
    return pl.run_scoped(scoped, shared, plgpu.Barrier())


def multiply(weights: Weights, inputs: Sequence[Ref]) -> list[Array]:
    """The output tiles, in float32, for inputs that are `[UNITS, ROWS]` in shared memory."""
    dtype = inputs[0].dtype
    accumulate = _simulated_mma if interpreted() else _mma
    pairs = (len(weights.held) + len(weights.shared)) // len(inputs)
    ways = pl.cdiv(_CHAINS, pairs)
    sums = [[(tiles.zeros(), tiles.zeros())] * ways for _ in range(pairs)]
    for k, tile in enumerate(inputs):
        operand = plgpu.load(tile, layout=_operand_layout(dtype), optimized=False)
        for p, partial in enumerate(sums):
            panel = _panel(weights, k * pairs + p)
            partial[k % ways] = accumulate(partial[k % ways], panel, operand)
    return [total(terms) for partial in sums for terms in zip(*partial, strict=True)]


def total(terms: Sequence[Array]) -> Array:
    """A pairwise sum, which has the shortest chain of additions."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]


def _panel(weights: Weights, n: int) -> Array:
    if n < len(weights.held):
        return weights.held[n]
    return plgpu.load(weights.shared[n - len(weights.held)], layout=_PANEL, optimized=False)


def _operand_layout(dtype: jnp.dtype) -> Any:
    if dtype != jnp.float32:
        return plgpu.Layout.MMA_RHS(dtype)
    return plgpu.Layout.TILED(  # Lane 4g + t of every warp holds rows t, t + 4, ... of column g.
        plgpu.Tiling(((4, ROWS), (1,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2, -3),
        vector_dim=-1,
    )


def _simulated_mma(sums: Pair, panel: Array, operand: Array) -> Pair:
    words = panel.reshape(2 * UNITS, UNITS, -1)
    panel = lax.bitcast_convert_type(words, operand.dtype).reshape(2 * UNITS, UNITS)
    product = jnp.dot(panel, operand, preferred_element_type=jnp.float32).reshape(-1, 2, 8, ROWS)
    first, second = (product[:, half].reshape(UNITS, ROWS).T for half in range(2))
    return sums[0] + first, sums[1] + second


def _mma(sums: Pair, panel: Array, operand: Array) -> Pair:
    """`plgpu.mma` has no TF32, and its result cannot be split into two tiles."""
    dtype = operand.dtype
    shape, kind = {"bfloat16": ("k16", "bf16"), "float16": ("k16", "f16")}.get(
        dtype.name, ("k8", "tf32")
    )
    instruction = (
        f"mma.sync.aligned.m16n8{shape}.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @ptx.inline(
        (tiles.LAYOUT, tiles.LAYOUT, _PANEL, _operand_layout(dtype)),
        (plgpu.ShapeDtypeStruct((ROWS, UNITS), sums[0].dtype, tiles.LAYOUT),) * 2,
    )
    def emit(first: Any, second: Any, panel: Any, operand: Any) -> tuple[Any, Any]:
        c, a, b = ptx.scalars(first) + ptx.scalars(second), ptx.words(panel), ptx.words(operand)
        if kind == "tf32":
            b = [ptx.compute("cvt.rn.tf32.f32 $0, $1;", word, like=[word])[0] for word in b]
        for k in range(len(b) // 2):
            c = ptx.compute(instruction, *a[4 * k : 4 * k + 4], *b[2 * k : 2 * k + 2], *c, like=c)
        return ptx.with_scalars(first, c[:2]), ptx.with_scalars(second, c[2:])

    return emit(*sums, panel, operand)
