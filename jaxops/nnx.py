"""Flax NNX modules."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from flax.errors import TraceContextError
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops import LSTMWeights, _flax_layers, _flax_rnn, batch_fc, embedding_bag, embedding_lookup
from jaxops._dispatch.choice import GpuImplementation, Implementation
from jaxops._ops import checks
from jaxops._ops.activations import ActivationLike

__all__ = ["RNN", "BatchFC", "Embed", "PReLU"]


class BatchFC(nnx.Module):
    """A `flax.nnx.Linear` for each slot, run by `jaxops.batch_fc`.

    The parameters are `kernel` [S, I, O] and `bias` [S, O], and each initialiser is called once
    with that shape. The default kernel is LeCun normal with a fan-in of I.

    >>> layer = BatchFC(4, 3, 8, activation="relu", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 3))).shape
    (4, 10, 8)

    `activation`, `slot_axis`, `precision` and `implementation` are as in `jaxops.batch_fc`, and
    the other options as in `flax.nnx.Linear`.
    """

    def __init__(
        self,
        num_slots: int,
        in_features: int,
        out_features: int,
        *,
        activation: ActivationLike = "linear",
        slot_axis: int = 0,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: checks.PrecisionLike = None,
        kernel_init: Initializer = _flax_layers.PER_SLOT_LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: GpuImplementation | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        shape = _flax_layers.kernel_shape(num_slots, in_features, out_features)
        kernel = kernel_init(rngs.params(), shape, param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: nnx.Param[Array] | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), (num_slots, out_features), param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

        self.num_slots = num_slots
        self.in_features = in_features
        self.out_features = out_features
        self.activation = activation
        self.slot_axis = slot_axis
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.implementation: GpuImplementation | None = implementation

    def __call__(self, inputs: ArrayLike) -> Array:
        """[S, N, I] to [S, N, O], or [N, S, I] to [N, S, O] with `slot_axis=1`."""
        bias = None if self.bias is None else self.bias[...]
        inputs = _flax_layers.slot_inputs(inputs, self.slot_axis, self.num_slots, self.in_features)
        arrays = inputs, self.kernel[...], bias
        return batch_fc(
            *promote_dtype(arrays, dtype=self.dtype),  # pyright: ignore[reportArgumentType]
            activation=self.activation,
            slot_axis=self.slot_axis,
            precision=self.precision,
            implementation=self.implementation,
        )


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, run by `jaxops.embedding_lookup`, with `bag` to pool the rows.

    Arguments, state and `attend` are Flax's. A negative id is padding, and reads zeros. `dtype`
    casts the rows that were read, not the table.

    >>> embed = Embed(100, 8, rngs=nnx.Rngs(0))
    >>> ids = jnp.array([[3, 7, -1], [5, -1, -1]])
    >>> embed(ids).shape, embed.bag(ids, combiner="mean").shape
    ((2, 3, 8), (2, 8))

    Args:
        num_embeddings: the number of rows.
        features: their width.
        implementation: of `bag`, as in `jaxops.embedding_bag`.
        **flax_options: as in `flax.nnx.Embed`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        implementation: Implementation | None = None,
        **flax_options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, **flax_options)
        self.implementation: Implementation | None = implementation

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> Array:
        """The row of each id in `inputs`."""
        rows = self._cast(embedding_lookup(self.embedding[...], inputs))
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

    def bag(
        self,
        ids: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        combiner: Literal["sum", "mean"] = "sum",
    ) -> Array:
        """The rows pooled over the last axis of `ids`, as in `jaxops.embedding_bag`."""
        table = self.embedding[...]
        pooled = embedding_bag(
            table, ids, weights=weights, combiner=combiner, implementation=self.implementation
        )
        return self._cast(pooled)

    def _cast(self, rows: Array) -> Array:
        return self.promote_dtype((rows,), dtype=self.dtype, inexact=False)[0]


class PReLU(nnx.PReLU):
    """`flax.nnx.PReLU`, run by `jaxops.prelu`, with one slope or several.

    >>> PReLU(0.5, num_slopes=2)(jnp.array([-2.0, 3.0, -4.0, 1.0])).tolist()
    [-1.0, 3.0, -2.0, 1.0]

    Args:
        negative_slope_init: the first value of every slope.
        num_slopes: K, for slopes [K] that cover the last axis in K equal blocks. With None the
            slope is a scalar, as in Flax.
        **flax_options: as in `flax.nnx.PReLU`.
    """

    def __init__(
        self,
        negative_slope_init: float = 0.01,
        *,
        num_slopes: int | None = None,
        param_dtype: Dtype = jnp.float32,
        **flax_options: Any,
    ) -> None:
        slopes: Any = _flax_layers.initial_slopes(negative_slope_init, num_slopes, param_dtype)
        super().__init__(slopes, param_dtype=param_dtype, **flax_options)
        self.num_slopes = num_slopes

    def __call__(self, inputs: ArrayLike) -> Array:
        inputs, slope = checks.array("inputs", inputs), self.negative_slope[...]
        if self.dtype is not None:
            inputs, slope = self.promote_dtype((inputs, slope), dtype=self.dtype)
        return _flax_layers.prelu_in_input_type(inputs, slope)


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with `LSTMCell` and `OptimizedLSTMCell` run by `jaxops.lstm`.

    Arguments, state and results are Flax's, so checkpoints load as they are, except that
    padded outputs are zero and a row of length 0 returns its initial carry. Any other cell runs
    in Flax's own loop.

    >>> rnn = RNN(nnx.LSTMCell(3, 8, rngs=nnx.Rngs(0)))
    >>> rnn(jnp.ones((2, 5, 3)), seq_lengths=jnp.array([5, 2])).shape
    (2, 5, 8)

    Args:
        cell: a Flax cell.
        implementation: as in `jaxops.lstm`. A call may override it.
        **flax_options: as in `flax.nnx.RNN`.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        implementation: Implementation | None = None,
        **flax_options: Any,
    ) -> None:
        super().__init__(cell, **flax_options)
        self.implementation = implementation

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        seq_lengths: Array | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        implementation: Implementation | None = None,
    ) -> Any:
        """Runs the cell over `inputs`, as `flax.nnx.RNN` does.

        `resets` is boolean and shaped like `inputs` without its last axis. True marks the first
        step of a segment, in input order, and each segment starts from a carry of zeros.
        """
        flax_options = {
            "return_carry": return_carry,
            "time_major": time_major,
            "reverse": reverse,
            "keep_order": keep_order,
        }
        options = _flax_rnn.resolve_options(self, implementation=implementation, **flax_options)
        cell: Any = self.cell
        weights = _lstm_weights(cell)
        if weights is None:
            _flax_rnn.check_flax_can_run(cell, resets, options)
            return super().__call__(
                inputs,
                initial_carry=initial_carry,
                seq_lengths=seq_lengths,
                rngs=rngs,
                **flax_options,
            )

        # Keys are drawn as Flax draws them, so that a seeded run repeats after the switch.
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        if initial_carry is None:
            shape = _flax_rnn.step_shape(inputs, options.time_major)
            initial_carry = _initial_carry(cell, shape, self.rngs if rngs is None else rngs)
        return _flax_rnn.run_lstm(
            cell, weights, initial_carry, inputs, seq_lengths, resets, options
        )


def _initial_carry(cell: Any, shape: tuple[int, ...], rngs: nnx.RngStream | None) -> Any:
    try:
        return cell.initialize_carry(shape, rngs)
    except TraceContextError:
        # A transform closed over the module, so its stream cannot advance. Zeros need no key.
        stock = nnx.LSTMCell.initialize_carry, nnx.OptimizedLSTMCell.initialize_carry
        if type(cell).initialize_carry not in stock or cell.carry_init is not None:
            raise
        return cell.initialize_carry(shape, nnx.Rngs(0))


def _lstm_weights(cell: Any) -> LSTMWeights | None:
    """The cell's parameters, or None if it may compute anything but a plain LSTM step."""
    step = type(cell).__call__
    if step is nnx.LSTMCell.__call__:
        on_input = [cell.ii, cell.if_, cell.ig, cell.io]
        on_hidden = [cell.hi, cell.hf, cell.hg, cell.ho]
    elif step is nnx.OptimizedLSTMCell.__call__:
        on_input, on_hidden = [cell.dense_i], [cell.dense_h]
    else:
        return None

    is_plain = (
        all(_is_plain_linear(layer, cell, use_bias=False) for layer in on_input)
        and all(_is_plain_linear(layer, cell, use_bias=True) for layer in on_hidden)
        and not any(isinstance(fn, nnx.Module) for fn in (cell.gate_fn, cell.activation_fn))
    )
    if not is_plain:
        return None
    return _flax_rnn.join_gates(
        [layer.kernel[...] for layer in on_input],
        [layer.kernel[...] for layer in on_hidden],
        [layer.bias[...] for layer in on_hidden],
    )


def _is_plain_linear(layer: Any, cell: Any, *, use_bias: bool) -> bool:
    """Whether the layer is as the cell built it: LoRA and quantisation swap or patch layers."""
    return (
        type(layer) is nnx.Linear
        and layer.use_bias == use_bias
        and layer.dtype is cell.dtype
        and layer.promote_dtype is promote_dtype
        and layer.dot_general is lax.dot_general
        and layer.precision is None
        and layer.preferred_element_type is None
    )
