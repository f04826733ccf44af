"""How a cell reaches the kernels: as Python functions on tiles of float32 in registers.

The last axis of every array is made of *parts*, each as wide as the hidden units. A function gets a
flat list with one tile for each part of each array. Its first argument makes a tile from a number.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

Tiles = Sequence[Array]
Full = Callable[[float], Array]


class Stack(NamedTuple):
    """An array that gets `parts` tiles at each step."""

    parts: int
    dtype: Any
    is_multiplied: bool = False  # Whether only matmuls read it. Float32 is then rounded to TF32.


class ForwardStep(NamedTuple):
    """The loop returns `(carry, outputs, saved)`.

    Attributes:
        operand: `(full, vectors, carry, ahead)` gives the tile that multiplies the matrix.
        start: `(full, vectors, carry, inputs)` gives the tiles to compute before the product, and a
            function from the product's tiles to those of `(carry, outputs, saved)`.
        outputs: These are zero at padded steps.
        saved: These may hold anything there, unless they are to be multiplied.
        tiles: How many the step keeps in registers at once.
    """

    operand: Callable[[Full, Tiles, Tiles, Tiles], Array]
    start: Callable[[Full, Tiles, Tiles, Tiles], tuple[Tiles, Callable[[Tiles], Sequence[Tiles]]]]
    outputs: Sequence[Stack]
    saved: Sequence[Stack]
    tiles: int


class BackwardStep(NamedTuple):
    """The loop returns `(d_carry, d_reset_carry, stacks, totals)`. Its carry is `d_carry`.

    A step is cut in two at its product, whose result arrives during the next step. Each half gives
    tiles of stacks, which are zero at padded steps, and terms of totals over all live steps.

    Attributes:
        start: `(full, vectors, inputs)` gives the slopes, and a function from the gradient of the
            new carry to `(stacks, terms, pending)`.
        close: `(full, vectors, pending, product)` gives `(d_carry, stacks, terms)`.
        stacks: Those of each half. The very first multiplies the transposed matrix.
        totals: The parts of each total, for each half.
        pending: How many tiles pass between the halves.
        tiles: How many the step keeps in registers at once.
    """

    start: Callable[[Full, Tiles, Tiles], tuple[Tiles, Callable[[Tiles], Sequence[Tiles]]]]
    close: Callable[[Full, Tiles, Tiles, Array], Sequence[Tiles]]
    stacks: Sequence[Sequence[Stack]]
    totals: Sequence[Sequence[int]]
    pending: int
    tiles: int


class LoopOperands(NamedTuple):
    """What either loop reads. Where `clear` is set, a step starts from `reset_carry`."""

    matrix: Any  # [H, parts * H]
    vectors: Sequence[Any]  # [parts * H]
    carry: Sequence[Any]  # [B, parts * H]
    reset_carry: Sequence[Any] | None  # [parts * H]. None is zeros.
    inputs: Sequence[Any]  # [T, B, parts * H]
    ahead: Sequence[Any]  # Likewise: the inputs of `ForwardStep.operand`.
    live: Array | None  # [T, B]. None is all true.
    clear: Array | None  # [T, B]. None is all false.
