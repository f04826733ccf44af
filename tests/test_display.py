"""Records display in a line, at a prompt and in a notebook, whatever they hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.lib.pretty import pretty

import jaxops

pytestmark = pytest.mark.optimize(False)

WEIGHTS = jaxops.LSTMWeights(*(np.zeros(shape, "float32") for shape in [(2, 12), (3, 12), 12]))
SHOWN = (
    "LSTMWeights(kernel=float32[2,12], recurrent_kernel=float32[3,12], bias=float32[12], "
    "peephole=None)"
)


def sparse():
    return jaxops.CSR(np.ones(10, "float32"), np.arange(10), [0, 4, 9], shape=(2, 10))


def traced_repr(record):
    shown = []
    jax.eval_shape(lambda record: shown.append(repr(record)), record)
    return shown[0]


@pytest.mark.parametrize("show", [repr, str, pretty, traced_repr])
def test_arrays_display_as_their_types(show):
    state = np.zeros((2, 5), "float32")
    assert show(WEIGHTS) == show(jax.device_put(WEIGHTS)) == SHOWN
    assert show(jaxops.LSTMCarry(state, state)) == "LSTMCarry(c=float32[2,5], h=float32[2,5])"
    fields = ", ".join(f"{name}=float32[2,5]" for name in "icfozhy")
    assert show(jaxops.LSTMBlock(*[state] * 7)) == f"LSTMBlock({fields})"


def test_a_notebook_gives_each_direction_of_each_layer_a_line():
    layers = [(WEIGHTS, WEIGHTS), (WEIGHTS,)]
    assert pretty(layers) == f"[({SHOWN},\n  {SHOWN}),\n ({SHOWN},)]"


def test_a_few_values_are_shown_unless_they_are_traced():
    carry = jaxops.LSTMCarry(jax.device_put(np.float32(0.5)), np.array([[1.0], [2.0]]))
    assert repr(carry) == "LSTMCarry(c=Array(0.5, dtype=float32), h=array([[1.], [2.]]))"
    assert traced_repr(carry) == "LSTMCarry(c=float32[], h=float32[2,1])"


def test_records_of_other_things():
    assert repr(jax.eval_shape(lambda: WEIGHTS)) == SHOWN
    assert repr(jaxops.LSTMCarry(None, "frozen")) == "LSTMCarry(c=None, h='frozen')"
    leaves, tree = jax.tree.flatten(sparse())
    assert repr(tree.unflatten([True, None, leaves[2]])) == (
        "CSR(data=True, indices=None, indptr=Array([0, 4, 9], dtype=int32), shape=(2, 10))"
    )


def test_a_stack_of_sparse_matrices_shows_its_leaves():
    stack = jax.tree.map(lambda x: jax.device_put(np.stack([x] * 3)), sparse())
    shown = "CSR(data=float32[3,10], indices=int32[3,10], indptr=int32[3,3], shape=(2, 10))"
    assert pretty(stack) == shown


def test_a_sparse_matrix_counts_its_entries_when_it_can():
    matrix, shown = sparse(), []
    jax.eval_shape(lambda: shown.append(repr(matrix)))
    assert shown == [pretty(matrix)] == ["CSR(2 x 10, float32, nnz=9, capacity=10)"]
    assert traced_repr(matrix) == "CSR(2 x 10, float32, nnz=?, capacity=10)"
    matrix.indptr.delete()  # As donating it does.
    assert repr(matrix) == "CSR(2 x 10, float32, nnz=?, capacity=10)"


def test_a_notebook_shows_choices_as_a_table():
    choices = jaxops.explain(jaxops.top_k, jnp.ones(3), 1, implementation="xla")
    assert pretty(choices) == "op     implementation  reason\ntop_k  xla             requested"
