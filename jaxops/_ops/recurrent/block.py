"""The block form of the LSTM, from Deeplearning4j and TensorFlow: one matrix, seven outputs."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation, record_no_kernel
from jaxops._dispatch.target import find_target
from jaxops._display import brief_repr
from jaxops._ops.recurrent.cells import lstm as equations
from jaxops._ops.recurrent.cells.lstm import Carry, Weights
from jaxops._ops.recurrent.cells.options import CellOptions
from jaxops._ops.recurrent.layer import promote
from jaxops._ops.recurrent.options import Flags, LoopOptions, check_cell, check_loop
from jaxops._ops.recurrent.padding import where
from jaxops._ops.recurrent.run import run
from jaxops._ops.recurrent.weights import LSTMCarry, LSTMWeights, reorder_gates

BLOCK_GATES = "igfo"  # The block form calls g "z".
_DATA_FORMATS = ("TNS", "NST", "NTS")  # Time, batch (N) and features (S), by Deeplearning4j's code.


class LSTMBlock(NamedTuple):
    """Everything that a block LSTM computes. Its state is `(c, y)`.

    Attributes:
        i: The input gate.
        c: The cell state, in at least float32.
        f: The forget gate.
        o: The output gate.
        z: The candidate, `g` in `lstm_cell`.
        h: `tanh(c)`.
        y: The output `o * h`, which `lstm_cell` and TensorFlow call `h`.
    """

    i: Array
    c: Array
    f: Array
    o: Array
    z: Array
    h: Array
    y: Array

    def __repr__(self) -> str:
        return brief_repr(self)


jax.export.register_namedtuple_serialization(LSTMBlock, serialized_name="jaxops.LSTMBlock")


class _BlockWeights(NamedTuple):
    w: Array
    b: Array
    peephole: list[Array] | None


def lstm_block_cell(
    x: ArrayLike,
    c_prev: ArrayLike,
    y_prev: ArrayLike,
    w: ArrayLike,
    b: ArrayLike,
    *,
    peephole: Sequence[ArrayLike] | Array | None = None,
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
) -> LSTMBlock:
    """One step of a block LSTM. All seven outputs are differentiable.

    Args:
        x: The input `[B, I]`.
        c_prev: The previous cell state `[B, H]`.
        y_prev: The previous output `[B, H]`.
        w: `[I + H, 4H]`, which multiplies `concatenate([x, y_prev])`. The gates are i, z, f, o.
        b: `[4H]`, in that order too.
        peephole: `(wci, wcf, wco)`, each `[H]`, or None.
        forget_bias: Added to the forget gate. Static.
        cell_clip: The bound on `|c|`. None, or a value of zero or less, is no bound. Static.

    Returns:
        Seven arrays `[B, H]`.

    >>> x, state = jnp.ones((1, 3)), jnp.zeros((1, 2))
    >>> block = jaxops.lstm_block_cell(x, state, state, jnp.zeros((5, 8)), jnp.zeros(8))
    >>> block.i.tolist(), block.y.tolist()
    ([[0.5, 0.5]], [[0.0, 0.0]])
    """
    x = check.ranked("x", x, ("B", "I"))
    weights = check_block_weights(w, b, peephole, in_features=x.shape[1])
    shape = x.shape[0], weights.b.shape[0] // 4
    c_prev = check.shaped("c_prev", c_prev, shape, "[B, H]")
    y_prev = check.shaped("y_prev", y_prev, shape, "[B, H]")
    return _block_cell(weights, (c_prev, y_prev), x, cell=check_cell(forget_bias, cell_clip))


def lstm_block_time_loop(
    x: ArrayLike,
    c0: ArrayLike,
    y0: ArrayLike,
    w: ArrayLike,
    b: ArrayLike,
    *,
    max_seq_length: ArrayLike | None = None,
    data_format: Literal["TNS", "NST", "NTS", 0, 1, 2] = "TNS",
    peephole: Sequence[ArrayLike] | Array | None = None,
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
    implementation: Implementation | None = None,
) -> LSTMBlock:
    """A block LSTM over whole sequences, on the same kernels as `lstm`.

    Each step is `lstm_block_cell`, which describes the arguments not listed here.

    Args:
        x: The inputs, laid out as `data_format` says.
        c0: The initial cell state `[B, H]`.
        y0: The initial output `[B, H]`.
        max_seq_length: One integer, which may be traced. From that step on all outputs are zero.
        data_format: "TNS" or 0 for `[T, B, I]`; "NST" or 1 for `[B, I, T]`; "NTS" or 2 for
            `[B, T, I]`.
        implementation: As in `lstm_cell`.

    Returns:
        Seven arrays laid out like `x`, with H in place of I.

    >>> x, state = jnp.ones((4, 1, 3)), jnp.zeros((1, 2))
    >>> w, b = jnp.zeros((5, 8)), jnp.zeros(8)
    >>> jaxops.lstm_block_time_loop(x, state, state, w, b, max_seq_length=3).f[:, 0, 0].tolist()
    [0.5, 0.5, 0.5, 0.0]
    """
    check.one_of("data_format", data_format, (*_DATA_FORMATS, 0, 1, 2))
    layout = data_format if isinstance(data_format, str) else _DATA_FORMATS[data_format]
    x = check.ranked("x", x, layout)
    steps, batch, in_features = (x.shape[layout.index(axis)] for axis in "TNS")
    weights = check_block_weights(w, b, peephole, in_features=in_features)
    shape = batch, weights.b.shape[0] // 4
    carry = check.shaped("c0", c0, shape, "[B, H]"), check.shaped("y0", y0, shape, "[B, H]")
    length = check.lengths("max_seq_length", max_seq_length, (), "one for all rows", steps=steps)
    cell, target = check_cell(forget_bias, cell_clip), find_target((x, carry, weights))
    options = check_loop("lstm_block_time_loop", target, implementation, layout != "NTS")
    return _time_loop(weights, carry, x, length, layout=layout, cell=cell, options=options)


def check_block_weights(w: Any, b: Any, peephole: Any, *, in_features: int | None) -> _BlockWeights:
    """Without `in_features`, the number of inputs is read from `w`."""
    w = check.ranked("w", w, ("I + H", "4H"))
    check.float_dtype("the type of w", w.dtype)
    hidden, extra = divmod(w.shape[1], 4)
    if extra or (in_features is None and w.shape[0] < hidden):
        raise ValueError(f"w must have shape [I + H, 4H], got {w.shape}")
    if in_features is not None:
        meaning = f"[I + H, 4H], where x has I = {in_features}"
        w = check.shaped("w", w, (in_features + hidden, 4 * hidden), meaning)
    b = check.shaped("b", b, (4 * hidden,), "[4H]")
    if peephole is None:
        return _BlockWeights(w, b, None)
    if not isinstance(peephole, tuple | list):
        peephole = check.shaped("peephole", peephole, (3, hidden), "wci, wcf and wco")
    if len(peephole) != 3:
        raise ValueError(f"peephole must be (wci, wcf, wco), got {len(peephole)} vectors")
    rows = [check.shaped(f"peephole[{i}]", p, (hidden,), "[H]") for i, p in enumerate(peephole)]
    return _BlockWeights(w, b, rows)


@functools.partial(jax.jit, static_argnames="cell")
def _block_cell(
    block_weights: _BlockWeights, carry: tuple[Array, Array], x: Array, *, cell: CellOptions
) -> LSTMBlock:
    x = record_no_kernel("lstm_block_cell", x)
    weights, carry, _, x = promote(as_lstm_weights(block_weights), carry, None, x, x.shape[:1])
    return _step(weights, carry, x, cell)


@functools.partial(jax.jit, static_argnames=("layout", "cell", "options"))
def _time_loop(
    block_weights: _BlockWeights,
    carry: tuple[Array, Array],
    x: Array,
    length: Array | None,
    *,
    layout: str,
    cell: CellOptions,
    options: LoopOptions,
) -> LSTMBlock:
    x = x.transpose([layout.index(axis) for axis in "TNS"])
    weights, carry, _, x = promote(as_lstm_weights(block_weights), carry, None, x, x.shape[1:2])
    live = None
    if length is not None:
        within = check.steps_within("max_seq_length", length, x.shape[0])
        live = jnp.broadcast_to(within[:, None], x.shape[:2])

    def with_cells(weights: Weights, carry: Carry, x: Array) -> tuple[Carry, Carry]:
        new, _ = equations.cell(cell, weights, carry, x)
        return LSTMCarry(*new), new

    def swap_layout(tree: Any) -> Any:
        return tree if options.time_major else jax.tree.map(lambda a: a.swapaxes(0, 1), tree)

    inputs, flags = swap_layout((x, Flags(mask=live)))
    rough = options._replace(rough_logistic=True)
    _, outputs = run(with_cells, weights, carry, None, inputs, flags, rough)
    cs, ys = swap_layout(outputs)

    # Given every c and y, the steps are independent. Under jit, XLA drops the outputs not used.
    def previous(first: Array, every: Array) -> Array:
        is_first = jnp.arange(every.shape[0])[:, None, None] == 0
        return where(live, jnp.where(is_first, first[None], jnp.roll(every, 1, axis=0)))

    carries = previous(carry[0], cs), previous(carry[1], ys)
    step = functools.partial(_step, weights, cell=cell)
    block = jax.vmap(step)(carries, where(live, x))
    block = LSTMBlock(*(where(live, output) for output in block))._replace(c=cs, y=ys)
    return LSTMBlock(*(a.transpose(["TNS".index(axis) for axis in layout]) for a in block))


def as_lstm_weights(block_weights: _BlockWeights) -> LSTMWeights:
    w, b, peephole = block_weights
    w, b = (reorder_gates(array, BLOCK_GATES, "ifgo") for array in (w, b))
    kernel, recurrent_kernel = jnp.split(w, [w.shape[0] - w.shape[1] // 4])
    peephole = None if peephole is None else jnp.stack(peephole)
    return LSTMWeights(kernel, recurrent_kernel, b, peephole)


def _step(weights: Weights, carry: tuple[Array, Array], x: Array, cell: CellOptions) -> LSTMBlock:
    new = jax.vmap(functools.partial(equations.step, cell, weights))(carry, x)
    block = LSTMBlock(i=new.i, c=new.c, f=new.f, o=new.o, z=new.g, h=new.activated_c, y=new.h)
    return LSTMBlock(*(output.astype(x.dtype) for output in block))._replace(c=new.c)
