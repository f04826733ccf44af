"""Each handler refuses arrays and attributes that do not fit together.

test_simd_top_k.py has the cases of top-k.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._simd import library
from jaxops._simd.call import call

pytestmark = [
    pytest.mark.usefixtures("simd"),
    pytest.mark.optimize(False),
    pytest.mark.version_independent,
]


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.int32(values)


def halves(*shape):
    return np.ones(shape, jnp.bfloat16)


def sparse(want, first, second, result):
    structure = {"indices": ints(0, 1, 3), "offsets": ints(0, 1, 3)}
    arrays = {**structure, "first": first, "second": second, "initial": None}
    return "sparse", arrays, {"result": result}, {"want": np.int32(want)}


def rows(operation, arrays, results):
    sizes = {"limit": np.int64(4), "width": np.int64(5), "item_size": np.int64(4)}
    options = {"operation": np.int32(operation), **sizes}
    return "rows", {"ids": ints(0, 1, 3), **arrays}, results, options


def lstm(name, arrays, results):
    options = {
        **dict.fromkeys(("gate_fn", "activation_fn", "h_type"), np.int32(0)),
        **dict.fromkeys(("max_groups", "max_team", "chunk_steps"), np.int64(1)),
        **{"cell_clip": np.float32(0), "reverse": False, "time_major": True},
    }
    flags = dict.fromkeys(("live", "clear"), np.ones((3, 2), bool))
    return name, {**LSTM_INPUTS, **flags, **arrays}, results, options


def renamed(prefix, arrays):
    return {prefix + name: array for name, array in arrays.items()}


CARRY = {"c": floats(2, 4), "h": floats(2, 4)}
WEIGHTS = {"kernel": floats(5, 16), "recurrent": floats(4, 16), "bias": floats(16)}
LSTM_INPUTS = {**WEIGHTS, "peephole": floats(3, 4), **CARRY, "x": floats(3, 2, 5)}
LSTM_OUTPUTS = {**renamed("last_", CARRY), "ys": floats(3, 2, 4), "cs": floats(3, 2, 4)}
SAVED = {"saved": floats(3, 2, 20)}
TABLE, ROWS = {"table": floats(4, 5)}, {"rows": floats(3, 5)}

# A valid call of each: its kernel, arguments, results and attributes.
CALLS = {
    "sample": sparse(0, floats(2, 5), floats(4, 5), floats(3)),
    "gather": sparse(1, floats(3), floats(4, 5), floats(2, 5)),
    "scatter": sparse(2, floats(3), floats(2, 5), floats(4, 5)),
    "merge": rows(0, ROWS, {"distinct": ints(0, 0, 0), "sums": floats(3, 5)}),
    "read rows": rows(1, TABLE, ROWS),
    "write rows": rows(2, TABLE | ROWS, {"result": floats(4, 5)}),
    "add rows": rows(3, TABLE | ROWS, {"result": floats(4, 5)}),
    "softmax": (
        "sequence_softmax",
        {"offsets": ints(0, 3), "y": floats(3), "dy": floats(3)},
        {"dx": floats(3)},
        {"backward": True},
    ),
    "extremum": (
        "extremum",
        {"x": floats(2, 3, 4)},
        {"result": floats(2, 4)},
        {
            "length": np.int64(3),
            "inner": np.int64(4),
            "mantissa_bits": np.int32(23),
            "largest": True,
        },
    ),
    "forward": lstm("lstm_forward", {}, LSTM_OUTPUTS | SAVED),
    "backward": lstm("lstm_backward", SAVED | LSTM_OUTPUTS, renamed("d_", LSTM_INPUTS)),
}

# The call, what replaces one of its parts, and what the error names.
FAULTS = [
    ("sample", {"first": floats(1, 5)}, "outer"),
    ("sample", {"result": floats(2)}, "the result"),
    ("gather", {"indices": None}, "indices"),
    ("gather", {"offsets": ints(0)}, "offsets"),
    ("gather", {"first": floats(2)}, "values"),
    ("gather", {"second": None}, "the dense operand"),
    ("gather", {"result": floats(2, 6)}, "the result"),
    ("gather", {"want": np.int32(3)}, "want"),
    ("scatter", {"second": floats(1, 5)}, "outer"),
    ("scatter", {"result": floats(4, 6)}, "the result"),
    ("scatter", {"initial": floats(3, 5)}, "initial"),
    ("merge", {"rows": floats(2, 5)}, "rows"),
    ("merge", {"sums": floats(2, 5)}, "the sums"),
    ("merge", {"limit": np.int64(-1)}, "limit"),
    ("read rows", {"ids": ints([0], [1], [3])}, "ids"),
    ("read rows", {"rows": floats(2, 5)}, "rows"),
    ("read rows", {"table": halves(4, 5)}, "item_size"),
    ("read rows", {"width": np.int64(0)}, "the width of a row"),
    ("read rows", {"operation": np.int32(4)}, "operation"),
    ("write rows", {"rows": floats(2, 5)}, "rows"),
    ("add rows", {"rows": floats(2, 5)}, "rows"),
    ("softmax", {"offsets": None}, "offsets"),
    ("softmax", {"y": floats(2, 3)}, "the scores"),
    ("softmax", {"dy": None}, "dy"),
    ("softmax", {"dx": floats(2)}, "the result"),
    ("extremum", {"x": np.ones((2, 3, 4), np.int8)}, "x"),
    ("extremum", {"length": np.int64(0)}, "length"),
    ("extremum", {"inner": np.int64(3)}, "inner"),
    ("extremum", {"mantissa_bits": np.int32(7)}, "mantissa_bits"),
    ("extremum", {"result": floats(3, 4)}, "the result"),
    ("extremum", {"result": halves(2, 4)}, "the result"),
    ("forward", {"kernel": floats(4, 16)}, "kernel"),
    ("forward", {"recurrent": floats(4, 12)}, "recurrent_kernel"),
    ("forward", {"bias": None}, "bias"),
    ("forward", {"peephole": floats(2, 4)}, "peephole"),
    ("forward", {"c": None}, "the carry"),
    ("forward", {"last_h": floats(1, 4)}, "the carry"),
    ("forward", {"x": floats(3, 5), "live": None, "clear": None}, "x"),
    ("forward", {"live": np.ones(3, bool)}, "live"),
    ("forward", {"ys": None}, "ys"),
    ("forward", {"cs": floats(2, 2, 4)}, "cs"),
    ("forward", {"saved": floats(3, 2, 16)}, "saved"),
    ("forward", {"gate_fn": np.int32(4)}, "an activation"),
    ("forward", {"h_type": np.int32(32)}, "h_type"),
    ("forward", {"max_team": np.int64(0)}, "the number of threads"),
    ("backward", {"saved": None}, "saved"),
    ("backward", {"ys": floats(2, 2, 4)}, "ys"),
    ("backward", {"last_c": floats(1, 4)}, "the carry"),
    ("backward", {"d_peephole": None}, "peephole"),
    ("backward", {"d_h": floats(2, 3)}, "the carry"),
    ("backward", {"d_x": floats(3, 2, 4)}, "x"),
]


def run(name, changes):
    kernel, *parts = CALLS[name]
    args, like, options = ({k: changes.get(k, v) for k, v in part.items()} for part in parts)
    width = library.widths()[0]
    jax.block_until_ready(call(kernel, width, [*like.values()], [*args.values()], options))


@pytest.mark.parametrize("name", CALLS)
def test_a_fault_is_named_and_the_valid_call_then_runs(name):
    for changes, culprit in (fault[1:] for fault in FAULTS if fault[0] == name):
        with pytest.raises(
            (jax.errors.JaxRuntimeError, ValueError), match=f"value for {culprit}\\."
        ):
            run(name, changes)
    run(name, {})


def test_floats_are_not_read_as_indices():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="wrong type"):
        run("gather", {"indices": halves(3)})
