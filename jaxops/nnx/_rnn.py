"""A faster `RNN` for NNX, around Flax's own cells."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Unpack, overload

import jax
from flax import nnx
from flax.errors import TraceContextError
from flax.nnx.filterlib import Filter
from jax import Array
from jax.typing import ArrayLike

from jaxops._dispatch.choice import Implementation
from jaxops._flax import rnn
from jaxops._flax.one_row import UnsafeCellError
from jaxops._flax.signatures import ReturnCarry, RNNCallOptions

_FLAX_CELLS = nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell


class _CallOptions(RNNCallOptions, total=False):
    rngs: nnx.Rngs | nnx.RngStream | None


class RNN(nnx.RNN, Generic[ReturnCarry]):
    """`flax.nnx.RNN`, with the cell run by `jaxops.recurrent`.

    Arguments, state and results are Flax's, so checkpoints load as they are. The main difference is
    padding: padded outputs are zero, and a row of length 0 returns its initial carry. A cell that
    mixes rows, draws random numbers or changes a variable runs in Flax's own loop, where the
    options that Flax lacks raise `ValueError`. Only that loop reads `unroll`.

    >>> rnn = RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
    >>> rnn(jnp.ones((2, 5, 3)), seq_lengths=jnp.array([5, 2])).shape
    (2, 5, 8)

    Args:
        cell: A Flax cell, or any other `nnx.RNNCellBase`.
        implementation: As in `jaxops.lstm_cell`. A call may override it.
        checkpoint_every: As in `jaxops.lstm`. A call may override it.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        time_major: bool = False,
        return_carry: ReturnCarry = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int = 1,
        state_axes: Mapping[Any, int | type[nnx.Carry] | None] | None = None,
        broadcast_rngs: Filter = None,
        rngs: nnx.Rngs | nnx.RngStream | bool = True,
        implementation: Implementation | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        super().__init__(
            cell,
            time_major=time_major,
            return_carry=return_carry,
            reverse=reverse,
            keep_order=keep_order,
            unroll=unroll,
            state_axes=state_axes,
            broadcast_rngs=broadcast_rngs,
            rngs=rngs,
        )
        self.implementation = implementation
        self.checkpoint_every = checkpoint_every

    @overload
    def __call__(
        self, inputs: Array, *, return_carry: Literal[True], **options: Unpack[_CallOptions]
    ) -> tuple[Any, Array]: ...
    @overload
    def __call__(
        self, inputs: Array, *, return_carry: Literal[False], **options: Unpack[_CallOptions]
    ) -> Array: ...
    @overload
    def __call__(
        self: "RNN[Literal[True]]",
        inputs: Array,
        *,
        return_carry: None = None,
        **options: Unpack[_CallOptions],
    ) -> tuple[Any, Array]: ...
    @overload
    def __call__(
        self: "RNN[Literal[False]]",
        inputs: Array,
        *,
        return_carry: None = None,
        **options: Unpack[_CallOptions],
    ) -> Array: ...
    @overload
    def __call__(
        self, inputs: Array, *, return_carry: bool | None = None, **options: Unpack[_CallOptions]
    ) -> Any: ...
    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        seq_lengths: ArrayLike | Sequence[int] | None = None,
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

        An option that the constructor has too takes the module's value when it is None.

        Args:
            inputs: `[*batch, T, *features]`, or `[T, *batch, *features]` if `time_major`.
            initial_carry: The carry before the first step. None is `reset_carry`, or without that
                the cell's own initial carry.
            seq_lengths: Integers that broadcast to the batch axes. The steps from each length on
                are padding.
            mask: Booleans, shaped like `inputs` without the cell's feature axes. False is padding.
            resets: Booleans of that shape too. True marks the first step of a segment, in input
                order.
            reset_carry: A carry with no batch axes, from which each segment starts. It has a
                gradient. None is zeros, whatever the cell's `carry_init`.
            return_carry: Whether to return the last carry too.
            time_major: Whether time is the first axis.
            reverse: Run from each row's last real step to its first.
            keep_order: With `reverse`, give the outputs in input order.
            rngs: For the cell's own initial carry, in place of the module's stream.
            checkpoint_every: As in `jaxops.lstm`.
            implementation: As in `jaxops.lstm_cell`.

        Returns:
            The outputs, or `(carry, outputs)` with `return_carry`.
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
