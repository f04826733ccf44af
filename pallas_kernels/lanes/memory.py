"""Per-thread loads and stores, in global and in shared memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import launch as launching
from pallas_kernels import ptx
from pallas_kernels.lanes import emulation
from pallas_kernels.lanes.values import full, per_thread
from pallas_kernels.launch import PyTree, Ref, interpreted

VECTOR_BYTES = 16  # The most that a thread moves with one instruction.


def launch(
    kernel: Callable[..., None], inputs: Sequence[PyTree], out_type: PyTree, **options: Any
) -> PyTree:
    """`pallas_kernels.launch.launch`, for a kernel that uses `load`, `store` and `syncthreads`."""
    if options["interpret"]:
        kernel = emulation.emulated(kernel, len(inputs), tuple(options["grid"]))
    # JAX's race detector is off, because it would see each emulated store cover the whole ref.
    return launching.launch(kernel, inputs, out_type, detect_races=False, **options)


def load(
    ref: Ref,
    indices: Sequence[ArrayLike],
    mask: ArrayLike = True,
    count: int = 1,
    fill: float = 0,
    *,
    in_place: bool = False,
) -> list[Array]:
    """Load `count` consecutive elements from `ref[indices]` on, or `fill` where `mask` is false.

    An access is 2, 4, 8 or 16 bytes. Only its flat address is checked, which must be inside `ref`
    and aligned to that size. An output may be loaded only if it is updated `in_place`.
    """
    indices, mask = [full(i, jnp.int32) for i in indices], full(mask)
    filler = np.full(count, fill, ref.dtype)
    if interpreted():
        return emulation.current().load(ref, indices, mask, filler, in_place)
    words, bits = _words(ref.dtype, count)
    each, filler_word = count // words, filler.view(f"uint{bits}")[0]

    def emit(ref: Any, mask: ir.Value, *indices: ir.Value) -> list[ir.Value]:
        space = "shared" if utils.is_smem_ref(ref) else "global" if in_place else "global.nc"
        kind, registers = _operand(words, bits)
        loaded = utils.inline_ptx(
            "".join(f"mov.b{bits} ${n}, {filler_word};" for n in range(words))
            + f"@${words} ld.{space}{kind} {registers}, [${words + 1}];",
            mask,
            _address(ref, indices),
            result_types=[ir.IntegerType.get_signless(bits)] * words,
            has_side_effects=space != "global.nc",
        )
        part = ir.VectorType.get((each,), utils.dtype_to_ir_type(filler.dtype))
        parts = [utils.bitcast(word, part) for word in loaded]
        return [vector.extract(p, [], [n]) for p in parts for n in range(each)]

    return per_thread(emit, mask, *indices, refs=[ref], results=[filler.dtype] * count)


def store(
    ref: Ref,
    indices: Sequence[ArrayLike],
    values: Sequence[ArrayLike],
    mask: ArrayLike = True,
    *,
    in_place: bool = False,
) -> None:
    """Store consecutive elements, rounded to the type of `ref`, under the same rules as `load`.

    Unless `in_place`, the interpreter checks that each element of an output is stored only once.
    """
    indices, mask = [full(i, jnp.int32) for i in indices], full(mask)
    values = [full(value, ref.dtype) for value in values]
    if interpreted():
        emulation.current().store(ref, indices, values, mask, in_place)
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
            _address(ref, rest[count:]),
        )

    per_thread(emit, mask, *values, *indices, refs=[ref], writes=True)


def syncthreads() -> None:
    """`__syncthreads`. Call it between a store and another thread's access to the same address."""
    if interpreted():
        emulation.current().syncthreads()
    else:
        per_thread(utils.warpgroup_barrier)


def _address(ref: Any, indices: Sequence[ir.Value]) -> ir.Value:
    """A pointer to an element. Offsets into global memory have 64 bits."""
    wide = ir.IntegerType.get_signless(64)
    strides, _ = ref.type.get_strides_and_offset()
    terms = [
        arith.muli(arith.extsi(wide, i), mgpu.c(stride, wide))
        for i, stride in zip(indices, strides, strict=True)
    ]
    offset = functools.reduce(arith.addi, terms)
    return utils.getelementptr(utils.memref_ptr(ref), [offset], ref.type.element_type)


def _words(dtype: DTypeLike, count: int) -> tuple[int, int]:
    """How many registers hold `count` elements, and how many bits each has."""
    bits = 8 * jnp.dtype(dtype).itemsize * count
    return pl.cdiv(bits, 32), min(bits, 32)


def _operand(words: int, bits: int) -> tuple[str, str]:
    """The PTX type suffix of a load or a store, and its register operand."""
    registers = ", ".join(f"${n}" for n in range(words))
    return (f".v{words}.b{bits}", f"{{{registers}}}") if words > 1 else (f".b{bits}", registers)
