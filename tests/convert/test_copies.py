"""No result shares memory with its input, or with another part of itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops import convert
from tests.convert.stacks import random_grus, random_layers
from tests.flax_modules.pairs import CELLS

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

ONE, PEEPHOLES = random_layers(1), random_layers(1, peephole=True)
GRU = random_grus(1)

# A function, and what it is given.
CONVERSIONS = {
    "from_torch": (convert.from_torch, lambda: convert.to_torch(ONE)),
    "from_keras": (convert.from_keras, lambda: convert.to_keras(ONE)),
    "from_onnx": (lambda arrays: convert.from_onnx(*arrays), lambda: convert.to_onnx(PEEPHOLES)),
    "from_block": (lambda arrays: convert.from_block(*arrays), lambda: convert.to_block(PEEPHOLES)),
    **{f"from {c}": (convert.from_flax, lambda c=c: convert.to_flax(ONE, c)) for c in CELLS[1:3]},
    "to_torch": (convert.to_torch, lambda: ONE),
    "to_keras": (convert.to_keras, lambda: ONE),
    "to_onnx": (convert.to_onnx, lambda: PEEPHOLES),
    "to_block": (convert.to_block, lambda: PEEPHOLES),
    **{f"to {c}": (lambda w, c=c: convert.to_flax([w[0] * 2], c), lambda: ONE) for c in CELLS[1:3]},
    "a GRU from_torch": (convert.from_torch, lambda: convert.to_torch(GRU)),
    "a GRU from_flax": (convert.from_flax, lambda: convert.to_flax(GRU)),
    "a GRU to_torch": (convert.to_torch, lambda: GRU),
    "a GRU to_flax": (convert.to_flax, lambda: GRU),
    "nnx.LSTM": (lambda w: nnx.state(jaxops.nnx.LSTM.from_weights(w)), lambda: PEEPHOLES),
    "linen.LSTM": (lambda w: jaxops.linen.LSTM.from_weights(w)[1], lambda: PEEPHOLES),
    "to_weights": (
        lambda variables: jaxops.linen.LSTM(5).bind(variables).to_weights(),
        lambda: jaxops.linen.LSTM.from_weights(ONE)[1],
    ),
}


def aligned(array):
    """A NumPy copy that JAX can adopt without copying it."""
    memory = np.zeros(array.nbytes + 64, np.uint8)
    result = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
    result[:] = array.ravel()
    return result.reshape(array.shape)


@pytest.mark.parametrize("kind", [aligned, jnp.array], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_results_are_copies(name, kind):
    function, make = CONVERSIONS[name]
    inputs = jax.tree.map(kind, make())
    results = jax.tree.leaves(function(inputs))
    views = [np.asarray(array) for array in (*results, *jax.tree.leaves(inputs))]
    for n in range(len(results)):
        assert not any(np.shares_memory(views[n], other) for other in views[n + 1 :])


def test_the_weights_of_a_flax_cell_outlive_a_step_that_donates_it():
    cell = nnx.OptimizedLSTMCell(
        3, 5, recurrent_kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    state = nnx.state(cell, nnx.Param)
    ((weights,),) = convert.from_flax(state)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(state)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    np.testing.assert_array_equal(weights.recurrent_kernel, 1)
