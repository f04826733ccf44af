"""The emulation of the per-thread primitives must catch each fault that we plant."""

import contextlib
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import lax
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from pallas_kernels import lanes
from pallas_kernels.lanes import load, store, syncthreads
from pallas_kernels.lanes.emulation import Emulator
from tests.gpu import interpreter

pytestmark = pytest.mark.skipif(jax.default_backend() == "gpu", reason="only the emulation checks")


@contextlib.contextmanager
def caught(message):
    try:
        with interpreter.without_waste(), pytest.raises(Exception, match=message):
            yield
    finally:
        dispatch.runtime_tokens.clear()
        gpu_callbacks.reset_gpu_interpret_mode_state()


def run(body):
    """Two blocks, in which `i` is a thread's number and `own` is its number among all."""

    def kernel(x, outputs, shared):
        i, block = lanes.thread_idx(), lax.axis_index("block")
        refs = {"x": x, "out": outputs[0], "total": outputs[1], "shared": shared}
        body(SimpleNamespace(**refs, i=i, block=block, own=block * 128 + i))

    def launch(x):
        outputs = jax.ShapeDtypeStruct(x.shape, x.dtype), x
        options = {"grid": {"block": 2}, "scratch": [plgpu.SMEM((128,), x.dtype)], "name": "test"}
        return lanes.launch(kernel, [x], outputs, interpret=True, **options)

    return jax.block_until_ready(jax.jit(launch)(np.zeros(256, np.float32)))


def show(k, mask=True):
    store(k.shared, [k.i], [k.i], mask)


FAULTS = {
    "out of bounds": lambda k: load(k.x, [k.i - 1]),
    "misaligned": lambda k: load(k.x, [k.i], count=2),
    "disagree": lambda k: store(k.out, [k.own], [lanes.scalar(k.i)]),
    "stored twice": lambda k: [store(k.out, [k.own], [n]) for n in range(2)],
    "different values": lambda k: store(k.out, [k.own & -2], [k.i]),
    "no barrier between: one loads scratch 0 where another stored": lambda k: (
        show(k),
        load(k.shared, [k.i ^ 1]),
    ),
    "no barrier between: one stores scratch 0 where another stored": lambda k: (
        show(k),
        store(k.shared, [k.i ^ 1], [0]),
    ),
    # The last to load is the one that then stores.
    "no barrier between: one stores scratch 0 where another loaded": lambda k: (
        show(k),
        syncthreads(),
        load(k.shared, [127]),
        show(k, k.i == 127),
    ),
    "no barrier between: one loads output 1 where another stored": lambda k: (
        store(k.total, [k.own], [1], in_place=True),
        load(k.total, [k.own ^ 1], in_place=True),
    ),
    # Only the block before did.
    "nothing was stored": lambda k: (show(k, k.block == 0), syncthreads(), load(k.shared, [k.i])),
    "blocks: one stores output 0 where another stored": lambda k: store(k.out, [k.i], [0]),
    "blocks: one loads output 1 where another stored": lambda k: (
        load(k.total, [k.i], in_place=True),
        store(k.total, [k.own], [1], in_place=True),
    ),
    "blocks: one stores output 1 where another loaded": lambda k: (
        load(k.total, [k.i + 128], in_place=True),
        store(k.total, [k.own], [1], in_place=True),
    ),
    "loaded in_place": lambda k: load(k.total, [k.own]),
    "must not be stored": lambda k: store(k.x, [k.own], [0]),
    "a view": lambda k: store(k.shared.at[:64], [0], [0]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_caught(message):
    with caught(message):
        run(FAULTS[message])


def test_a_thread_needs_no_sync_for_its_own_elements():
    def body(k):
        for _ in range(2):
            show(k)
            [before] = load(k.total, [k.own], in_place=True)
            store(k.total, [k.own], [before + load(k.shared, [k.i])[0]], in_place=True)

    with interpreter.without_waste():
        np.testing.assert_array_equal(run(body)[1], np.arange(256) % 128 * 2)


def test_an_example_that_vmap_leaves_misaligned_is_caught():
    def first_pair(x):
        def kernel(x, out):
            store(out, [0], load(x, [0], count=2))

        out = jax.ShapeDtypeStruct((2,), x.dtype)
        return lanes.launch(kernel, [x], out, grid={"block": 1}, name="test", interpret=True)

    with caught("misaligned"):
        jax.vmap(first_pair)(np.zeros((2, 3), np.float32))


@pytest.fixture
def drop_sync(monkeypatch):
    """Leave out the nth `syncthreads` that is traced."""

    def drop(n):
        calls, keep = itertools.count(), Emulator.syncthreads
        monkeypatch.setattr(Emulator, "syncthreads", lambda self: next(calls) == n or keep(self))

    return drop


def test_one_scope_must_be_done_before_the_next_reuses_its_memory(drop_sync):
    drop_sync(1)
    with caught("stores scoped memory where another loaded"):
        run(lambda k: [lanes.exchange([k.i], [k.i ^ 64]) for _ in range(2)])


# No other test has these shapes, so each kernel is traced afresh.
KERNELS = {
    "reduce": lambda **o: jaxops.reduce_sum(np.ones(4444, np.float32), **o),
    "sparse": lambda **o: jaxops.embedding_bag(
        np.ones((13, 4), np.float32), np.zeros((3, 11), np.int32), **o
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_drops_a_sync_is_caught(drop_sync, name):
    drop_sync(0)
    with caught("race between threads"):
        jax.block_until_ready(KERNELS[name](implementation="interpret"))
