"""Emulates `load`, `store` and `syncthreads` in the interpreter, and raises on unsafe accesses.

The interpreter has no masked or gathered access, so each access copies the whole ref to NumPy.
Blocks run one after another, and ordered callbacks record what their threads do.
"""

import collections
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.lanes.races import AccessLog
from pallas_kernels.launch import PyTree, Ref
from pallas_kernels.sizes import BLOCK_SHARED_BYTES

_Kind = Literal["input", "output", "scratch", "scoped"]

_current = ContextVar["Emulator"]("emulator")
current = _current.get


class _Buffer(NamedTuple):
    kind: _Kind
    name: str


class _LaunchState:
    """What a launch has done so far on one device."""

    def __init__(self) -> None:
        self.block = 0
        self.by_blocks = AccessLog("blocks")
        self.by_threads = AccessLog("threads with no barrier between")
        self.written: dict[_Buffer, np.ndarray] = {}

    def begin_block(self, is_first: np.ndarray) -> None:
        if is_first:
            self.by_blocks.forget()
            self.written.clear()
        self.block += 1
        self.syncthreads()
        self.written = {b: x for b, x in self.written.items() if b.kind == "output"}

    def syncthreads(self) -> None:
        self.by_threads.forget()

    def access(
        self,
        buffer: _Buffer,
        memory: np.ndarray,
        offsets: np.ndarray,
        mask: np.ndarray,
        *,
        store: bool,
        in_place: bool,
    ) -> None:
        if buffer.kind == "input":
            return
        threads = np.flatnonzero(mask)[:, None]
        if buffer.kind == "scoped":
            # On a GPU every `run_scoped` gets the same bytes, so scopes must not nest.
            places = offsets * memory.itemsize // 4
            self.by_threads.add("scoped memory", BLOCK_SHARED_BYTES // 4, places, threads, store)
        else:
            self.by_threads.add(buffer.name, memory.size, offsets, threads, store)
        if buffer.kind == "output":
            self.by_blocks.add(buffer.name, memory.size, offsets, np.array(self.block), store)
        if in_place:
            return
        written = self.written.setdefault(buffer, np.zeros(memory.size, bool))
        if not store and not written[offsets].all():
            raise RuntimeError(f"a thread loads {buffer.name} where nothing was stored")
        if store and buffer.kind == "output" and written[offsets].any():
            raise RuntimeError(f"an element of {buffer.name} is stored twice")
        written[offsets] = True


class Emulator:
    """The emulated primitives of one kernel, for as long as the kernel is being traced."""

    def __init__(self, refs: dict[_Kind, PyTree], device: Sequence[Array]) -> None:
        self._device, self._states = device, collections.defaultdict(_LaunchState)
        # Holding each ref keeps its id from being reused.
        self._buffers: dict[int, tuple[Ref, _Buffer]] = {}
        for kind, tree in refs.items():
            for ref in jax.tree.leaves(tree, lambda x: hasattr(x, "shape")):
                self._name(ref, kind)

    def begin_block(self, is_first: Array) -> None:
        self._on_host(_LaunchState.begin_block, None, is_first)

    def syncthreads(self) -> None:
        self._on_host(_LaunchState.syncthreads, None)

    def load(
        self, ref: Ref, indices: Sequence[Array], mask: Array, filler: np.ndarray, in_place: bool
    ) -> list[Array]:
        buffer = self._find(ref, len(filler))
        if (buffer.kind == "output") != in_place:
            raise ValueError(f"outputs, and only they, are loaded in_place: see {buffer.name}")

        def gather(state: _LaunchState, memory: Any, indices: Any, mask: Any) -> np.ndarray:
            offsets = _offsets(memory.shape, indices, mask, len(filler))
            state.access(buffer, memory, offsets, mask, store=False, in_place=in_place)
            values = np.tile(filler, (len(mask), 1))
            values[mask] = memory.reshape(-1)[offsets]
            return values.T

        result = jax.ShapeDtypeStruct((len(filler), len(mask)), ref.dtype)
        return list(self._on_host(gather, result, ref[...], jnp.stack(indices), mask))

    def store(
        self,
        ref: Ref,
        indices: Sequence[Array],
        values: Sequence[Array],
        mask: Array,
        in_place: bool,
    ) -> None:
        buffer = self._find(ref, len(values))
        if buffer.kind == "input":
            raise ValueError(f"{buffer.name} must not be stored")

        def scatter(state: _LaunchState, memory: Any, indices: Any, mask: Any, values: Any) -> Any:
            offsets, flat = _offsets(memory.shape, indices, mask, len(values)), memory.reshape(-1)
            state.access(buffer, memory, offsets, mask, store=True, in_place=in_place)
            flat[offsets] = values.T[mask]
            if flat[offsets].tobytes() != values.T[mask].tobytes():
                raise RuntimeError(f"race: threads store different values in {buffer.name}")
            return flat.reshape(memory.shape)

        result = jax.ShapeDtypeStruct(ref.shape, ref.dtype)
        operands = ref[...], jnp.stack(indices), mask, jnp.stack(values)
        ref[...] = self._on_host(scatter, result, *operands)

    def _name(self, ref: Ref, kind: _Kind) -> None:
        number = sum(buffer.kind == kind for _, buffer in self._buffers.values())
        self._buffers[id(ref)] = ref, _Buffer(kind, f"{kind} {number}")

    def _find(self, ref: Ref, count: int) -> _Buffer:
        if id(ref) not in self._buffers:
            if not isinstance(ref, jax.Ref) or ref.at[...].memory_space != plgpu.SMEM:
                raise ValueError("a view would hide races: give the whole ref and all its indices")
            self._name(ref, "scoped")
        # The kernel's own arguments are views only under vmap.
        if not isinstance(ref, jax.Ref) and ref.size % count:
            raise IndexError(f"misaligned: vmap puts an example at every {ref.size} elements")
        return self._buffers[id(ref)][1]

    def _on_host(self, function: Callable[..., Any], result: Any, *args: Array) -> Any:
        states = self._states  # The callback outlives the trace, so it must not hold `self`.

        def call(device: Sequence[Array], *args: Array) -> Any:
            return function(states[tuple(map(int, device))], *map(np.array, args))

        return io_callback(call, result, self._device, *args, ordered=True)


def emulated(kernel: Callable[..., None], inputs: int, grid: Sequence[str]) -> Callable[..., None]:
    """Wrap `kernel` so that its primitives are emulated. Its first `inputs` refs are its inputs."""
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes

    def run(*refs: PyTree) -> None:
        emulator = Emulator(
            {"input": refs[:inputs], "output": refs[inputs], "scratch": refs[inputs + 1 :]},
            device=list(map(lax.axis_index, mesh_axes)),
        )
        emulator.begin_block(sum(map(lax.axis_index, grid), jnp.int32(0)) == 0)
        token = _current.set(emulator)
        try:
            kernel(*refs)
        finally:
            _current.reset(token)

    return run


def _offsets(shape: Sequence[int], indices: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    """The flat offsets that are accessed, as `[threads not masked off, count]`."""
    first = np.zeros(mask.sum(), np.int64)
    for size, index in zip(shape, indices, strict=True):
        first = first * size + index[mask]
    if ((first < 0) | (first + count > np.prod(shape))).any():
        raise IndexError(f"out of bounds: {count} elements at offsets {first} of {shape}")
    if (first % count).any():
        raise IndexError(f"misaligned: {count} elements at offsets {first} of {shape}")
    return first[:, None] + np.arange(count)
