"""`batch_fc`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as numpy_strategies

import jaxops
from tests.support import oracle
from tests.support.cases import TOLERANCES, assert_close, assert_identical
from tests.support.checking import check_transforms
from tests.support.matrix_cases import normal
from tests.support.programs import compilations

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


@pytest.mark.parametrize(
    ("slot_axis", "activation", "bias", "dtype"),
    [
        (0, "linear", True, "float32"),
        (1, "relu", True, "float32"),
        (1, "tanh", False, "bfloat16"),
        (0, "sigmoid", True, "float16"),
    ],
)
def test_batch_fc_and_its_gradients(slot_axis, activation, bias, dtype):
    arrays = [normal(*shape).astype(dtype) for shape in [(2, 3, 5), (2, 5, 7), (2, 7), (2, 3, 7)]]
    x, w, b, grad = map(oracle.float64, arrays)
    function, slope = oracle.ACTIVATIONS[activation]
    y = function(x @ w + b[:, None] * bias)
    d = grad * slope(y)
    expected = y, (d @ w.swapaxes(1, 2), x.swapaxes(1, 2) @ d, d.sum(1) * bias)

    def layer(x, w, b):
        x = x.swapaxes(0, slot_axis)
        y = jaxops.batch_fc(x, w, b if bias else None, activation=activation, slot_axis=slot_axis)
        return y.swapaxes(0, slot_axis)

    @jax.jit
    def run(x, w, b, grad):
        y, pullback = jax.vjp(layer, x, w, b)
        return y, pullback(grad)

    results = run(*arrays)
    assert results[0].dtype == dtype
    assert_close(results, expected, TOLERANCES[dtype])


def test_batch_fc_takes_any_function_and_promotes():
    x, w = normal(2, 3, 5).astype(jnp.bfloat16), normal(2, 5, 7)
    y = jaxops.batch_fc(x, w, activation=jnp.sin)
    assert y.dtype == np.float32
    assert_close(y, np.sin(oracle.float64(x) @ w))


def test_batch_fc_sums_in_float32_forwards_and_backwards():
    x, w, b = (np.ones(shape, jnp.bfloat16) for shape in [(2, 1000, 1000), (2, 1000, 1), (2, 1)])
    y, pullback = jax.vjp(jaxops.batch_fc, x, w, 0 * b)
    _, dw, db = pullback(jnp.ones_like(y))
    assert {float(v) for a in (y, dw, db) for v in np.unique(a)} == {1000}


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
@pytest.mark.version_independent
def test_batch_fc_with_an_empty_axis(sizes):
    s, n, i, o = sizes
    x, w, b = normal(s, n, i), normal(s, i, o), normal(s, o)
    assert_close(jaxops.batch_fc(x, w, b), x @ w + b[:, None])


def test_batch_fc_under_transforms():
    def ours(x, w, b):
        return jaxops.batch_fc(x, w, b, activation="tanh", slot_axis=1)

    def plain(x, w, b):
        return np.tanh(np.einsum("nsi,sio->nso", x, w) + b)

    check_transforms(ours, plain, normal(1, 2, 3), normal(2, 3, 4) / 2, normal(2, 4))


@settings(max_examples=25)
@given(*(numpy_strategies.arrays(np.int32, shape) for shape in [(2, 3, 4), (2, 4, 5), (2, 5)]))
@pytest.mark.version_independent
def test_batch_fc_is_exact_for_integers(x, w, b):
    assert_identical(jaxops.batch_fc(x, w, b), x @ w + b[:, None])


def test_the_simple_layers_take_second_derivatives_under_vmap():
    def ours(x, w):
        return jaxops.reduce_sum(jaxops.reduce_max(jaxops.batch_fc(x, w, activation="tanh"), 2))

    def plain(x, w):
        return jnp.tanh(x @ w).max(2).sum()

    args = normal(2, 3, 2), normal(4, 2, 2, 5)
    assert_close(*(jax.jit(jax.vmap(jax.hessian(f), (None, 0)))(*args) for f in (ours, plain)))


def test_a_second_eager_call_does_not_compile():
    def call():
        y = jaxops.batch_fc(normal(2, 3, 5), normal(2, 5, 11), activation=lambda x: x * x)
        return jaxops.reduce_max(y, [0, 1])

    with compilations() as first:
        call()
    with compilations() as second:
        call()
    assert first
    assert not second
