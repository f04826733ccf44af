"""Per-thread values, and the operations on them that need no other thread."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import ptx
from pallas_kernels.launch import Ref, interpreted

THREADS = 128
WARP = 32
Vector = list[Array]
_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), 1)
# Newer jax passes an input to inline code only as read-only. Older jax has no such flag.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def thread_idx() -> Array:
    """`threadIdx.x`."""
    if interpreted():
        return lax.iota(jnp.int32, THREADS)
    return per_thread(lambda: [mgpu.thread_idx()], results=[jnp.int32])[0]


def full(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Broadcast a scalar to a value, as the initial carry of a loop or a branch must be."""
    value = jnp.broadcast_to(jnp.asarray(x, dtype), (THREADS,))
    return value if interpreted() else plgpu.layout_cast(value, _LAYOUT)


def scalar(x: Array) -> Array:
    """Turn a value that is uniform across the block into a scalar, for use in control flow."""
    if interpreted():
        return jax.pure_callback(_uniform_value, jax.ShapeDtypeStruct((), x.dtype), x)

    @ptx.inline((_LAYOUT,), plgpu.ShapeDtypeStruct((), x.dtype, plgpu.Layout.WG_SPLAT(())))
    def emit(x: Any) -> Any:
        return mgpu.FragmentedArray.splat(ptx.scalars(x)[0], (), is_signed=x.is_signed)

    return emit(full(x))


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` of a non-negative int32. Unsigned division takes far fewer instructions."""
    quotient = lax.div(x.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor


def popcount(x: Array) -> Array:
    """`__popc`: how many of the 32 bits are set, as an int32."""
    if interpreted():
        return lax.population_count(x).astype(jnp.int32)
    return instruction("popc.b32 $0, $1;", jnp.int32, x)


def instruction(text: str, dtype: DTypeLike, *values: ArrayLike) -> Array:
    """One pure PTX instruction, whose result is `$0`."""

    def emit(*operands: ir.Value) -> Sequence[ir.Value]:
        results = [utils.dtype_to_ir_type(dtype)]
        return utils.inline_ptx(text, *operands, result_types=results, convergent=True)

    return per_thread(emit, *values, results=[dtype])[0]


def per_thread(
    emit: Callable[..., Sequence[ir.Value] | None],
    *values: ArrayLike,
    refs: Sequence[Ref] = (),
    writes: bool = False,
    results: Sequence[DTypeLike] = (),
) -> list[Array]:
    """Call `emit(*refs, *values)` on a thread's MLIR scalars. It returns scalars for `results`."""
    ref_type = plgpu.RefType() if writes else plgpu.RefType(**_READ_ONLY)

    @ptx.inline(
        ([ref_type] * len(refs), [_LAYOUT] * len(values)),
        [plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), _LAYOUT) for dtype in results],
    )
    def wrapped(refs: list[Any], values: list[Any]) -> list[Any]:
        scalars = emit(*refs, *(ptx.scalars(value)[0] for value in values)) or []
        wrap = functools.partial(mgpu.FragmentedArray.splat, shape=(THREADS,))
        return [
            wrap(x, layout=_LAYOUT.to_mgpu(), is_signed=utils.is_signed(dtype))
            for x, dtype in zip(scalars, results, strict=True)
        ]

    return wrapped(list(refs), [full(value) for value in values])


def _uniform_value(x: Array) -> np.ndarray:
    distinct = np.unique(x)
    if len(distinct) > 1:
        raise ValueError(f"the threads of a block disagree on a scalar: {distinct}")
    return distinct[0]
