"""The time loop refuses a malformed program, and arrays that do not fit the program."""

import contextlib
import re

import jax
import numpy as np
import pytest

from jaxops._simd.program import OPS, Buffer, Instruction, Operand, Phase, Program, Space
from tests.simd.programs import run_pass

pytestmark = [
    pytest.mark.usefixtures("simd"),
    pytest.mark.optimize(False),
    pytest.mark.version_independent,
]

ERRORS = jax.errors.JaxRuntimeError, ValueError
STEPS, BATCH, WIDTH = 3, 2, 4
# A backward pass with a buffer in each space, which has the number of its space.
BUFFERS = tuple(Buffer(space, WIDTH) for space in Space)


def instruction(phase, op, *spaces):
    result, *sources = map(Operand, spaces)
    return Instruction(phase, op, WIDTH, result, tuple(sources))


INSTRUCTIONS = {
    "load": instruction(Phase.BEFORE, "load", Space.CHUNK, Space.INPUT),
    "mul": instruction(Phase.ROUND, "mul", Space.BLOCK, Space.CARRY, Space.SAVED),
    "add": instruction(Phase.ROUND, "add", Space.ROUND, Space.BLOCK, Space.CHUNK),
    "product": instruction(
        Phase.ROUND, "product", Space.NEW_CARRY, Space.ROUND, Space.MATRIX, Space.VECTOR
    ),
    "store": instruction(Phase.ROUND, "store", Space.OUTPUT, Space.NEW_CARRY),
    "sum": instruction(Phase.AFTER, "sum_lagged", Space.SUM, Space.SAVED, Space.CHUNK, Space.START),
}


def floats(*shape):
    return np.ones(shape, np.float32)


def tables(buffers=BUFFERS, **changes):
    """Each change is None, to drop that instruction, or its new fields."""
    kept = {name: i for name, i in INSTRUCTIONS.items() if changes.get(name, {}) is not None}
    instructions = [i._replace(**changes.get(name, {})) for name, i in kept.items()]
    return dict(
        zip(("buffers", "instructions"), Program(buffers, instructions, None).encode(), strict=True)
    )


def with_number(table, row, column, number):
    array = tables()[table]
    array[row, column] = number
    return {table: array}


def sources(*spaces):
    return {"sources": tuple(Operand(*np.atleast_1d(space)) for space in spaces)}


SEQUENCE, CARRY = floats(STEPS, BATCH, WIDTH), floats(BATCH, WIDTH)
ARGS = {
    **tables(),
    **dict.fromkeys(("live", "clear"), np.ones((STEPS, BATCH), bool)),
    **{"groups": np.int32([1]), "matrix": floats(WIDTH, WIDTH), "vector": floats(WIDTH)},
    **{
        "input": SEQUENCE,
        "start": CARRY,
        "reset": floats(WIDTH),
        "saved": SEQUENCE,
        "carry": CARRY,
    },
}
RESULTS = {"output": SEQUENCE, "sum": floats(WIDTH, WIDTH), "d_reset": floats(WIDTH), "last": CARRY}
SIZES = {"steps": STEPS, "batch": BATCH, "max_team": 1, "block_rows": 1, "sets_per_thread": 1}

# What replaces parts of the valid call, and what the error names.
FAULTS = [
    ({"buffers": None}, "the buffers"),
    ({"instructions": np.zeros((2, 12), np.int32)}, "the instructions"),
    (with_number("buffers", -1, 0, len(Space)), "a buffer"),
    (with_number("buffers", -1, 1, 0), "a buffer"),
    (with_number("buffers", -1, 0, Space.CARRY), "a carry's two buffers"),
    (with_number("buffers", Space.NEW_CARRY, 1, 5), "a carry's two buffers"),
    (with_number("instructions", 1, 0, 3), "a phase"),
    (with_number("instructions", 1, 1, -1), "an operation"),
    (with_number("instructions", 1, 1, len(OPS)), "an operation"),
    (tables(mul={"width": 0}), "a width"),
    (tables(mul={"width": WIDTH + 1}), "a column"),
    (tables(mul={"result": Operand(Space.BLOCK, -1)}), "a column"),
    (tables(mul=sources(Space.CARRY, (Space.SAVED, 2**31 - 1))), "a column"),
    (tables(mul=sources(Space.CARRY)), "a buffer's number"),
    (tables(mul=sources(Space.CARRY, len(Space))), "a buffer's number"),
    (tables(mul=sources(*[Space.CARRY] * 3)), "the number of sources"),
    (tables(mul=sources(Space.CARRY, Space.MATRIX)), "the space of an operand"),
    (tables(mul=sources(Space.CARRY, Space.INPUT)), "the space of an operand"),
    (tables(mul={"phase": Phase.BEFORE}), "the space of an operand"),
    (tables(add={"result": Operand(Space.VECTOR)}), "the space of an operand"),
    (tables(add={"result": Operand(Space.CHUNK)}), "a result that overlaps its source"),
    (
        tables(
            add={"result": Operand(Space.NEW_CARRY)}, product=sources(Space.CARRY, Space.MATRIX)
        ),
        "a result that is written twice",
    ),
    (tables(add={"phase": Phase.BEFORE}), "the order of the phases"),
    (tables(load=sources(Space.VECTOR)), "the space of an operand"),
    (tables(load=None), "an unwritten source"),
    (tables(store=sources(Space.BLOCK)), "an unwritten source"),
    (tables(store={"result": Operand(Space.CHUNK)}), "the space of an operand"),
    (tables(store={"width": WIDTH - 1}), "an unwritten result"),
    (tables(sum=None), "an unwritten result"),
    (tables(sum={"phase": Phase.ROUND}), "a sum"),
    (tables(sum=sources(Space.SAVED, Space.SAVED, Space.START)), "the space of an operand"),
    (tables(product={"width": WIDTH - 1}), "the width of a product"),
    (tables(product=sources(Space.ROUND, Space.VECTOR)), "the space of an operand"),
    ({"matrix": floats(WIDTH + 1, WIDTH)}, "a column"),
    ({"matrix": floats(WIDTH, WIDTH + 1)}, "a matrix"),
    ({"vector": None}, "a vector"),
    ({"input": SEQUENCE[1:]}, "an input"),
    ({"output": SEQUENCE[1:]}, "an output"),
    ({"saved": SEQUENCE[..., 1:]}, "saved"),
    ({"sum": None}, "a sum"),
    ({"start": CARRY[1:]}, "the carry"),
    ({"carry": None}, "the carry"),
    ({"last": CARRY[1:]}, "the last carry"),
    ({"reset": CARRY}, "the reset carry"),
    ({"d_reset": floats(WIDTH - 1)}, "the reset carry"),
    ({"live": np.ones(STEPS, bool)}, "live"),
    ({"groups": np.int32([0])}, "the number of groups"),
    ({"groups": np.int32([BATCH + 1])}, "the number of groups"),
    ({"steps": 2**62}, "the sizes"),
    ({"max_team": 0}, "the number of threads"),
    ({"sets_per_thread": 0}, "the number of threads"),
    ({"block_rows": 0}, "block_rows"),
    ({"matrix": np.ones((WIDTH, WIDTH), np.int16)}, "a matrix"),
    ({"input": SEQUENCE.astype(np.int8)}, "an input"),
    ({"vector": np.ones(WIDTH, np.float16)}, "a vector"),
    ({"saved": SEQUENCE.astype(np.float16)}, "saved"),
    ({"last": CARRY.astype(np.float16)}, "the last carry"),
]


def run(changes):
    args, like, sizes = (
        {k: changes.get(k, v) for k, v in d.items()} for d in (ARGS, RESULTS, SIZES)
    )
    return run_pass("backward", [*args.values()], [*like.values()], **sizes)


def test_a_fault_is_named_and_the_valid_call_then_runs():
    for changes, culprit in FAULTS:
        with pytest.raises(ERRORS, match=re.escape(f"value for {culprit}.")):
            run(changes)
    # Every step is a reset, so only the last one has a carry of ones.
    np.testing.assert_array_equal(run({})[0][:, 0, 0], [5, 5, 9])


def test_the_axes_of_a_vmap_must_agree():
    def stack(arrays, sets):
        return {name: np.stack([array] * sets) for name, array in arrays.items()}

    valid = stack(ARGS, 1) | stack(RESULTS, 2)
    for changes in (
        stack({"carry": CARRY}, 3),
        stack({"last": CARRY}, 1),
        {"vector": floats(1)},
        {"buffers": ARGS["buffers"].reshape(*[1] * 5, -1, 2)},
    ):
        with pytest.raises(ERRORS, match="the axes of a vmap"):
            run(valid | changes)
    np.testing.assert_array_equal(run(valid)[0][:, :, 0, 0], [[5, 5, 9]] * 2)


def test_a_program_with_any_one_number_changed_is_refused_or_runs():
    """The sanitizers watch those that run."""
    finished = 0
    for table, array in tables().items():
        for row, column in np.ndindex(array.shape):
            for number in -(2**31), *range(-2, len(Space) + 1), len(OPS) - 1, len(OPS), 2**20:
                with contextlib.suppress(*ERRORS):
                    results = run(with_number(table, row, column, number))
                    finished += 1
                    assert all(np.isfinite(result).all() for result in results)
    assert finished > sum(array.size for array in tables().values())
