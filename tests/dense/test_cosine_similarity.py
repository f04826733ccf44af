"""`cosine_similarity`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.support import matrix_oracles
from tests.support.checking import check_numerical_gradient
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.meshes import make_mesh
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

cosine = with_gradients(jaxops.cosine_similarity)

LAYOUTS = [((2,), 3), ((2,), 19), ((), 19), ((3, 1), 3), ((3, 1), 19)]  # Against two rows.


def test_cosine_gradient_of_long_rows_and_of_the_scale():
    check_numerical_gradient(
        lambda a, b, scale: jaxops.cosine_similarity(a, b, scale=scale),
        matrix_oracles.cosine_similarity,
        *(normal(2, 1, 19), normal(3, 19), np.float32(1.5)),
    )


@pytest.mark.parametrize(("batch", "width"), LAYOUTS)
@pytest.mark.version_independent
def test_cosine_of_any_magnitudes(batch, width):
    a, b = normal(*batch, width), normal(2, width, seed=1)
    cotangent = normal(*np.broadcast_shapes(batch, (2,)))
    _, da, db = map(np.asarray, cosine(cotangent, a, b))
    for m, n in itertools.product(np.float32([1e-30, 1e-20, 1e-4, 1e4, 1e20, 1e30]), repeat=2):
        y, dm, dn = map(np.asarray, cosine(cotangent, a * m, b * n))
        assert_close(y, matrix_oracles.cosine_similarity(a, b))
        assert_close(dm * m, da)
        assert_close(dn * n, db)
    for extreme in np.finfo(np.float32).max, np.finfo(np.float32).tiny:
        y, *_ = cosine(cotangent, np.sign(a) * extreme, b)
        assert_close(y, matrix_oracles.cosine_similarity(np.sign(a), b))


@pytest.mark.parametrize("width", [3, 19])
@pytest.mark.version_independent
def test_cosine_of_zero_is_zero_and_of_nan_is_nan(width):
    a, b = normal(2, width), normal(2, width, seed=1)
    a[0] = b[1] = 0
    for result in cosine(normal(2), a, b):
        np.testing.assert_array_equal(result, 0)
    a[0, 1], a[1, 1] = np.nan, np.inf
    assert np.isnan(cosine(normal(2), a, b)[0]).all()


@pytest.mark.parametrize("mapped", [False, True])
def test_among_all_pairs_an_odd_row_touches_only_its_own(mapped):
    a, b, cotangent = normal(3, 19), normal(4, 19), normal(3, 4)
    function = jax.vmap(jaxops.cosine_similarity, (0, None)) if mapped else all_pairs
    program = with_gradients(function)
    cotangent[0] = cotangent[:, 1] = 0
    y, da, db = map(np.array, program(cotangent, a, b))
    a[0] = b[1] = y[0] = y[:, 1] = 0
    cotangent[0] = cotangent[:, 1] = 1
    b[2] *= 1e30
    found = program(cotangent, a, b)
    for x, expected in zip((*found[:2], found[2].at[2].mul(1e30)), (y, da, db), strict=True):
        assert_close(x, expected)
    a[1, 0], b[3, 0] = np.nan, np.inf
    y[1] = y[:, 3] = np.nan
    assert_close(program(cotangent, a, b)[0], y)


def all_pairs(a, b):
    return jaxops.cosine_similarity(a[:, None], b)


@pytest.mark.parametrize("function", [all_pairs, jax.vmap(jaxops.cosine_similarity, (0, None))])
def test_many_queries_take_the_memory_of_normalising_and_multiplying(function):
    queries, rows = (jax.ShapeDtypeStruct((n, 256), np.float32) for n in (16, 50_000))

    def plain(a, b):
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return a @ b.T

    def temporaries(function):
        return jax.jit(function).lower(queries, rows).compile().memory_analysis().temp_size_in_bytes

    def with_gradient(function):
        return jax.value_and_grad(lambda a, b: jnp.square(function(a, b)).sum(), (0, 1))

    slack = rows.size * 4 / 20
    assert temporaries(function) < temporaries(plain) + slack
    assert temporaries(with_gradient(function)) < temporaries(with_gradient(plain)) + slack


@pytest.mark.parametrize("shape", [(), (1,), (2, 1)])
def test_long_shared_rows_do_not_drift(shape):
    a, b = np.full((*shape, 10**6), 0.1, np.float32), np.full((3, 10**6), 0.7, np.float32)
    b[:, ::4] = 0
    assert_close(jaxops.cosine_similarity(a, b), 0.75**0.5, rtol=1e-4)


@pytest.mark.parametrize("specs", [(P("a"), P("b")), (P("a", "b"), P(None, "b")), (P(), P("a"))])
def test_all_pairs_on_an_explicit_mesh(specs):
    rows, program = (normal(4, 20), normal(6, 20)), quick_jit(jax.value_and_grad(squares, (0, 1)))
    expected = program(*rows)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, a=2, b=2)):
        jax.tree.map(assert_close, program(*jax.device_put(rows, specs)), expected)


def squares(a, b):
    return jnp.square(all_pairs(a, b)).sum()


def test_cosine_with_a_shared_bfloat16_row():
    a = np.tile(np.array([1, 0], jnp.bfloat16), (4096, 1))
    with jax.numpy_dtype_promotion("strict"):
        y, _, db = cosine(a[:, 0], a, a[0, ::-1])
    np.testing.assert_array_equal(np.float32(y), 0)
    np.testing.assert_array_equal(np.float32(db), [4096, 0])


def test_types_promote_as_in_jnp():
    half, single, integers = (np.ones(2, dtype) for dtype in (jnp.bfloat16, np.float32, np.int32))
    for pair in (half, single), (integers, integers):
        assert jax.eval_shape(jaxops.cosine_similarity, *pair).dtype == np.float32


def test_rows_with_no_features():
    assert quick_jit(jaxops.cosine_similarity)(normal(2, 0), normal(0)).tolist() == [0, 0]


def test_a_cosine_never_rounds_past_one():
    x = normal(1000, 50)
    found = quick_jit(jaxops.cosine_similarity)(np.stack([x, -x]), x)
    assert np.abs(found).max() == 1
    assert np.abs(quick_jit(all_pairs)(x[:100], np.concatenate([x, -x]))).max() == 1
