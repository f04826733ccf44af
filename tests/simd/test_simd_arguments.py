"""Each handler refuses arrays and attributes that do not fit together.

test_simd_top_k.py has the cases of top-k, and test_simd_programs.py those of the time loop.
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
    "sparse softmax": (
        "sparse_softmax",
        {"indices": ints(0, 1, 3), "offsets": ints(0, 3), "y": floats(3), "dy": floats(3)},
        {"dx": floats(3)},
        {"inner_size": np.int64(4), "by_indices": False},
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
    ("sparse softmax", {"indices": None}, "indices"),
    ("sparse softmax", {"offsets": None}, "offsets"),
    ("sparse softmax", {"y": floats(2)}, "the scores"),
    ("sparse softmax", {"dy": floats(2)}, "dy"),
    ("sparse softmax", {"dx": floats(2)}, "the result"),
    ("extremum", {"x": np.ones((2, 3, 4), np.int8)}, "x"),
    ("extremum", {"length": np.int64(0)}, "length"),
    ("extremum", {"inner": np.int64(3)}, "inner"),
    ("extremum", {"mantissa_bits": np.int32(7)}, "mantissa_bits"),
    ("extremum", {"result": floats(3, 4)}, "the result"),
    ("extremum", {"result": halves(2, 4)}, "the result"),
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
