"""Helpers for inline PTX inside `plgpu.inline_mgpu`."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector


def inline(arg_types: Any = (), return_type: Any = None) -> Callable[..., Callable[..., Any]]:
    """`plgpu.inline_mgpu`, for a function that has no use for the launch context."""
    decorate = plgpu.inline_mgpu(arg_types=arg_types, return_type=return_type)
    return lambda emit: decorate(lambda _, *args: emit(*args))


def run(ptx: str, *operands: ir.Value) -> None:
    """Emit instructions for their side effects. `$n` names the nth operand."""
    utils.inline_ptx(f"{{ {ptx} }}", *operands, has_side_effects=True, convergent=True)


def compute(ptx: str, *operands: ir.Value, like: Sequence[ir.Value]) -> list[ir.Value]:
    """Emit pure instructions. The results have the types of `like`, and are numbered first."""
    types = [value.type for value in like]
    return list(utils.inline_ptx(ptx, *operands, result_types=types, convergent=True))


def elementwise(instruction: str, value: Array, layout: Any) -> Array:
    """Apply a unary instruction to an array that has one element in each register."""

    @inline((layout,), plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout))
    def emit(value: Any) -> Any:
        code = f"{instruction} $0, $1;"
        return with_scalars(value, [compute(code, x, like=[x])[0] for x in scalars(value)])

    return emit(value)


def scalars(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """This thread's elements of an array whose registers are vectors."""
    return [
        vector.extract(register, [], [n])
        for register in array.registers.flat
        for n in range(ir.VectorType(register.type).shape[0])
    ]


def with_scalars(array: mgpu.FragmentedArray, values: Sequence[ir.Value]) -> mgpu.FragmentedArray:
    """The inverse of `scalars`, for an array that has one element to a register."""
    result = array.copy()
    for n, value in enumerate(values):
        result.registers.flat[n] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    return result


def words(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """This thread's registers, of 32 bits each, as integers."""
    word = ir.IntegerType.get_signless(32)
    return [utils.bitcast(register, word) for register in array.registers.flat]


def pack(values: Sequence[ir.Value]) -> ir.Value:
    """Join scalars into one integer, the first in the lowest bits."""
    element = values[0].type
    joined = vector.from_elements(ir.VectorType.get((len(values),), element), values)
    return utils.bitcast(joined, ir.IntegerType.get_signless(len(values) * mgpu.bitwidth(element)))
