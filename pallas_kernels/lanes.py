"""Programming a block thread by thread, for what Pallas lacks: masks, gathers and shuffles.

A *value* is a `[THREADS]` array with one element in each thread, and a *vector* is a list of
values. Elementwise `jnp` functions work on values, and a scalar may stand for one. All threads take
the same branches and loops. Each primitive is inline PTX on the card and has a stand-in for the
interpreter, where the threads move in step, so that a missing `sync` goes unnoticed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import checked_memory, ptx
from pallas_kernels.launch import PyTree, Ref, interpreted
from pallas_kernels.launch import launch as _launch

THREADS = 128
WARP = 32
VECTOR_BYTES = 16  # The most that a thread moves with one instruction.
LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), 1)
# Newer releases refuse to hand an input to inline code that might write it. Older ones cannot ask.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}

# To JAX's detector, every store would seem to cover its whole ref. The stand-in looks for races.
launch = functools.partial(_launch, detect_races=False)


def index() -> Array:
    """Each thread's number."""
    if interpreted():
        return lax.iota(jnp.int32, THREADS)
    return per_thread(lambda: [mgpu.thread_idx()], results=[jnp.int32])[0]


def full(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A scalar as a value. A loop or a branch that yields values must start from values."""
    value = jnp.broadcast_to(jnp.asarray(x, dtype), (THREADS,))
    return value if interpreted() else plgpu.layout_cast(value, LAYOUT)


def scalar(x: Array) -> Array:
    """A value that is equal in all threads as a scalar, which can steer a loop or a branch."""
    if interpreted():
        return jax.pure_callback(_only, jax.ShapeDtypeStruct((), x.dtype), x)

    @ptx.inline((LAYOUT,), plgpu.ShapeDtypeStruct((), x.dtype, plgpu.Layout.WG_SPLAT(())))
    def emit(x: Any) -> Any:
        return mgpu.FragmentedArray.splat(ptx.scalars(x)[0], (), is_signed=x.is_signed)

    return emit(full(x))


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` of an int32 that is not negative, which takes far fewer instructions."""
    quotient = lax.div(x.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor


def load(
    ref: Ref,
    indices: Sequence[ArrayLike],
    mask: ArrayLike = True,
    count: int = 1,
    fill: float = 0,
    *,
    view: DTypeLike | None = None,
    in_place: bool = False,
) -> list[Array]:
    """Each thread's `count` consecutive elements from `ref[indices]` on, or `fill` if masked off.

    Only the address matters: it must lie within `ref` and be a multiple of the size of the access,
    which is 2, 4, 8 or 16 bytes. `view` reads the same bytes as another type. An output may be
    loaded only if it is updated `in_place`.
    """
    indices, mask = [full(i, jnp.int32) for i in indices], full(mask)
    filler = np.full(count, fill, ref.dtype).view(view or ref.dtype)
    if interpreted():
        return checked_memory.load(ref, indices, mask, filler)
    words, bits = _words(ref.dtype, count)
    each, filler_word = len(filler) // words, filler.view(f"uint{bits}")[0]

    def emit(ref: Any, mask: ir.Value, *indices: ir.Value) -> list[ir.Value]:
        space = "shared" if utils.is_smem_ref(ref) else "global" if in_place else "global.nc"
        kind, registers = _operand(words, bits)
        loaded = utils.inline_ptx(
            "".join(f"mov.b{bits} ${n}, {filler_word};" for n in range(words))
            + f"@${words} ld.{space}{kind} {registers}, [${words + 1}];",
            mask,
            address(ref, indices),
            result_types=[ir.IntegerType.get_signless(bits)] * words,
            has_side_effects=space != "global.nc",
        )
        part = ir.VectorType.get((each,), utils.dtype_to_ir_type(filler.dtype))
        parts = [utils.bitcast(word, part) for word in loaded]
        return [vector.extract(p, [], [n]) for p in parts for n in range(each)]

    return per_thread(emit, mask, *indices, refs=[ref], results=[filler.dtype] * len(filler))


def store(
    ref: Ref,
    indices: Sequence[ArrayLike],
    values: Sequence[ArrayLike],
    mask: ArrayLike = True,
    *,
    in_place: bool = False,
) -> None:
    """The inverse of `load`, rounding to the type of `ref`.

    An element of global memory may be stored only once, which is checked unless `in_place`.
    """
    indices, mask = [full(i, jnp.int32) for i in indices], full(mask)
    values = [full(value, ref.dtype) for value in values]
    if interpreted():
        checked_memory.store(ref, indices, values, mask, in_place)
        return
    count = len(values)
    words, bits = _words(ref.dtype, count)

    def emit(ref: Any, mask: ir.Value, *rest: ir.Value) -> None:
        space, each = "shared" if utils.is_smem_ref(ref) else "global", count // words
        kind, registers = _operand(words, bits)
        ptx.run(
            f"@${words} st.{space}{kind} [${words + 1}], {registers};",
            *(ptx.pack(rest[n : n + each]) for n in range(0, count, each)),
            mask,
            address(ref, rest[count:]),
        )

    per_thread(emit, mask, *values, *indices, refs=[ref], writes=True)


def sync() -> None:
    """Wait for the whole block, whose stores to shared memory can then be loaded."""
    if not interpreted():
        per_thread(utils.warpgroup_barrier)


def shuffle(values: PyTree, lane: ArrayLike) -> PyTree:
    """The 32-bit values of the thread at `lane % WARP` in this thread's warp."""
    lane = full(lane, jnp.int32)
    if interpreted():
        source = (index() & -WARP) | (lane & (WARP - 1))
        return jax.tree.map(lambda x: x.at[source].get(mode="promise_in_bounds"), values)
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return jax.tree.map(lambda x: instruction(text, x.dtype, x, lane), values)


def ballot(flag: Array) -> Array:
    """A uint32 whose bit n is the flag of lane n in this thread's warp."""
    if interpreted():
        bits = flag.astype(jnp.uint32) << (index() & (WARP - 1)).astype(jnp.uint32)
        return jnp.repeat(bits.reshape(-1, WARP).sum(1, dtype=jnp.uint32), WARP)
    return instruction("vote.sync.ballot.b32 $0, $1, -1;", jnp.uint32, flag)


def count_ones(x: Array) -> Array:
    """How many of the 32 bits are set, as an int32."""
    if interpreted():
        return lax.population_count(x).astype(jnp.int32)
    return instruction("popc.b32 $0, $1;", jnp.int32, x)


def reduce(
    combine: Callable[[Array, Array], Array],
    values: Sequence[Array],
    width: int = THREADS,
    stride: int = 1,
) -> list[Array]:
    """Combine each 32-bit value over every `stride`th thread in a group of `width` neighbours.

    Both are powers of two, and `combine` is commutative. Every thread gets its group's result.
    """
    distances = [1 << n for n in range(stride.bit_length() - 1, width.bit_length() - 1)]
    if interpreted():
        x = jnp.stack(values)
        for distance in distances:
            x = combine(x, lax.rev(x.reshape(-1, 2, distance), [1]).reshape(x.shape))
        return list(x)
    for distance in distances:
        values = list(map(combine, values, _swap(values, distance)))
    return list(values)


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
        ([ref_type] * len(refs), [LAYOUT] * len(values)),
        [plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), LAYOUT) for dtype in results],
    )
    def wrapped(refs: list[Any], values: list[Any]) -> list[Any]:
        scalars = emit(*refs, *(ptx.scalars(value)[0] for value in values)) or []
        wrap = functools.partial(mgpu.FragmentedArray.splat, shape=(THREADS,))
        return [
            wrap(x, layout=LAYOUT.to_mgpu(), is_signed=utils.is_signed(dtype))
            for x, dtype in zip(scalars, results, strict=True)
        ]

    return wrapped(list(refs), [full(value) for value in values])


def address(ref: Any, indices: Sequence[ir.Value]) -> ir.Value:
    """Within `per_thread`, a pointer to an element. Offsets into global memory have 64 bits."""
    wide = ir.IntegerType.get_signless(64)
    strides, _ = ref.type.get_strides_and_offset()
    terms = [
        arith.muli(arith.extsi(wide, i), mgpu.c(stride, wide))
        for i, stride in zip(indices, strides, strict=True)
    ]
    offset = functools.reduce(arith.addi, terms)
    return utils.getelementptr(ptx.address(ref), [offset], ref.type.element_type)


def _swap(values: Sequence[Array], distance: int) -> list[Array]:
    """The values of the thread whose number differs in the one bit `distance`."""
    if distance < WARP:
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        return [instruction(text, x.dtype, x) for x in values]

    def scoped(shared: Ref) -> list[Array]:
        thread = index()
        for n, x in enumerate(values):
            store(shared, (n, thread), [x])
        sync()
        swapped = [load(shared, (n, thread ^ distance))[0] for n in range(len(values))]
        sync()  # The next scope reuses this memory.
        return swapped

    return pl.run_scoped(scoped, plgpu.SMEM((len(values), THREADS), values[0].dtype))


def _words(dtype: DTypeLike, count: int) -> tuple[int, int]:
    """How many registers hold `count` elements, and how many bits each has."""
    bits = 8 * jnp.dtype(dtype).itemsize * count
    return pl.cdiv(bits, 32), min(bits, 32)


def _operand(words: int, bits: int) -> tuple[str, str]:
    """The type of a load or a store, and its registers."""
    registers = ", ".join(f"${n}" for n in range(words))
    return (f".v{words}.b{bits}", f"{{{registers}}}") if words > 1 else (f".b{bits}", registers)


def _only(x: Array) -> np.ndarray:
    distinct = np.unique(x)
    if len(distinct) > 1:
        raise ValueError(f"the threads of a block disagree on a scalar: {distinct}")
    return distinct[0]
