"""An LSTM's error names the argument, what was expected and what came."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.version_independent


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


WEIGHTS = jaxops.LSTMWeights(zeros(3, 8), zeros(2, 8), zeros(8))
STATE = zeros(4, 2)
BLOCK = {"w": zeros(5, 8), "b": zeros(8)}
VALID = {
    "lstm": {"weights": WEIGHTS, "x": zeros(4, 5, 3)},
    "lstm_cell": {"weights": WEIGHTS, "carry": None, "x": zeros(4, 3)},
    "lstm_init": {"key": zeros(2, dtype=np.uint32), "in_features": 3, "hidden_features": 2},
    "lstm_zero_carry": {"weights": WEIGHTS},
    "lstm_block_cell": {"x": zeros(4, 3), "c_prev": STATE, "y_prev": STATE, **BLOCK},
    "lstm_block_time_loop": {"x": zeros(6, 4, 3), "c0": STATE, "y0": STATE, **BLOCK},
}

# The function, the argument, its value, and the parts of the message after the argument's name.
VALUE_ERRORS = [
    ("lstm", "weights", WEIGHTS._replace(kernel=zeros(3, 9)), ".kernel ... (3, 8) ... (3, 9)"),
    ("lstm", "weights", WEIGHTS._replace(recurrent_kernel=zeros(8)), "[H, 4H] ... (8,)"),
    ("lstm", "weights", WEIGHTS._replace(bias=zeros(1, 8)), ".bias ... (8,) ... (1, 8)"),
    ("lstm", "weights", WEIGHTS._replace(peephole=zeros(6)), ".peephole ... (3, 2) ... (6,)"),
    ("lstm", "x", zeros(3), "[*batch, T, I] ... (3,)"),
    ("lstm", "x", zeros(4, 5, 6), "(4, 5, 3) ... (4, 5, 6)"),
    ("lstm", "initial_carry", (STATE, zeros(2)), ".h ... (4, 2) ... (2,)"),
    ("lstm", "seq_lengths", [1, 2], "(4,) ... (2,)"),
    ("lstm", "seq_lengths", [1, 2, 6, 0], "between 0 and 5, got 6"),
    ("lstm", "seq_lengths", np.array([1, -1, 0, 0]), "between 0 and 5, got -1"),
    ("lstm", "seq_lengths", np.array([2**32 + 1, 0, 0, 0]), "got 4294967297"),
    ("lstm", "seq_lengths", [2**70, 0, 0, 0], f"got {2**70}"),
    ("lstm", "mask", zeros(5, 4, dtype=bool), "(4, 5) ... (5, 4)"),
    ("lstm", "resets", zeros(5, dtype=bool), "(4, 5) ... (5,)"),
    ("lstm", "checkpoint_every", 0, "at least 1, got 0"),
    ("lstm", "cell_clip", float("nan"), "got nan"),
    ("lstm", "gate_fn", "gelu", "'sigmoid', 'relu', 'tanh', 'linear', got 'gelu'"),
    ("lstm", "precision", "best", "'highest' ... 'best'"),
    ("lstm", "implementation", "cuda", "'xla', 'simd', 'pallas', 'interpret', got 'cuda'"),
    ("lstm_cell", "carry", (zeros(5, 2), STATE), ".c ... (4, 2) ... (5, 2)"),
    ("lstm_cell", "reset", zeros(4, 1, dtype=bool), "(4,) ... (4, 1)"),
    ("lstm_init", "hidden_features", -1, "at least 0, got -1"),
    ("lstm_zero_carry", "batch_shape", (2, -1), "at least 0, got -1"),
    ("lstm_block_cell", "w", zeros(6, 8), "(5, 8) ... (6, 8)"),
    ("lstm_block_cell", "w", zeros(5, 7), "[I + H, 4H] ... (5, 7)"),
    ("lstm_block_cell", "b", zeros(4), "(8,) ... (4,)"),
    ("lstm_block_cell", "y_prev", zeros(2), "(4, 2) ... (2,)"),
    ("lstm_block_cell", "peephole", (zeros(2), zeros(2)), "(wci, wcf, wco), got 2"),
    ("lstm_block_cell", "peephole", (zeros(2), zeros(3), zeros(2)), "[1] ... (2,) ... (3,)"),
    ("lstm_block_time_loop", "x", zeros(4, 3), "[T, N, S] ... (4, 3)"),
    ("lstm_block_time_loop", "data_format", 3, "'TNS', 'NST', 'NTS', 0, 1, 2, got 3"),
    ("lstm_block_time_loop", "max_seq_length", 7, "between 0 and 6, got 7"),
    ("lstm_block_time_loop", "max_seq_length", [1, 2, 3, 4], "() ... (4,)"),
]
TYPE_ERRORS = [
    ("lstm", "weights", {"kernel": zeros(3, 8)}, "LSTMWeights, got dict"),
    ("lstm", "weights", WEIGHTS._replace(bias=None), ".bias ... array ... NoneType"),
    ("lstm", "weights", WEIGHTS._replace(kernel=zeros(3, 8, dtype=int)), "floating ... int32"),
    ("lstm", "x", "text", "array ... str"),
    ("lstm", "x", zeros(4, 5, 3, dtype=np.complex64), "real ... complex64"),
    ("lstm", "initial_carry", STATE, "(c, h) ... ndarray"),
    ("lstm", "seq_lengths", [1.0, 2.0, 3.0, 4.0], "integers ... float32"),
    ("lstm", "seq_lengths", zeros(4, dtype=bool), "integers ... bool"),
    ("lstm", "mask", zeros(4, 5), "boolean ... float32"),
    ("lstm", "reverse", "yes", "True or False, got 'yes'"),
    ("lstm", "checkpoint_every", 2.5, "integer, got 2.5"),
    ("lstm", "forget_bias", "1", "number, got '1'"),
    ("lstm", "activation_fn", None, "name or a function, got None"),
    ("lstm_init", "key", 0, "jax.random.key, got 0"),
    ("lstm_init", "dtype", jnp.int32, "floating-point ... int32"),
    ("lstm_block_time_loop", "max_seq_length", 2.0, "integers ... float32"),
    ("lstm_block_time_loop", "data_format", True, "'TNS' ... got True"),
]


@pytest.mark.parametrize(
    ("error", "function", "argument", "value", "message"),
    [
        pytest.param(error, *row, id=f"{row[0]}-{row[1]}")
        for error, rows in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)]
        for row in rows
    ],
)
def test_bad_argument(error, function, argument, value, message):
    pattern = ".*".join([rf"\b{argument}\b", *map(re.escape, message.split(" ... "))])
    with pytest.raises(error, match=pattern):
        getattr(jaxops, function)(**VALID[function] | {argument: value})


def test_a_traced_option_is_said_to_be_static():
    with pytest.raises(TypeError, match=r"forget_bias .* static_argnames"):
        jax.jit(jaxops.lstm)(**VALID["lstm"], forget_bias=1.0)


@pytest.mark.parametrize("argument", ["gate_fn", "activation_fn"])
def test_a_function_must_keep_the_shape(argument):
    with pytest.raises(ValueError, match=rf"{argument} must keep .*\(1, 2\).*\(1,\)"):
        jaxops.lstm(**VALID["lstm"], **{argument: lambda x: x.sum(-1)})
