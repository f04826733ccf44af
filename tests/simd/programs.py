"""Calls the time loop's C++ with programs that no assembler wrote."""

import jax
import numpy as np

from jaxops._simd import library
from jaxops._simd.call import call
from jaxops._simd.program import Buffer, Instruction, Operand, Phase, Program, Space

OPTIONS = {"max_groups": 1, "max_team": 1, "chunk_steps": 64, "block_rows": 5, "sets_per_thread": 1}


def run_pass(name, args, like, *, width=None, **sizes):
    options = {key: np.int64(size) for key, size in (OPTIONS | sizes).items()}
    options |= {"reverse": False, "time_major": True}
    results = call(f"recurrent_{name}", width or library.widths()[0], like, args, options)
    return jax.block_until_ready(results)


def run_operation(op, *arrays, columns=None, width=None):
    """One instruction on the rows of matrices. The result has so many columns, or the first's."""
    rows, first = arrays[0].shape
    widths, count = [*(a.shape[1] for a in arrays), columns or first], len(arrays)
    spaces = [Space.INPUT] * count + [Space.OUTPUT] + [Space.BLOCK] * (count + 1)
    arguments = [Operand(n) for n in range(count + 1)]
    *sources, result = (Operand(count + 1 + n) for n in range(count + 1))
    instructions = [
        *(("load", widths[n], sources[n], (arguments[n],)) for n in range(count)),
        (op, max(widths), result, tuple(sources)),
        ("store", widths[-1], arguments[-1], (result,)),
    ]
    buffers = tuple(map(Buffer, spaces, 2 * widths))
    program = Program(buffers, tuple(Instruction(Phase.ROUND, *i) for i in instructions), None)
    like = np.zeros(1, np.int32), np.zeros((rows, widths[-1]), np.float32)
    args = program.encode(), None, None, arrays
    return np.asarray(run_pass("forward", args, like, width=width, steps=1, batch=rows)[1])
