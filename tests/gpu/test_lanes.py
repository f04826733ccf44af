"""The per-thread primitives against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes

ON_GPU = jax.default_backend() == "gpu"
THREAD = np.arange(lanes.THREADS)


def run(body, x, out_type, kernel, **options):
    options |= {"grid": {"block": 2}, "name": "test", "interpret": kernel == "interpret"}
    return jax.jit(lambda x: lanes.launch(body, [x], out_type, **options))(x)


def mirror(x, count, kernel):
    """Reverse the order of each row's 128 vectors, of which those past the 100th are -2."""

    def body(x, out, shared):
        row, thread = lax.axis_index("block"), lanes.thread_idx()
        vector = lanes.load(x, (row, thread * count), thread < 100, count, fill=-2)
        lanes.store(shared, (thread * count,), vector)
        lanes.syncthreads()
        vector = lanes.load(shared, ((127 - thread) * count,), count=count)
        lanes.store(out, (row, thread * count), vector, thread < 120)

    out_type = jax.ShapeDtypeStruct((2, 120 * count), x.dtype)
    return run(body, x, out_type, kernel, scratch=[plgpu.SMEM((128 * count,), x.dtype)])


def exchange(x, kernel):
    def body(x, out):
        row, thread = lax.axis_index("block"), lanes.thread_idx()
        [x] = lanes.load(x, (row, thread))
        results = [
            lanes.shuffle(x, thread * 3),
            lanes.ballot(x > 50).astype(jnp.int32),
            *lanes.reduce(jnp.add, [x], 8),
            *lanes.reduce(jnp.add, [x, -x], stride=4),
            *lanes.reduce(jnp.add, [x], 64),
            lanes.scalar(*lanes.reduce(jnp.maximum, [x])),
            lanes.divide(x, 7)[1],
        ]
        for n, result in enumerate(results):
            lanes.store(out, (n, row, thread), [result])

    return run(body, x, jax.ShapeDtypeStruct((8, 2, 128), jnp.int32), kernel)


ACCESSES = [("bfloat16", 8), ("float16", 1), ("int32", 2)]
if ON_GPU:
    ACCESSES += [("bfloat16", 1), ("bfloat16", 2), ("float16", 4), ("float32", 1), ("float32", 4)]


@pytest.mark.parametrize(("dtype", "count"), ACCESSES)
def test_masked_vectors_move_through_shared_memory(kernel, dtype, count):
    x = np.random.default_rng(0).integers(100, size=(2, 100, count)).astype(jnp.dtype(dtype))
    expected = np.concatenate([np.full_like(x[:, :28], -2), x[:, :7:-1]], 1)
    assert (mirror(x.reshape(2, -1), count, kernel) == expected.reshape(2, -1)).all()


@pytest.mark.oldest_jax
@pytest.mark.skipif(jax.device_count() < 2, reason="it needs two devices")
def test_devices_and_examples_do_not_race_with_each_other(kernel):
    x = np.random.default_rng(0).integers(100, size=(4, 2, 100), dtype=np.int32)
    both = jax.vmap(lambda x: mirror(x, 1, kernel))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])):
        rows = jax.P("data")
        mirrored = jax.jit(jax.shard_map(both, out_specs=rows))(jax.device_put(x, rows))
    np.testing.assert_array_equal(np.asarray(mirrored)[..., 28:], x[..., :7:-1])


def test_threads_exchange_values(kernel):
    x = np.random.default_rng(0).integers(100, size=(2, 128), dtype=np.int32)
    strided = np.tile(x.reshape(2, 32, 4).sum(1), 32)
    expected = [
        x[:, THREAD // 32 * 32 + THREAD * 3 % 32],
        np.packbits(x > 50, axis=1, bitorder="little").view(np.int32).repeat(32, 1),
        x.reshape(2, 16, 8).sum(2).repeat(8, 1),
        strided,
        -strided,
        x.reshape(2, 2, 64).sum(2).repeat(64, 1),
        x.max(1, keepdims=True).repeat(128, 1),
        x % 7,
    ]
    np.testing.assert_array_equal(exchange(x, kernel), expected)


def add_words(x, total, kernel):
    """Add `x` to a total, and count the bits that are set."""

    def body(x, outputs):
        at = lax.axis_index("block") * 128 + lanes.thread_idx()
        [word] = lanes.load(x, [at])
        [old] = lanes.load(outputs[0], [at], in_place=True)
        lanes.store(outputs[0], [at], [old + word], at < 200, in_place=True)
        lanes.store(outputs[1], [at], [lanes.popcount(word)])

    return run(body, x, (total, jax.ShapeDtypeStruct((256,), jnp.int32)), kernel)


def test_an_output_is_updated_in_place(kernel):
    words, total = np.random.default_rng(0).integers(2**32, size=(2, 256), dtype=np.uint32)
    updated, ones = add_words(words, jnp.asarray(total), kernel)
    np.testing.assert_array_equal(updated, total + words * (np.arange(256) < 200))
    np.testing.assert_array_equal(ones, [int(word).bit_count() for word in words])
