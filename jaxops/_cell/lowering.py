"""From the equations that stay in the loop to a `Step`: forward, and then in reverse."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._cell import moves, primitives, trace
from jaxops._cell.builder import MAX_STRETCHES, Builder, Refs, UnsupportedError
from jaxops._cell.graph import Step
from jaxops._cell.primitives import as_matrices
from jaxops._cell.trace import Equation, Trace

# Safe to cache here, because two operations of a cell are equal only if their custom rules are.
_pullback = functools.lru_cache(maxsize=1024)(trace.pullback)
_BELL_HEIGHTS = {"erf": 2 / math.sqrt(math.pi), "erfc": -2 / math.sqrt(math.pi)}


class Block(NamedTuple):
    """Some columns of a matrix: `as_matrices(constant, *axes)[batch, start:stop]`."""

    constant: int
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    batch: int
    start: int
    stop: int


class Matrix(NamedTuple):
    """The blocks that multiply one operand, to be joined."""

    blocks: tuple[Block, ...]
    dtype: np.dtype


class UnsupportedEquationError(Exception):
    """Its arguments are the equation, and what in it the graph cannot express."""


@dataclasses.dataclass
class _Product:
    index: int
    node: int
    dtype: np.dtype
    precision: Any
    blocks: list[Block] = dataclasses.field(default_factory=list)
    d_blocks: dict[int, Refs] = dataclasses.field(default_factory=dict)


class _Use(NamedTuple):
    """One block of one product, within a `dot_general`."""

    product: _Product
    block: int
    row: int


def lower(
    cell: Trace,
    equations: Sequence[Equation],
    *,
    carry: Sequence[int],
    inputs: Sequence[int],
    vectors: Sequence[int],
    uniform: Mapping[int, float],
    matrix_sides: Mapping[Equation, int],
) -> tuple[Step, tuple[Matrix, ...]]:
    """The step that computes `cell.results`, and what its matrices are made of.

    Args:
        cell: The whole cell.
        equations: Those of them that run in the loop.
        carry: The variables of the old carry. As many of the results are the new one.
        inputs: Those that the equations read, and that differ between steps.
        vectors: Those that are the same at every step.
        uniform: Those that hold one known number.
        matrix_sides: For each `dot_general` with a constant matrix, which operand that is.
    """
    state = _Lowering(cell, uniform, matrix_sides)
    b, types = state.b, cell.types
    for op, variables in ("carry", carry), ("input", inputs), ("vector", vectors):
        state.refs |= {v: b.leaf(op, k, types[v].shape) for k, v in enumerate(variables)}
    state.refs |= {v: b.literal(number, types[v].shape) for v, number in uniform.items()}
    new_carry, outputs = cell.results[: len(carry)], cell.results[len(carry) :]

    def visit(function: Any, equations: Sequence[Equation]) -> None:
        for equation in equations:
            try:
                function(equation)
            except UnsupportedError as error:
                raise UnsupportedEquationError(equation, str(error)) from None

    visit(state.forward, equations)
    rounded = {v: state.rounded(v) for v in new_carry}
    for op, variables in ("d_carry", new_carry), ("d_output", outputs):
        for k, v in enumerate(variables):
            state.add_cotangent(v, b.leaf(op, k, types[v].shape))
    visit(state.backward, equations[::-1])

    def gradients(variables: Sequence[int]) -> tuple:
        return tuple(b.value(state.cotangent(v)) for v in variables)

    products = state.products.values()
    held = [types[v].dtype for v in state.refs if v not in uniform] + [p.dtype for p in products]
    dtype = np.dtype(np.float64 if np.float64 in held else np.float32)
    step = Step(
        carry=tuple(b.value(rounded[v]) for v in new_carry),
        outputs=tuple(b.value(state.refs[v]) for v in outputs),
        d_carry=gradients(carry),
        d_inputs=gradients(inputs),
        d_vectors=gradients(vectors),
        d_products=tuple(b.value(_d_result(product)) for product in products),
        precisions=tuple(product.precision for product in products),
        matrix_dtypes=tuple(product.dtype for product in products),
        output_dtypes=tuple(types[v].dtype if trace.is_float(types[v]) else dtype for v in outputs),
        dtype=dtype,
        nodes=tuple(b.nodes),  # Last, since a value may add some.
    )
    return step, tuple(Matrix(tuple(p.blocks), p.dtype) for p in products)


class _Lowering:
    """The references of each variable and of its cotangent, as the equations are visited."""

    def __init__(
        self, cell: Trace, uniform: Mapping[int, float], matrix_sides: Mapping[Equation, int]
    ) -> None:
        self.b, self.types = Builder(), cell.types
        self.uniform, self.matrix_sides = uniform, matrix_sides
        self.refs: dict[int, Refs] = {}
        self.cotangents: dict[int, Refs] = {}
        self.products: dict[Hashable, _Product] = {}
        self.uses: dict[Equation, list[_Use]] = {}

    def forward(self, equation: Equation) -> None:
        if equation in self.matrix_sides:
            results = [self._multiply(equation)]
        else:
            operands = [self.refs[v] for v in equation.inputs]
            results = primitives.lower(self.b, equation.operation, operands)
        self.refs.update(zip(equation.outputs, results, strict=True))

    def backward(self, equation: Equation) -> None:
        operation, inputs, outputs = equation
        if equation in self.matrix_sides:
            return self._multiply_backward(equation)
        if operation.name == "stop_gradient" or self.cotangents.keys().isdisjoint(outputs):
            return None
        active = trace.differentiable(operation)
        cotangents = [self.cotangent(v) for v in outputs if trace.is_float(self.types[v])]
        if operation.name in (*moves.IDENTITIES, "convert_element_type"):
            gradients = cotangents[: len(active)]
        elif operation.name in ("tanh", "logistic"):
            gradients = [self.b.map(f"{operation.name}_grad", *cotangents, self.refs[outputs[0]])]
        elif operation.name in _BELL_HEIGHTS:  # JAX's own rule may take a float's bits apart.
            slope = _bell(self.b, _BELL_HEIGHTS[operation.name], self.refs[inputs[0]])
            gradients = [self.b.map("mul", cotangents[0], slope)]
        else:
            active = tuple(n for n in active if inputs[n] not in self.uniform)
            operands = [self.refs[v] for v in inputs]
            try:
                rule = _pullback(operation, active)
                gradients = primitives.lower_trace(self.b, *rule, *operands, *cotangents)
            except UnsupportedError as error:
                raise UnsupportedError(f"derivative of {operation.name}: {error}") from None
        for n, gradient in zip(active, gradients, strict=True):
            self.add_cotangent(inputs[n], gradient)
        return None

    def cotangent(self, var: int) -> Refs:
        return self.cotangents.get(var, self.b.literal(0, self.types[var].shape))

    def add_cotangent(self, var: int, term: Refs) -> None:
        if trace.is_float(self.types[var]) and not self.b.is_zero(term):
            self.cotangents[var] = self.b.map("add", self.cotangent(var), term)

    def rounded(self, var: int) -> Refs:
        """A leaf of the carry as it would be if the caller held it between two calls."""
        refs, dtype = self.refs[var], self.types[var].dtype
        is_rounded = dtype.itemsize != 2 or self.b.is_from(f"to_{dtype}", refs).all()
        return refs if is_rounded else self.b.map(f"to_{dtype}", refs)

    def _multiply(self, equation: Equation) -> Refs:
        """Join the products that share an operand, and split one of `concatenate([x, h])`."""
        b, params = self.b, equation.operation.source.params
        side, operand, axes = self._sides(equation)
        constant, result = equation.inputs[side], self.types[equation.outputs[0]]
        dtype = jnp.promote_types(*(self.types[v].dtype for v in equation.inputs))
        precision = params["precision"]
        is_plain = precision is None or (isinstance(precision, tuple) and len(set(precision)) == 1)
        if not is_plain:
            raise UnsupportedError(f"dot_general with the precision {precision}")
        rows = as_matrices(self.refs[operand], *axes[1 - side]).mT
        if len(rows) * rows.shape[1] > MAX_STRETCHES:
            raise UnsupportedError(f"dot_general of more than {MAX_STRETCHES} vectors")
        columns = result.size // (len(rows) * rows.shape[1])

        self.uses[equation], totals = [], []
        for batch, row in np.ndindex(rows.shape[:2]):
            refs, total = rows[batch, row], b.literal(0, [columns])
            turns = np.flatnonzero(np.diff(b.is_from("input", refs))) + 1
            for start, stop in itertools.pairwise([0, *map(int, turns), len(refs)]):
                # Equal references would not do as the key: their gradients may differ.
                key = operand, axes[1 - side], batch, row, start, dtype, precision
                if key not in self.products:
                    index = len(self.products)
                    node = b.add("product", 0, b.value(refs[start:stop]), index)
                    self.products[key] = _Product(index, node, dtype, precision and precision[0])
                product = self.products[key]
                self.uses[equation].append(_Use(product, len(product.blocks), row))
                product.blocks.append(Block(constant, axes[side], batch, start, stop))
                total = b.map("add", total, b.widen(product.node, columns))
            totals.append(total)
        joined = np.reshape(totals, (*rows.shape[:2], columns))
        return (joined if side else joined.mT).reshape(result.shape)

    def _multiply_backward(self, equation: Equation) -> None:
        b = self.b
        side, operand, axes = self._sides(equation)
        shape = self.types[operand].shape
        places = as_matrices(np.arange(math.prod(shape)).reshape(shape), *axes[1 - side]).mT
        batches, rows = places.shape[:2]
        d_y = self.cotangent(equation.outputs[0])
        d_rows = d_y.reshape(batches, rows, -1) if side else d_y.reshape(batches, -1, rows).mT
        gradient = b.literal(0, [places.size]).copy()
        for product, n, row in self.uses[equation]:
            _, _, batch, start, stop = product.blocks[n]
            product.d_blocks[n] = d_rows[batch, row]
            # The first block's equation is the last to be visited.
            if n == 0 and not b.is_zero(d_joined := _d_result(product)):
                node = b.add("transposed_product", stop - start, b.value(d_joined), product.index)
                gradient[places[batch, row, start:stop]] = b.refs(node)
        self.add_cotangent(operand, gradient.reshape(shape))

    def _sides(self, equation: Equation) -> tuple[int, int, list[Any]]:
        """The matrix's position, the other operand, and each one's contracted and batch axes."""
        side = self.matrix_sides[equation]
        numbers = equation.operation.source.params["dimension_numbers"]
        return side, equation.inputs[1 - side], list(zip(*numbers, strict=True))


def _bell(b: Builder, height: float, x: Refs) -> Refs:
    return b.map("mul", b.literal(height), b.map("exp", b.map("neg", b.map("mul", x, x))))


def _d_result(product: _Product) -> Refs:
    return np.concatenate([product.d_blocks[n] for n in range(len(product.blocks))])
