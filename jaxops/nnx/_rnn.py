"""A faster `RNN` for NNX, around Flax's own cells."""

import functools
from typing import Any

import jax
from flax import nnx
from flax.errors import TraceContextError
from jax import Array
from jax.typing import ArrayLike

from jaxops._dispatch.choice import Implementation
from jaxops._flax import rnn
from jaxops._flax.one_row import UnsafeCellError

_FLAX_CELLS = nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with the cell run by `jaxops.recurrent`.

    Arguments, state and results are Flax's, so checkpoints load as they are, except that
    padded outputs are zero and a row of length 0 returns its initial carry. A cell that mixes
    rows, draws random numbers or changes a variable runs in Flax's own loop, and refuses the
    options that Flax lacks.

    >>> rnn = RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
    >>> rnn(jnp.ones((2, 5, 3)), seq_lengths=jnp.array([5, 2])).shape
    (2, 5, 8)

    Args:
        cell: a Flax cell.
        implementation: as in `jaxops.lstm`. A call may override it.
        checkpoint_every: likewise.
        **flax_options: as in `flax.nnx.RNN`.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        implementation: Implementation | None = None,
        checkpoint_every: int | None = None,
        **flax_options: Any,
    ) -> None:
        super().__init__(cell, **flax_options)
        self.implementation = implementation
        self.checkpoint_every = checkpoint_every

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        seq_lengths: Array | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_carry: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        checkpoint_every: int | None = None,
        implementation: Implementation | None = None,
    ) -> Any:
        """Runs the cell over `inputs`, as `flax.nnx.RNN` does.

        `mask` and `resets` are booleans, shaped like `inputs` without the cell's feature axes.
        False in `mask` is padding. True in `resets` marks the first step of a segment, in input
        order. Each segment starts from `reset_carry`, a carry with no batch axes, or from zeros.
        """
        call = rnn.resolve(
            self,
            inputs,
            (seq_lengths, mask, resets, reset_carry),
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            checkpoint_every=checkpoint_every,
            implementation=implementation,
        )
        # Keys are drawn as Flax draws them, so that a seeded run repeats after the switch.
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        stream = self.rngs if rngs is None else rngs
        carry = call.first_carry(initial_carry, lambda shape: _new_carry(self.cell, shape, stream))
        try:
            if any(isinstance(axis, int) for axis in self.state_axes.values()):
                raise UnsafeCellError("has variables for each step")
            return rnn.run(functools.partial(_step_of_copy, self.cell), carry, call)
        except UnsafeCellError as error:
            why = error
        return rnn.in_flax(super().__call__, self.cell, carry, call, why)


def _new_carry(cell: Any, shape: tuple[int, ...], rngs: nnx.RngStream | None) -> Any:
    try:
        return cell.initialize_carry(shape, rngs)
    except TraceContextError:
        # A transform closed over the module, so its stream cannot advance. Zeros need no key.
        stock = [cell_type.initialize_carry for cell_type in _FLAX_CELLS]
        if type(cell).initialize_carry not in stock or cell.carry_init is not None:
            raise
        return cell.initialize_carry(shape, nnx.Rngs(0))


def _step_of_copy(cell: nnx.RNNCellBase, carry: Any, x: Array) -> Any:
    cell = nnx.clone(cell)
    graph, before = nnx.split(cell)
    leaves = jax.tree.leaves_with_path(before)
    results = cell(carry, x)
    new_graph, after = nnx.split(cell)
    if new_graph != graph:
        raise UnsafeCellError("changes a variable or an attribute")
    return results, rnn.replaced(leaves, after)
