"""What the NNX and Linen `RNN` share: Flax's calling conventions on top of `jaxops.lstm`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._ops.recurrent.lstm import lstm
from jaxops._ops.recurrent.weights import LSTMWeights, check_carry

Carry = tuple[Array, Array]


class LSTMCell(Protocol):
    """The settings that all of Flax's LSTM cells have."""

    gate_fn: Callable[..., Any]
    activation_fn: Callable[..., Any]
    dtype: DTypeLike | None


class RNNOptions(NamedTuple):
    """The settings that a module is built with and a call may override."""

    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool
    implementation: Implementation | None


def resolve_options(rnn: Any, **overrides: Any) -> RNNOptions:
    """Takes each option from the call, or from the module where the call gave None."""
    built = RNNOptions(*(getattr(rnn, name) for name in RNNOptions._fields))
    return built._replace(**{name: value for name, value in overrides.items() if value is not None})


def is_complex(cell: Any, *arrays: Any) -> bool:
    """Whether the cell would compute in complex numbers, which only Flax's loop can."""
    types = [getattr(x, "dtype", None) for x in (cell, *jax.tree.leaves(arrays))]
    types.append(cell.param_dtype)
    return any(t is not None and jnp.issubdtype(t, jnp.complexfloating) for t in types)


def check_flax_can_run(cell: Any, resets: ArrayLike | None, options: RNNOptions) -> None:
    """Refuses what Flax's own loop would have to ignore."""
    cause = (
        f"needs an unmodified LSTM cell, but this {type(cell).__name__} runs in Flax's own loop, "
        "as any cell does with complex numbers, scanned parameters or an interceptor"
    )
    if resets is not None:
        raise ValueError(f"resets {cause}")
    if options.implementation not in (None, "xla"):
        raise ValueError(f"implementation={options.implementation!r} {cause}; try None")


def step_shape(inputs: Array, time_major: bool) -> tuple[int, ...]:
    """The shape of `inputs` without its time axis."""
    if inputs.ndim < 2:
        raise ValueError(f"inputs needs a time and a feature axis, got shape {inputs.shape}")
    return inputs.shape[1:] if time_major else inputs.shape[:-2] + inputs.shape[-1:]


def join_gates(
    kernels: list[Array], recurrent_kernels: list[Array], biases: list[Array]
) -> LSTMWeights:
    """Joins parameters that a cell keeps per gate, in the order i, f, g, o."""
    return LSTMWeights(*(jnp.concatenate(p, axis=-1) for p in (kernels, recurrent_kernels, biases)))


def run_lstm(
    cell: LSTMCell,
    weights: LSTMWeights,
    carry: Carry,
    inputs: Array,
    seq_lengths: ArrayLike | None,
    resets: ArrayLike | None,
    options: RNNOptions,
) -> Array | tuple[Carry, Array]:
    """Returns what Flax's `RNN` returns for this cell, in the same order and types."""
    *batch_shape, _ = step_shape(inputs, options.time_major)
    in_features, hidden = weights.kernel.shape[0], weights.recurrent_kernel.shape[0]
    check.shaped("inputs", inputs, (*inputs.shape[:-1], in_features), "the cell's features last")
    c0, h0 = check_carry("initial_carry", carry, (*batch_shape, hidden))
    dtype = cell.dtype
    if dtype is None:
        dtype = jnp.result_type(inputs, h0, *jax.tree.leaves(weights))
    # Flax multiplies the gates into c, so float32 parameters give float32 results whatever `dtype`.
    result_dtype = jnp.result_type(dtype, c0)

    steps = inputs.shape[0 if options.time_major else -2]
    if seq_lengths is not None:
        seq_lengths = _broadcast_lengths(seq_lengths, tuple(batch_shape), steps)

    (c, h), outputs = lstm(
        jax.tree.map(lambda w: w.astype(dtype), weights),
        jnp.asarray(inputs, dtype),
        initial_carry=(c0, h0.astype(dtype)),
        seq_lengths=seq_lengths,
        resets=resets,
        reverse=bool(options.reverse),
        time_major=bool(options.time_major),
        gate_fn=cell.gate_fn,
        activation_fn=cell.activation_fn,
        implementation=options.implementation,
    )

    lengths = None
    if seq_lengths is not None:  # Clamped, exactly as `lstm` has read them.
        lengths = check.steps_within("seq_lengths", seq_lengths, steps).sum(axis=0)
    if options.reverse and not options.keep_order:
        outputs = flip_sequences(outputs, lengths, inputs.ndim - 2, options.time_major)
    outputs = outputs.astype(result_dtype)
    if not options.return_carry:
        return outputs

    # An empty row hands back its h as it came, not rounded to `dtype`.
    h = jnp.where(steps > 0 if lengths is None else lengths[..., None] > 0, h, h0)
    return (c.astype(result_dtype), h.astype(result_dtype)), outputs


def _broadcast_lengths(value: Any, batch_shape: tuple[int, ...], steps: int) -> Array:
    """As in Flax, one length may stand for all the rows along an axis."""
    shape = check.array("seq_lengths", value).shape
    pairs = zip(reversed(shape), reversed(batch_shape), strict=False)
    if len(shape) > len(batch_shape) or any(size not in (1, rows) for size, rows in pairs):
        shape = batch_shape
    meaning = "the batch axes of inputs, or a shape that broadcasts to them"
    lengths: Any = check.lengths("seq_lengths", value, shape, meaning, steps=steps)
    return lengths if shape == batch_shape else jnp.broadcast_to(lengths, batch_shape)
