"""The LSTM's weights and carry: their records, their initial values and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._checks import check, dtypes
from jaxops._display import brief_repr


class LSTMWeights(NamedTuple):
    """The weights of an LSTM with I inputs and H hidden units. The gates are i, f, g, o.

    Attributes:
        kernel: [I, 4H], which multiplies the input.
        recurrent_kernel: [H, 4H], which multiplies the previous output.
        bias: [4H].
        peephole: [3, H] for the gates i, f and o, or None.
    """

    kernel: Array
    recurrent_kernel: Array
    bias: Array
    peephole: Array | None = None

    def __repr__(self) -> str:
        return brief_repr(self)


class _Pair(NamedTuple):
    c: Array
    h: Array


class _NamesTheCure(type):
    """`lax.scan` refuses a tuple that turns into a record, and shows only the record's class."""

    def __repr__(cls) -> str:
        return (
            "<class 'jaxops.LSTMCarry'> (a loop must start from jaxops.LSTMCarry(c, h) or "
            "jaxops.lstm_zero_carry, not from a plain tuple)"
        )


class LSTMCarry(_Pair, metaclass=_NamesTheCure):
    """The state of an LSTM. Every function that takes one also takes a plain `(c, h)`.

    Attributes:
        c: The cell state [*batch, H], in at least float32.
        h: The last output [*batch, H].
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return brief_repr(self)


# So that an exported function may take and return them.
jax.export.register_namedtuple_serialization(LSTMWeights, serialized_name="jaxops.LSTMWeights")
jax.export.register_namedtuple_serialization(LSTMCarry, serialized_name="jaxops.LSTMCarry")


def lstm_init(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    peephole: bool = False,
    dtype: DTypeLike = jnp.float32,
) -> LSTMWeights:
    """New weights, drawn as Flax draws them.

    The kernel is LeCun normal, each gate's recurrent kernel is orthogonal, and the rest is zero.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5, peephole=True)
    >>> [w.shape for w in weights]
    [(3, 20), (5, 20), (20,), (3, 5)]
    """
    in_features = check.integer("in_features", in_features, at_least=0)
    hidden = check.integer("hidden_features", hidden_features, at_least=0)
    peephole = check.boolean("peephole", peephole)
    dtype = check.float_dtype("dtype", dtype)
    kernel_key, *gate_keys = split_key(key, 5)

    def draw(initializer: jax.nn.initializers.Initializer, key: Array, *shape: int) -> Array:
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        return initializer(key, shape, dtypes.accumulator(dtype)).astype(dtype)  # No 16-bit QR.

    gates = [draw(jax.nn.initializers.orthogonal(), key, hidden, hidden) for key in gate_keys]
    return LSTMWeights(
        kernel=draw(jax.nn.initializers.lecun_normal(), kernel_key, in_features, 4 * hidden),
        recurrent_kernel=jnp.concatenate(gates, axis=1),
        bias=jnp.zeros(4 * hidden, dtype),
        peephole=jnp.zeros((3, hidden), dtype) if peephole else None,
    )


def lstm_zero_carry(
    weights: LSTMWeights, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
) -> LSTMCarry:
    """A carry of zeros, with the types that `lstm_cell` returns, so that `lax.scan` accepts it.

    Args:
        weights: The LSTM's weights.
        batch_shape: The axes before H.
        dtype: The type of the inputs to come, if it is wider than that of the weights.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 5, dtype=jnp.bfloat16)
    >>> jaxops.lstm_zero_carry(weights, (2,))
    LSTMCarry(c=float32[2,5], h=bfloat16[2,5])
    """
    weights = check_weights(weights)
    inputs = None if dtype is None else check.float_dtype("dtype", dtype)
    dtype = jnp.result_type(*jax.tree.leaves((weights, inputs)))
    return zero_carry(batch_shape, weights.recurrent_kernel.shape[0], dtype)


def zero_carry(batch_shape: int | Sequence[int], hidden: int, dtype: DTypeLike) -> LSTMCarry:
    """The zeros that an LSTM which runs in `dtype` starts from."""
    sizes = batch_shape if isinstance(batch_shape, Sequence) else [batch_shape]
    shape = (*(check.size("batch_shape", size) for size in sizes), hidden)
    return LSTMCarry(jnp.zeros(shape, dtypes.accumulator(dtype)), jnp.zeros(shape, dtype))


def reorder_gates(array: Array, source: str, target: str) -> Array:
    """The blocks of the last axis, a letter for each, moved from one order to another."""
    blocks = dict(zip(source, jnp.split(array, len(source), axis=-1), strict=True))
    return jnp.concatenate([blocks[gate] for gate in target], axis=-1)


def split_key(key: Any, count: int) -> Array:
    """`jax.random.split`, with an error that names the argument."""
    try:
        return jax.random.split(key, count)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one key from jax.random.key, got {key!r}") from error


def check_weights(weights: Any, name: str = "weights") -> LSTMWeights:
    """`weights` as a record of floating-point arrays whose shapes agree."""
    if not isinstance(weights, tuple | list) or len(weights) not in (3, 4):
        raise TypeError(f"{name} must be an LSTMWeights, got {type(weights).__name__}")
    kernel, recurrent, bias, peephole = LSTMWeights(*weights)
    kernel = check.ranked(f"{name}.kernel", kernel, ("I", "4H"))
    recurrent = check.ranked(f"{name}.recurrent_kernel", recurrent, ("H", "4H"))
    in_features, hidden = kernel.shape[0], recurrent.shape[0]
    recurrent = check.shaped(f"{name}.recurrent_kernel", recurrent, (hidden, 4 * hidden), "[H, 4H]")
    kernel = check.shaped(f"{name}.kernel", kernel, (in_features, 4 * hidden), "[I, 4H]")
    bias = check.shaped(f"{name}.bias", bias, (4 * hidden,), "[4H]")
    if peephole is not None:
        peephole = check.shaped(f"{name}.peephole", peephole, (3, hidden), "[3, H]")
    check.float_dtype(f"the type of {name}.kernel", kernel.dtype)
    check.float_dtype(f"the type of {name}.recurrent_kernel", recurrent.dtype)
    return LSTMWeights(kernel, recurrent, bias, peephole)


def check_reset_carry(name: str, carry: Any, hidden: int) -> LSTMCarry | None:
    """An optional carry with no batch axes."""
    return None if carry is None else check_carry(name, carry, (hidden,), "[H], with no batch axes")


def check_carry(
    name: str, carry: Any, shape: check.Shape, meaning: str = "the batch axes of x, then H"
) -> LSTMCarry:
    """A carry as a record of two arrays of this shape."""
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        raise TypeError(f"{name} must be a pair (c, h) or None, got {type(carry).__name__}")
    c, h = carry
    return LSTMCarry(
        check.shaped(f"{name}.c", c, shape, meaning),
        check.shaped(f"{name}.h", h, shape, meaning),
    )
