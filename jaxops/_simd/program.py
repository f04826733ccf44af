"""The programs that the time loop's C++ runs. src/recurrent/program.h explains these names."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Space = enum.IntEnum(
    "Space", "MATRIX VECTOR INPUT OUTPUT SUM START SAVED CARRY NEW_CARRY CHUNK ROUND BLOCK", start=0
)
Phase = enum.IntEnum("Phase", "BEFORE ROUND AFTER", start=0)

PRODUCTS = "product", "transposed_product", "sum_outer", "sum_lagged"
# In the order of `Op`, and from `copy` on of the table in src/recurrent/operations.cc.
OPS = (
    *PRODUCTS,
    *("load", "store", "broadcast", "reduce_sum", "reduce_max", "reduce_min"),
    *("copy", "to_bfloat16", "to_float16", "neg", "abs", "sign", "floor", "ceil", "round"),
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"),
    *("add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "select"),
    *("tanh_grad", "logistic_grad"),
    *("add_add", "mul_add", "mul_mul_add", "mul_tanh_grad", "mul_logistic_grad"),
    *("cbrt", "exp2", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "rem", "pow", "atan2"),
)
_MAX_SOURCES = 4


class Buffer(NamedTuple):
    space: Space
    width: int


class Operand(NamedTuple):
    buffer: int
    column: int = 0


class Instruction(NamedTuple):
    phase: Phase
    op: str
    width: int
    result: Operand
    sources: tuple[Operand, ...]

    def encode(self) -> list[int]:
        absent = [Operand(-1)] * (_MAX_SOURCES - len(self.sources))
        operands = self.result, *self.sources, *absent
        return [self.phase, OPS.index(self.op), self.width, *(n for pair in operands for n in pair)]


class Program(NamedTuple):
    """One pass of a cell. Its arrays are passed in the order of their buffers."""

    buffers: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    literals: NDArray[np.float32]  # The first buffer.

    def encode(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        instructions = [instruction.encode() for instruction in self.instructions]
        return np.array(self.buffers, np.int32), np.array(instructions, np.int32)
