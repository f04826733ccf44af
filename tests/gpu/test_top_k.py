"""The top-k kernel against NumPy, bit for bit."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from pallas_kernels.top_k import op, plan, top_k
from pallas_kernels.top_k.tiling import TopKTiling, choose_tiling
from tests.support.ranking import assert_top_k, awkward_rows

ON_GPU = jax.default_backend() == "gpu"
X = np.random.default_rng(0).normal(size=(3, 4, 10)).astype(np.float32)

# Type, rows, width, k and `largest`. The rows repeat the twelve awkward kinds.
PROBLEMS = [
    ("float32", 1, 1, 1, True),
    ("float32", 131, 7, 7, False),
    ("bfloat16", 70, 64, 8, True),
    ("float16", 12, 1001, 1, False),
    ("float32", 12, 1003, 5, True),
    ("bfloat16", 12, 2051, 50, False),
    ("float32", 12, 300, 256, True),
]
if ON_GPU:
    PROBLEMS += [
        ("float32", 1, 5_000_011, 100, True),
        ("bfloat16", 12, 1_000_003, 256, False),
        ("float32", 64, 131072, 64, True),
        ("float16", 64, 131072, 256, True),
        ("bfloat16", 25, 65535, 17, True),
        ("bfloat16", 25, 65536, 17, False),
        ("float32", 13, 50257, 1, False),
        ("float32", 700, 50257, 50, True),
        ("bfloat16", 700, 50257, 50, True),
        ("float32", 2049, 32768, 256, False),
        ("float16", 4099, 4098, 64, False),
        ("float32", 4099, 4096, 2, True),
        ("float32", 9001, 1000, 33, True),
        ("float32", 65537, 64, 8, True),
        ("float16", 65537, 129, 3, True),
        ("float32", 200_001, 6, 2, False),
        ("float32", 40, 20011, 1000, True),
        ("bfloat16", 3000, 1024, 1024, False),
        ("float32", 3000, 5000, 300, True),
    ]


def assert_kinds(found, kinds, k, largest):
    """`found` is for rows that repeat `kinds`."""
    found = jax.tree.map(np.asarray, found)
    assert_top_k([part[: len(kinds)] for part in found], kinds, k, largest=largest)
    for part in found:
        assert part[len(kinds) :].tobytes() == part[: -len(kinds)].tobytes()


@pytest.mark.parametrize(("dtype", "rows", "width", "k", "largest"), PROBLEMS)
def test_values(kernel, dtype, rows, width, k, largest):
    kinds = awkward_rows(width, jnp.dtype(dtype))[:rows]
    x = np.resize(kinds, (rows, width))
    assert_kinds(jaxops.top_k(x, k, largest=largest, implementation=kernel), kinds, k, largest)


@pytest.mark.parametrize(
    ("dtype", "width", "k", "largest", "tiling"),
    [
        ("float32", 1003, 3, False, TopKTiling(4, 4, (128, 64, 4, 1), (8, 128), 4)),
        ("float16", 1000, 6, True, TopKTiling(4, 4, (32, 2, 1), (), 8)),
        ("bfloat16", 65537, 2, True, TopKTiling(4, 128, (256, 1), (256,), 8)),
        ("float32", 21, 16, True, TopKTiling(4, 4, (8, 1), (), 4)),
    ],
    ids=["maxima of maxima", "aligned", "too wide to pack", "fewer groups than k"],
)
def test_the_launches_of_large_problems(kernel, dtype, width, k, largest, tiling, monkeypatch):
    x = awkward_rows(width, jnp.dtype(dtype))
    x = x[[0, 2, 9]] if width > 2**16 else x
    monkeypatch.setattr(op, "choose_tiling", lambda *_: tiling)
    config = plan(dtype=dtype, rows=len(x), width=width, k=k, interpret=kernel == "interpret")
    select = jax.jit(functools.partial(top_k, k=k, largest=largest, config=config))
    assert_top_k(select(x), x, k, largest=largest)


@pytest.mark.oldest_jax
def test_one_configuration_serves_any_shape_and_k(kernel):
    config = plan(dtype="float32", rows=64, width=2**17, k=1, interpret=kernel == "interpret")
    select = jax.jit(functools.partial(top_k, largest=True, config=config), static_argnames="k")
    x = awkward_rows(13, np.float32).reshape(3, 4, 13)
    for part, k in (x, 5), (x[:0], 2), (x, 0):
        assert_top_k(select(part, k=k), part, k)
    for shape, k, reason in ((2**15 + 1, 2**15, 2), 1, "1073741824 rows"), ((2000,), 1025, "1024"):
        with pytest.raises(ValueError, match=f"at most {reason}"):
            select.eval_shape(jax.ShapeDtypeStruct(shape, np.float32), k=k)


def test_another_axis_under_strict_promotion_in_64_bit_mode(kernel):
    x = awkward_rows(1501, np.float16).reshape(2, 6, -1).swapaxes(1, 2)
    strict = jax.numpy_dtype_promotion("strict")
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), strict:
        assert_top_k(jaxops.top_k(x, 2, axis=1, implementation=kernel), x, 2, axis=1)


def test_derivatives_through_vmap_and_scan(kernel):
    def loss(x):
        return (jaxops.top_k(x, 2, implementation=kernel)[0] ** 2).sum()

    def total(x):
        return lax.map(jax.vmap(loss), x).sum()

    grad, curvature = jax.jit(lambda x: jax.jvp(jax.grad(total), (x,), (jnp.ones_like(x),)))(X)
    chosen = np.sort(X)[..., -2:-1] <= X
    np.testing.assert_array_equal(grad, 2 * X * chosen)
    np.testing.assert_array_equal(curvature, 2 * chosen)
    assert [choice[:2] for choice in jaxops.explain(jax.grad(total), X)] == [("top_k", kernel)]


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "reason"),
    [
        ((2, 9), "int32", 2, "not int32"),
        ((2, 2000), "float32", 1025, "at most 1024 entries"),
        ((2**30 + 1, 2), "float32", 1, "at most 1073741824 rows"),
    ],
)
def test_what_is_declined(shape, dtype, k, reason):
    select = functools.partial(jaxops.top_k, k=k, implementation="interpret")
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(select, jax.ShapeDtypeStruct(shape, dtype))


def test_every_tiling_fits_reads_at_most_twice_and_stores_little():
    sizes = sorted({2**n + extra for n in range(31) for extra in (0, 1, 2**n // 2)})
    ks = [k for k in sizes if k <= 1024]
    for itemsize, rows, width, k in itertools.product((4, 2), (1, 300, 10**6), sizes, ks):
        if k <= width:
            tiling = choose_tiling(rows, width, k, itemsize)
            assert k <= tiling.items * tiling.threads
            assert sum(k * size for size in tiling.group_sizes[:-1]) <= width
            for size in tiling.group_sizes:  # One warp's load must cover a group.
                stride = max(n for n in (1, *tiling.precomputed) if n <= size)
                assert size // stride <= tiling.vector * min(tiling.threads, 32)
            assert sum(1 / size for size in tiling.precomputed) <= 1 / 15


if ON_GPU:

    def test_entries_past_two_to_the_31(kernel):
        rows, width = 2**14 + 3, 2**17 + 1

        @jax.jit
        def peaks():
            row, column = (lax.broadcasted_iota(jnp.int32, (rows, width), n) for n in (0, 1))
            x = -jnp.abs(column - 7 * row).astype(jnp.bfloat16)
            return jaxops.top_k(x, 3, implementation=kernel)[1]

        expected = 7 * np.arange(1, rows)[:, None] + [0, -1, 1]
        np.testing.assert_array_equal(peaks()[1:], expected)

    def test_the_longest_row(kernel):
        places = np.array([2**31 - 2, 2**31 - 9, 2**30 + 1, 0], np.int32)

        @jax.jit
        def peaks():
            x = jnp.zeros(2**31 - 1, jnp.float16).at[places].set(np.float16([4, 3, 2, 1]))
            return jaxops.top_k(x, 6, implementation=kernel)[1]

        assert peaks().tolist() == [*places, 1, 2]
