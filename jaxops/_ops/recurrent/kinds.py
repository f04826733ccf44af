"""What differs between an LSTM and a GRU, for the layers, stacks and modules that serve both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._checks import check, dtypes
from jaxops._ops.recurrent.cells import gru, lstm
from jaxops._ops.recurrent.weights import GRUWeights, LSTMCarry, LSTMWeights

Weights = LSTMWeights | GRUWeights
Carry = Any  # An `LSTMCarry`, or a GRU's one array.


class Kind(NamedTuple):
    """The weights are two kernels, a bias, and a fourth array that may be None."""

    name: str
    record: Any  # `LSTMWeights` or `GRUWeights`.
    gates: int
    option: str  # The argument that asks for the fourth array,
    rows: tuple[int, ...]  # and that array's axes before H.
    cell: Callable[..., tuple[Carry, Array]]

    def shapes(self, in_features: int, hidden: int) -> dict[str, check.Shape]:
        width = self.gates * hidden
        shapes = (in_features, width), (hidden, width), (width,), (*self.rows, hidden)
        return dict(zip(self.record._fields, shapes, strict=True))


LSTM = Kind("LSTM", LSTMWeights, 4, "peephole", (3,), lstm.cell)
GRU = Kind("GRU", GRUWeights, 3, "reset_after", (), gru.cell)


def kind_of(weights: Any) -> Kind:
    """A plain tuple stands for an LSTM's weights."""
    return GRU if isinstance(weights, GRUWeights) else LSTM


def hidden_size(weights: Weights) -> int:
    return weights.recurrent_kernel.shape[0]


def init(kind: Kind, key: Any, in_features: Any, hidden: Any, option: Any, dtype: Any) -> Any:
    """The kernel is LeCun normal, each gate's recurrent kernel orthogonal, and the rest zero."""
    in_features = check.integer("in_features", in_features, at_least=0)
    hidden = check.integer("hidden_features", hidden, at_least=0)
    option, dtype = check.boolean(kind.option, option), check.float_dtype("dtype", dtype)
    kernel_key, *gate_keys = split_key(key, 1 + kind.gates)

    def draw(initializer: jax.nn.initializers.Initializer, key: Array, shape: Any) -> Array:
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        return initializer(key, shape, dtypes.accumulator(dtype)).astype(dtype)  # No 16-bit QR.

    kernel, _, bias, fourth = kind.shapes(in_features, hidden).values()
    gates = [draw(jax.nn.initializers.orthogonal(), key, (hidden, hidden)) for key in gate_keys]
    return kind.record(
        draw(jax.nn.initializers.lecun_normal(), kernel_key, kernel),
        jnp.concatenate(gates, axis=1),
        jnp.zeros(bias, dtype),
        jnp.zeros(fourth, dtype) if option else None,
    )


def split_key(key: Any, count: int) -> Array:
    """`jax.random.split`, with an error that names the argument."""
    try:
        return jax.random.split(key, count)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one key from jax.random.key, got {key!r}") from error


def check_weights(kind: Kind, weights: Any, name: str = "weights") -> Any:
    """`weights` as a record of floating-point arrays whose shapes agree."""
    record, gates = kind.record, f"{kind.gates}H"
    is_other = isinstance(weights, Weights) and not isinstance(weights, record)
    lengths = range(4 - len(record._field_defaults), 5)
    if not isinstance(weights, tuple | list) or len(weights) not in lengths or is_other:
        expected = f"{'an' if kind is LSTM else 'a'} {record.__name__}"
        raise TypeError(f"{name} must be {expected}, got {type(weights).__name__}")
    kernel, recurrent, bias, fourth = record(*weights)
    kernel = check.ranked(f"{name}.kernel", kernel, ("I", gates))
    recurrent = check.ranked(f"{name}.recurrent_kernel", recurrent, ("H", gates))
    shapes = kind.shapes(kernel.shape[0], recurrent.shape[0])

    def shaped(field: str, array: Any, *axes: Any) -> Array:
        meaning = f"[{', '.join(map(str, axes))}]"
        return check.shaped(f"{name}.{field}", array, shapes[field], meaning)

    recurrent = shaped("recurrent_kernel", recurrent, "H", gates)
    kernel, bias = shaped("kernel", kernel, "I", gates), shaped("bias", bias, gates)
    fourth = None if fourth is None else shaped(record._fields[3], fourth, *kind.rows, "H")
    check.float_dtype(f"the type of {name}.kernel", kernel.dtype)
    check.float_dtype(f"the type of {name}.recurrent_kernel", recurrent.dtype)
    return record(kernel, recurrent, bias, fourth)


def check_carry(kind: Kind, name: str, carry: Any, batch_shape: Any, hidden: int) -> Carry:
    """An optional carry. A reset carry has None for its `batch_shape`."""
    meaning = "[H], with no batch axes" if batch_shape is None else "the batch axes of x, then H"
    shape = *(batch_shape or ()), hidden
    if carry is None or kind is GRU:
        return carry if carry is None else check.shaped(name, carry, shape, meaning)
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        raise TypeError(f"{name} must be a pair (c, h) or None, got {type(carry).__name__}")
    c = check.shaped(f"{name}.c", carry[0], shape, meaning)
    return LSTMCarry(c, check.shaped(f"{name}.h", carry[1], shape, meaning))


def zero_carry(kind: Kind, batch_shape: int | Sequence[int], hidden: int, dtype: Any) -> Carry:
    """The zeros that a layer which runs in `dtype` starts from."""
    sizes = batch_shape if isinstance(batch_shape, Sequence) else [batch_shape]
    shape = (*(check.size("batch_shape", size) for size in sizes), hidden)
    wide = jnp.zeros(shape, dtypes.accumulator(dtype))
    return LSTMCarry(wide, jnp.zeros(shape, dtype)) if kind is LSTM else wide


def typed(carry: Carry, dtype: DTypeLike) -> Carry:
    """An optional carry for a layer that runs in `dtype`. What accumulates is at least float32."""
    wide = dtypes.accumulator(dtype)
    if isinstance(carry, tuple):
        return LSTMCarry(carry[0].astype(wide), carry[1].astype(dtype))
    return None if carry is None else carry.astype(wide)
