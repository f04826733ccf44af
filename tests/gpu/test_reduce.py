"""The row and column kernels against NumPy. Sums of small integers are exact in any order."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import reduce as package
from pallas_kernels.options import KernelConfig
from pallas_kernels.reduce import op, tiling

ON_GPU = jax.default_backend() == "gpu"
OPS = {"sum": jaxops.reduce_sum, "max": jaxops.reduce_max, "min": jaxops.reduce_min}

CASES = [
    ("sum", "float32", (2, 17_001), 1),  # Split, and with unaligned ends.
    ("max", "bfloat16", (37, 101), 1),
    ("min", "float16", (300, 3), 1),
    ("sum", "bfloat16", (7, 2, 8), (1, 2)),
    ("sum", "float16", (9005, 3), 0),  # Rows are merged, and five are left over.
    ("sum", "float32", (4201, 4), 0),  # Split.
    ("max", "float32", (3, 50, 24), 1),
    ("min", "bfloat16", (19, 131), 0),
    ("sum", "bfloat16", (3, 9, 16), 1),
    ("max", "float32", (3, 1, 7), None),
]
if ON_GPU:
    SHAPES = [(1, 7), (2, 2), (129, 17), (1031, 67), (3, 1_000_003), (1_000_003, 3), (300_000, 16)]
    SHAPES += [(2053, 4099), (4096, 2048), (33, 250_002), (70_001, 6, 10), (50, 300, 264)]
    SHAPES += [(3, 70_002, 5), (2, 70_001, 3)]
    KINDS, TYPES = list(OPS), ["float32", "bfloat16", "float16"]
    CASES += [
        (KINDS[(n // 3 + axis) % 3], TYPES[(n + axis) % 3], shape, axis)
        for n, shape in enumerate(SHAPES)
        for axis in range(len(shape))
    ]


def example(kind, dtype, shape):
    """Maxima are of negative numbers and minima of positive ones, so that a stray 0 shows."""
    random = np.random.default_rng(0)
    if kind == "sum":
        return random.integers(-7, 8, shape).astype(jnp.dtype(dtype))
    return (random.lognormal(size=shape) * (-1 if kind == "max" else 1)).astype(jnp.dtype(dtype))


def check(kind, x, axis, kernel):
    result = OPS[kind](x, axis, implementation=kernel)
    with np.errstate(invalid="ignore"):
        expected = getattr(np, kind)(x.astype(np.float32), axis).astype(x.dtype)
    assert result.dtype == x.dtype
    np.testing.assert_array_equal(np.float32(result), np.float32(expected), strict=True)


@pytest.mark.parametrize(("kind", "dtype", "shape", "axis"), CASES, ids=str)
def test_values_then_nan_and_infinities(kernel, kind, dtype, shape, axis):
    x = example(kind, dtype, shape)
    check(kind, x, axis, kernel)
    x.flat[[0, -1, x.size // 2, x.size // 3]] = np.inf, np.nan, -np.inf, -np.nan
    check(kind, x, axis, kernel)


def test_many_short_rows_and_columns_are_taken_several_at_once(kernel, monkeypatch):
    monkeypatch.setattr(tiling, "_BYTES_IN_FLIGHT", 2**14)  # A small array now fills the card.
    for shape in (139, 17), (301, 2, 4):
        check("sum", example("sum", "float32", shape), 1, kernel)


@pytest.mark.oldest_jax
def test_16_bit_sums_are_rounded_only_once(kernel):
    x = np.ones((301, 2, 5), jnp.bfloat16)
    x[:, :, 1:] = [0, 0, 0, -1]
    x[0, :, 4] = 0  # The first pass gives 301 and -300, and bfloat16 has no 301.
    assert jaxops.reduce_sum(x, (0, 2), implementation=kernel).tolist() == [1, 1]


def test_transforms(kernel):
    x = example("sum", "float32", (2, 3, 5))  # With ties, and rows that vmap leaves unaligned.

    def everything(implementation, x):
        def loss(x):
            total = jaxops.reduce_sum(x, 0, keepdims=True, implementation=implementation)
            return (total**2).sum() * jaxops.reduce_max(x, 1, implementation=implementation)[0]

        scanned = jax.value_and_grad(lambda x: jax.lax.map(loss, x).sum())(x)
        return jax.vmap(jax.value_and_grad(loss), 1)(x), scanned, jax.hessian(loss)(x[0])

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        ours, plain = (jax.jit(functools.partial(everything, i))(x) for i in (kernel, "xla"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, strict=True), ours, plain)


@pytest.mark.parametrize("kind", OPS)
def test_a_gradient_keeps_the_kernel_and_is_explained_once(kind, monkeypatch):
    step = jax.value_and_grad(lambda x: OPS[kind](x, implementation="pallas"))
    gpu = types.SimpleNamespace(platform="gpu", device_kind="a card")
    monkeypatch.setattr("jaxops._dispatch.target._find_device", lambda _: gpu)
    x = jnp.ones((4, 4))
    assert list(jaxops.explain(step, x)) == [(f"reduce_{kind}", "pallas", "requested")]
    assert "mosaic_gpu" in jax.jit(step).trace(x).lower(lowering_platforms=("cuda",)).as_text()


def test_nothing_to_reduce_needs_no_launch():
    for kind, identity in {"sum": 0, "max": -np.inf, "min": np.inf}.items():
        reduce = functools.partial(OPS[kind], implementation="interpret")
        assert reduce(np.zeros((1, 0), np.float32), 1).tolist() == [identity]
        assert reduce(np.float32([[3]]), 1).tolist() == reduce(np.float32([3]), ()).tolist() == [3]
        assert jax.vmap(reduce)(np.zeros((0, 3), np.float32)).shape == (0,)


def test_a_sum_can_be_transposed():
    total = functools.partial(jaxops.reduce_sum, axis=0, implementation="interpret")
    transposed = jax.linear_transpose(total, jnp.ones((2, 3), jnp.bfloat16))
    [spread] = transposed(jnp.arange(3, dtype=jnp.bfloat16))
    assert spread.dtype == jnp.bfloat16
    assert spread.tolist() == [[0, 1, 2]] * 2


def test_results_past_the_limit_take_several_launches(kernel, monkeypatch):
    monkeypatch.setattr(op, "_MAX_SIZE", 8)
    check("sum", example("sum", "float32", (2, 2, 10)), 1, kernel)


def test_what_the_kernel_declines():
    with pytest.raises(ValueError, match="not int32"):
        jaxops.reduce_sum(np.int32([1, 2]), implementation="interpret")
    assert "2**30" in package.plan(dtype=np.float32, outer=1, length=2**30 + 1, inner=1)
    assert package.plan(dtype=np.float32, outer=2, length=2**30, inner=2**31) == KernelConfig()


if ON_GPU:

    @pytest.mark.parametrize("axis", [0, 1])
    def test_more_than_2_to_the_31_elements(axis):
        size = 46_349
        x = jax.jit(lambda n: jnp.where(n[:, None] == n, n % 251, 0).astype(jnp.bfloat16))(
            jnp.arange(size)
        )
        result = jaxops.reduce_sum(x, axis, implementation="pallas")
        np.testing.assert_array_equal(np.float32(result), np.arange(size) % 251)
