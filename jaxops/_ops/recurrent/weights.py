"""The records that hold weights and states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._display import brief_repr


class LSTMWeights(NamedTuple):
    """The weights of an LSTM with I inputs and H hidden units. The gates are i, f, g, o.

    Attributes:
        kernel: `[I, 4H]`, which multiplies the input.
        recurrent_kernel: `[H, 4H]`, which multiplies the previous output.
        bias: `[4H]`.
        peephole: `[3, H]` for the gates i, f and o, or None.
    """

    kernel: Array
    recurrent_kernel: Array
    bias: Array
    peephole: Array | None = None

    def __repr__(self) -> str:
        return brief_repr(self)


class GRUWeights(NamedTuple):
    """The weights of a GRU with I inputs and H hidden units. The gates are r, z, n.

    Attributes:
        kernel: `[I, 3H]`, which multiplies the input.
        recurrent_kernel: `[H, 3H]`, which multiplies the carry.
        bias: `[3H]`.
        recurrent_bias: `[H]`, inside the reset gate's product. None chooses the other form, which
            resets *before* the recurrent product. So for the usual form with no such bias, as in
            Flax NNX, pass zeros.
    """

    kernel: Array
    recurrent_kernel: Array
    bias: Array
    recurrent_bias: Array | None

    def __repr__(self) -> str:
        return brief_repr(self)


class _Pair(NamedTuple):
    c: Array
    h: Array


class _ReprWithHint(type):
    """`lax.scan` refuses a tuple that turns into a record, and shows only the record's class."""

    def __repr__(cls) -> str:
        return (
            "<class 'jaxops.LSTMCarry'> (a loop must start from jaxops.LSTMCarry(c, h) or "
            "jaxops.lstm_zero_carry, not from a plain tuple)"
        )


class LSTMCarry(_Pair, metaclass=_ReprWithHint):
    """The state of an LSTM. Every function that takes one also takes a plain `(c, h)`.

    Attributes:
        c: The cell state `[*batch, H]`, in at least float32.
        h: The last output `[*batch, H]`.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return brief_repr(self)


# So that an exported function may take and return them.
jax.export.register_namedtuple_serialization(LSTMWeights, serialized_name="jaxops.LSTMWeights")
jax.export.register_namedtuple_serialization(GRUWeights, serialized_name="jaxops.GRUWeights")
jax.export.register_namedtuple_serialization(LSTMCarry, serialized_name="jaxops.LSTMCarry")


def reorder_gates(array: Array, source: str, target: str) -> Array:
    """The blocks of the last axis, a letter for each, moved from one order to another."""
    blocks = dict(zip(source, jnp.split(array, len(source), axis=-1), strict=True))
    return jnp.concatenate([blocks[gate] for gate in target], axis=-1)
