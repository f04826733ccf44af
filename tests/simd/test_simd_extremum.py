"""The kernel for maxima and minima on every vector width: shapes, threads and special values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._simd import library
from jaxops._simd.extremum import extremum
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("simd")

SMALL = [(3, n, 1) for n in (1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 100)]
SMALL += [(2, n, m) for n, m in [(1, 2), (5, 3), (4, 8), (9, 17), (6, 32), (3, 2051)]]
THREADED = [(1, 300_001, 1), (30_001, 10, 1), (2, 50_001, 3), (1, 3, 100_003), (1, 131, 2100)]


def check(arrays):
    @quick_jit
    def run(arrays):
        return [
            [extremum(x, axes=range(1, 2), largest=largest, config=config) for x in arrays]
            for config in map(library.SimdConfig, library.widths())
            for largest in (True, False)
        ]

    for i, results in enumerate(run(arrays)):
        for found, x in zip(results, arrays, strict=True):
            assert found.dtype == x.dtype
            expected = (np.min if i % 2 else np.max)(x.astype(np.float32), 1)
            np.testing.assert_array_equal(np.asarray(found, np.float32), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent(except_for="float32")
def test_shapes(dtype):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in SMALL + THREADED]
    for x in arrays[1::2]:
        x.flat[[-1, x.size // 3]] = np.nan, -np.nan
    check([x.astype(dtype) for x in arrays])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent
def test_every_16_bit_value_against_its_neighbour_and_the_infinities(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    others = np.roll(every, 1), np.full_like(every, np.inf), np.full_like(every, -np.inf)
    with np.errstate(invalid="ignore"):
        check([np.stack([every, other])[None] for other in others])


def test_a_vmap_is_one_call_and_a_gradient_keeps_the_kernel():
    def total(x):
        return jax.vmap(lambda x: jaxops.reduce_max(x, 0, implementation="simd"), 1)(x).sum()

    text = jax.jit(jax.grad(total)).lower(np.ones((2, 3, 4), np.float32)).as_text()
    assert "jaxops_extremum" in text
    assert "stablehlo.while" not in text


def test_a_gradient_on_an_explicit_mesh():
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("a",), axis_types=explicit)
    grad = jax.grad(lambda x: jaxops.reduce_max(x, 1, implementation="simd").sum())
    with jax.set_mesh(mesh):
        found = quick_jit(grad)(jax.device_put(np.eye(4, dtype=np.float32), jax.P("a")))
    np.testing.assert_array_equal(found, np.eye(4))
