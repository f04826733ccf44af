"""Cells that are not a plain LSTM run in Flax's own loop, with exactly its results."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx
from tests.flax_modules.pairs import (
    CARRY,
    FEATURES,
    HIDDEN,
    LENGTHS,
    REAL,
    STEPS,
    X,
    both_apis,
    chosen,
    modules,
    nnx_cell,
    normal,
)
from tests.support.cases import assert_same

pytestmark = pytest.mark.optimize(False)


@pytest.mark.parametrize("cell", ["nnx.GRUCell", "linen.GRUCell"])
def test_other_cells_run_in_flax(cell):
    params, theirs, ours = modules(cell)
    options = {
        "seq_lengths": LENGTHS,
        "initial_carry": CARRY[0],
        "reverse": True,
        "return_carry": True,
    }
    assert_same(ours(params, X, implementation="xla", **options), theirs(params, X, **options), 0)
    with pytest.raises(ValueError, match=r"resets needs .* GRUCell"):
        ours(params, X, resets=REAL)
    with pytest.raises(ValueError, match=r"implementation='simd' needs .* GRUCell"):
        ours(params, X, implementation="simd")


def halve_output(cell_type):
    class Halved(cell_type):
        def __call__(self, carry, inputs):
            carry, output = super().__call__(carry, inputs)
            return carry, output / 2

    return Halved


def with_input_layer(layer_type, **options):
    cell = nnx_cell()
    cell.dense_i = layer_type(FEATURES, 4 * HIDDEN, rngs=nnx.Rngs(1), **options)
    return cell


def doubled_dot(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def rounded(arrays, dtype):
    return [None if array is None else jnp.round(array, 1) for array in arrays]


MODIFIED_NNX_CELLS = {
    "subclass": lambda: nnx_cell(halve_output(nnx.LSTMCell)),
    "activation with parameters": lambda: nnx_cell(activation_fn=nnx.PReLU()),
    "promote_dtype": lambda: nnx_cell(promote_dtype=rounded),
    "LoRA": lambda: with_input_layer(nnx.LoRALinear, lora_rank=2, use_bias=False),
    "dot_general": lambda: with_input_layer(nnx.Linear, dot_general=doubled_dot, use_bias=False),
    "dtype": lambda: with_input_layer(nnx.Linear, dtype=jnp.bfloat16, use_bias=False),
    "second bias": lambda: with_input_layer(nnx.Linear, bias_init=nnx.initializers.ones),
}


@pytest.mark.parametrize("change", MODIFIED_NNX_CELLS)
@pytest.mark.version_independent(except_for="LoRA|subclass|dot_general")
def test_modified_nnx_cells_run_in_flax(change):
    cell = MODIFIED_NNX_CELLS[change]()
    assert chosen(lambda rnn: rnn(X), jaxops.nnx.RNN(cell)) == []
    assert_same(jaxops.nnx.RNN(cell)(X), nnx.RNN(cell)(X), 0)


WEIGHTS_PER_STEP = {
    "variable_axes": {"params": 0},
    "variable_broadcast": False,
    "split_rngs": {"params": True},
}


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (halve_output(nn.LSTMCell)(HIDDEN), {}),
        (nn.LSTMCell(HIDDEN, activation_fn=nn.PReLU()), {}),
        (nn.LSTMCell(HIDDEN), WEIGHTS_PER_STEP),
    ],
    ids=["subclass", "activation with parameters", "weights per step"],
)
def test_modified_linen_cells_run_in_flax(cell, options):
    theirs, ours = nn.RNN(cell, **options), jaxops.linen.RNN(cell, **options)
    shapes = jax.eval_shape(theirs.init, jax.random.key(0), X)
    params = jax.tree.map(lambda p: normal(4, *p.shape), shapes)
    assert_same(ours.apply(params, X), theirs.apply(params, X), 0)


@pytest.mark.parametrize("cell_type", [nnx.LSTMCell, nnx.OptimizedLSTMCell])
@pytest.mark.version_independent(except_for="Optimized")
def test_nnx_weights_for_each_step_run_in_flax(cell_type):
    cell = nnx_cell(cell_type)
    shared = jaxops.nnx.RNN(cell, state_axes={nnx.Param: None})
    assert len(chosen(lambda rnn: rnn(X), shared)) == 1
    nnx.update(cell, jax.tree.map(lambda p: normal(4, STEPS, *p.shape), nnx.state(cell, nnx.Param)))
    theirs, ours = (rnn(cell, state_axes={nnx.Param: 0}) for rnn in (nnx.RNN, jaxops.nnx.RNN))
    assert_same(ours(X), theirs(X), 0)


@both_apis
@pytest.mark.version_independent
def test_complex_numbers_run_in_flax(cell):
    params, theirs, ours = modules(cell)
    x, carry = X * 0.1j, tuple(part.astype(jnp.complex64) for part in CARRY)
    expected = theirs(params, x, initial_carry=carry)
    assert expected.imag.any()
    assert (ours(params, x, initial_carry=carry) == expected).all()


def test_a_linen_interceptor_sees_the_cells_layers():
    def double_dense(call, args, kwargs, context):
        result = call(*args, **kwargs)
        return 2 * result if isinstance(context.module, nn.Dense) else result

    params, theirs, ours = modules("linen.LSTMCell")
    plain = ours(params, X)
    with nn.intercept_methods(double_dense):
        actual, expected = ours(params, X), theirs(params, X)
    assert_same(actual, expected, 0)
    assert not jnp.allclose(actual, plain, atol=0.01)
