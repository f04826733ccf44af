"""Take a cell apart, by what each of its equations depends on.

| Depends on | Runs |
|---|---|
| Constants only | Once, on XLA |
| `x`, and is a product with a constant matrix or follows one | In the `Step` |
| `x` otherwise, or cannot be fused | For all steps at once, on XLA |
| The carry | In the `Step`. If one of these cannot be fused, there is no `Step`. |
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxops._cell import lowering, primitives, trace
from jaxops._cell.builder import UnsupportedError
from jaxops._cell.graph import Node, Step
from jaxops._cell.lowering import Block, Matrix
from jaxops._cell.moves import IDENTITIES, MOVES
from jaxops._cell.trace import Equation, Operation, Trace

_CONSTANT, _INPUT, _CARRY = range(3)
_KEEP_UNIFORM = *IDENTITIES, "broadcast_in_dim", "convert_element_type", "reshape"
LINEAR = *MOVES, "add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type"
_LINEAR_IN = {  # These operands, while the others stay fixed.
    "mul": [(0,), (1,)],
    "dot_general": [(0,), (1,)],
    "div": [(0,)],
    "select_n": [(1,), (2,), (1, 2)],
}


class Fused(NamedTuple):
    """A `Step`, and the cell's variables that its operands come from."""

    step: Step
    matrices: tuple[Matrix, ...]
    vectors: tuple[int, ...]
    # Those that no matrix is made of, so each sequence may have its own.
    own_vectors: tuple[int, ...]
    inputs: tuple[int, ...]


class Parts(NamedTuple):
    """A traced `(carry, x) -> (carry, y)`."""

    cell: Trace
    carry: tuple[int, ...]
    x: tuple[int, ...]
    inputs: tuple[int, ...]  # What the loop reads at each step, computed from x.
    constants: tuple[int, ...]  # What it reads besides, computed from the cell's constants.
    fused: Fused | str  # Or what stands in the way.

    def without_outputs(self) -> "Parts":
        """For a caller that uses only the last carry."""
        assert isinstance(self.fused, Fused)
        step = self.fused.step
        nodes = (
            Node("literal", n.width, param=0.0) if n.op == "d_output" else n for n in step.nodes
        )
        step = step._replace(nodes=tuple(nodes), outputs=(), output_dtypes=())
        cell = dataclasses.replace(self.cell, results=self.cell.results[: len(self.carry)])
        return self._replace(cell=cell, fused=self.fused._replace(step=step))

    @property
    def sizes(self) -> list[int]:
        return [size for v in (*self.carry, *self.x) for size in self.cell.types[v].shape]

    @property
    def is_fragmented(self) -> bool:
        """Whether equations became many nodes each, as `h[::-1]` or a product for each head do."""
        if not isinstance(self.fused, Fused):
            return False
        names = [equation.operation.name for equation in self.cell.equations]
        has_many_nodes = len(self.fused.step.nodes) > max(100, 10 * len(names))
        return has_many_nodes or len(self.fused.matrices) > names.count("dot_general") + 2

    @property
    def transposes_weights(self) -> bool:
        """Whether a matrix is a copy of a constant with its axes moved, as for `w @ h`."""
        matrices = self.fused.matrices if isinstance(self.fused, Fused) else ()
        return any(block.axes != ((0,), ()) for matrix in matrices for block in matrix.blocks)

    @property
    def computes_inputs(self) -> bool:
        """Whether the inputs are more than x rearranged."""
        equations = self.cell.needed(self.inputs, self.x)
        moves = *MOVES, "convert_element_type"
        reads_constant = any(v in self.cell.constants for e in equations for v in e.inputs)
        return reads_constant or any(e.operation.name not in moves for e in equations)


def take_apart(cell: Trace, carry_leaves: int, *, rough_logistic: bool = False) -> Parts:
    carry, x = cell.arguments[:carry_leaves], cell.arguments[carry_leaves:]
    levels = dict.fromkeys(carry, _CARRY) | dict.fromkeys(x, _INPUT)
    obstacle = "custom derivative rule, which closes over a traced value" if cell.hides_rule else ""
    for operation, inputs, outputs in cell.equations:
        level = max((levels.get(v, _CONSTANT) for v in inputs), default=_CONSTANT)
        if operation.source.effects:
            level = _CARRY
        elif level == _CONSTANT and not _can_hoist(cell, operation):
            level, obstacle = _CARRY, obstacle or "custom_vjp of a constant, which is not linear"
        if level != _CONSTANT:
            levels |= dict.fromkeys(outputs, level)

    fused = obstacle or _fuse(cell, carry, levels)
    if isinstance(fused, Fused):
        fused = fused._replace(step=fused.step._replace(rough_logistic=rough_logistic))
    inputs = fused.inputs if isinstance(fused, Fused) else x
    constant = set(range(len(cell.types))).difference(levels)
    in_loop = cell.needed(cell.results, constant.union(inputs), effects=True)
    read = dict.fromkeys([*(v for e in in_loop for v in e.inputs), *cell.results])
    constants = tuple(v for v in read if v in constant and v not in cell.literals)
    return Parts(cell, carry, x, inputs, constants, fused)


def blocks_of(matrix: Matrix, constants: Mapping[int, Array]) -> list[Array]:
    """The columns of one of a step's matrices. A constant that fits as it stands is not copied."""

    def cut(block: Block) -> Array:
        array = constants[block.constant]
        if array.ndim != 2 or block.axes != ((0,), ()):
            array = primitives.as_matrices(array, *block.axes)[block.batch]
        is_whole = (block.start, block.stop) == (0, len(array))
        return (array if is_whole else array[block.start : block.stop]).astype(matrix.dtype)

    return list(map(cut, matrix.blocks))


def _can_hoist(cell: Trace, operation: Operation) -> bool:
    """Before the loop, a rule sees the sum of all steps' cotangents. So it must not clip them."""
    active = trace.differentiable(operation)
    if not active or not trace.has_backward_rule(operation.source):
        return True
    if cell.hides_rule:
        return False
    rule, _ = trace.pullback(operation, active)
    moving = set(rule.arguments[len(operation.source.invars) :])
    for inner, inputs, outputs in rule.equations:
        positions = tuple(n for n, v in enumerate(inputs) if v in moving)
        if positions:
            if inner.name not in LINEAR and positions not in _LINEAR_IN.get(inner.name, ()):
                return False
            moving.update(outputs)
    return True


def _fuse(cell: Trace, carry: tuple[int, ...], levels: Mapping[int, int]) -> Fused | str:
    uniform = _uniform(cell)
    sides = {e: side for e in cell.equations if (side := _side(cell, e, levels)) is not None}
    # What a product reads of x is computed beforehand, and so is whatever fails to lower.
    outside = {e.inputs[1 - side] for e, side in sides.items() if _level(e, levels) == _INPUT}
    while True:
        equations = _inside(cell, levels, sides, outside)
        computed = {v for e in equations for v in e.outputs}
        read = [v for e in equations for n, v in enumerate(e.inputs) if n != sides.get(e)]
        read = [v for v in dict.fromkeys([*read, *cell.results]) if v not in computed]
        inputs = tuple(v for v in read if levels.get(v) == _INPUT)
        vectors = tuple(v for v in read if v not in levels and v not in uniform)
        obstacle = _unfit(cell, carry, [*inputs, *vectors])
        if not _is_concrete(cell, [*carry, *read, *computed]):
            return "empty or symbolic axis"
        try:  # Even with an obstacle, since a primitive at fault is the more useful reason.
            step, matrices = lowering.lower(
                cell,
                equations,
                carry=carry,
                inputs=inputs,
                vectors=vectors,
                uniform={v: uniform[v] for v in read if v in uniform},
                matrix_sides=sides,
            )
        except lowering.UnsupportedEquationError as error:
            equation, what = error.args
            if _level(equation, levels) == _CARRY:
                return what
            outside.update(equation.outputs)
        except UnsupportedError as error:
            return f"result {error}"
        else:
            in_matrices = {block.constant for matrix in matrices for block in matrix.blocks}
            own_vectors = tuple(v for v in vectors if v not in in_matrices)
            return obstacle or Fused(step, matrices, vectors, own_vectors, inputs)


def _inside(
    cell: Trace, levels: Mapping[int, int], sides: Mapping[Equation, int], outside: set[int]
) -> list[Equation]:
    """The equations that run in the step."""
    # A `cond` takes its flag as an integer, which cannot enter the step as the boolean can.
    conds = (e for e in cell.equations if e.operation.name == "cond")
    flags = {e.inputs[0] for e in conds if _level(e, levels) == _CARRY}
    casts = (e for e in cell.equations if e.operation.name == "convert_element_type")
    computed = flags & {e.outputs[0] for e in casts if cell.types[e.inputs[0]].dtype == bool}
    for equation in cell.equations:
        level = _level(equation, levels)
        follows_product = equation in sides or not computed.isdisjoint(equation.inputs)
        if level == _CARRY or (level and follows_product and outside.isdisjoint(equation.outputs)):
            computed.update(equation.outputs)
    return cell.needed(cell.results, set(range(len(cell.types))) - computed, effects=True)


def _level(equation: Equation, levels: Mapping[int, int]) -> int:
    return levels.get(equation.outputs[0], _CONSTANT) if equation.outputs else _CARRY


def _side(cell: Trace, equation: Equation, levels: Mapping[int, int]) -> int | None:
    """Which operand is the constant matrix, if this is a product with one."""
    if equation.operation.name != "dot_general":
        return None
    constants = [n for n, v in enumerate(equation.inputs) if v not in levels]
    types = [cell.types[v] for v in (*equation.inputs, *equation.outputs)]
    are_floats = all(str(t.dtype) in primitives.FLOATS for t in types)
    has_scalar = any(t.ndim == 0 for t in types[:2])
    return constants[0] if len(constants) == 1 and are_floats and not has_scalar else None


def _uniform(cell: Trace) -> dict[int, float]:
    """The literals, and the arrays that are filled with one."""
    numbers = {v: np.asarray(x) for v, x in cell.literals.items() if not np.iscomplexobj(x)}
    for operation, inputs, outputs in cell.equations:
        if operation.name in _KEEP_UNIFORM and len(inputs) == 1 and inputs[0] in numbers:
            numbers[outputs[0]] = numbers[inputs[0]].astype(cell.types[outputs[0]].dtype)
    return {v: float(x) for v, x in numbers.items() if not np.iscomplexobj(x)}


def _unfit(cell: Trace, carry: tuple[int, ...], operands: list[int]) -> str | None:
    """An array that enters or leaves the step, and that the graph cannot hold."""
    if not carry:
        return "empty carry"
    for name, variables in ("carry", carry), ("operand", operands), ("output", cell.results):
        for v in variables:
            try:
                primitives.check_type(cell.types[v])
            except UnsupportedError as error:
                return f"{name} {error}"
    return None


def _is_concrete(cell: Trace, variables: list[int]) -> bool:
    return all(isinstance(n, int) and n for v in variables for n in cell.types[v].shape)
