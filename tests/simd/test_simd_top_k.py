"""The top-k kernel on each vector width, at the sizes where it changes its method."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._simd import library
from jaxops._simd.call import call
from jaxops._simd.top_k import top_k
from tests.support.programs import quick_jit
from tests.support.ranking import assert_top_k, awkward_rows

pytestmark = pytest.mark.usefixtures("simd")

DTYPES = [np.float32, jnp.bfloat16, np.float16, np.int32, np.uint32, np.int16, np.uint16]


def check_every_width(cases):
    """Each case is (x, k, largest). They all run as one program."""

    def run(xs, width):
        return [
            top_k(x, k=k, largest=largest, config=library.SimdConfig(width))
            for x, (_, k, largest) in zip(xs, cases, strict=True)
        ]

    for width in library.widths():
        results = quick_jit(functools.partial(run, width=width))([x for x, _, _ in cases])
        for found, (x, k, largest) in zip(results, cases, strict=True):
            assert_top_k(found, x, k, largest=largest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.version_independent
def test_every_type_in_both_directions(dtype):
    sizes = [(7, 7), (203, 5), (1001, 700)]
    check_every_width(
        [(awkward_rows(n, dtype), k, largest) for n, k in sizes for largest in (True, False)]
    )


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.version_independent
def test_widths_and_k_on_either_side_of_each_method(dtype):
    widths = [1, 2, 3, 4, 5, 8, 9, 13, 16, 17, 24, 25, 33, 56, 57, 97, 192, 193, 1031, 5003]
    cases = []
    for n in widths:
        x = awkward_rows(n, dtype, seed=n)
        cases += [(x, k, True) for k in {1, 2, 9, n // 5, n // 2, n} if 1 <= k <= n]
    check_every_width(cases)


@pytest.mark.version_independent
def test_threads_share_many_rows_and_one_long_row():
    many = np.tile(awkward_rows(11, np.float32), (1001, 1))[:-1]
    long = awkward_rows(140_001, np.float32)
    alone = [(long[i : i + 1], k, True) for i, k in [(0, 3), (2, 300), (7, 40), (10, 3000)]]
    check_every_width([(many, 3, True), (long[:3], 20, True), *alone])


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        (np.int8, (2, 3), "wrong type"),
        (np.float32, (2, 6), "do not fit"),
        (np.float32, (3, 2), "do not fit"),
    ],
)
def test_arrays_that_the_kernel_cannot_take_are_refused(dtype, shape, message):
    like = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape, np.int32)
    run = quick_jit(lambda x: call("top_k", library.widths()[0], like, x, {"largest": True}))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(run(np.zeros((2, 5), dtype)))
