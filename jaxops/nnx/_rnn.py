"""A faster `RNN` for NNX, around Flax's own cells."""

from typing import Any

from flax import nnx
from flax.errors import TraceContextError
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops import LSTMWeights
from jaxops._dispatch.choice import Implementation
from jaxops._flax import rnn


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
        options = rnn.resolve_options(self, implementation=implementation, **flax_options)
        cell: Any = self.cell
        steps_share_state = not any(isinstance(axis, int) for axis in self.state_axes.values())
        weights = _lstm_weights(cell) if steps_share_state else None
        if weights is None or rnn.is_complex(cell, inputs, initial_carry):
            rnn.check_flax_can_run(cell, resets, options)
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
            shape = rnn.step_shape(inputs, options.time_major)
            initial_carry = _initial_carry(cell, shape, self.rngs if rngs is None else rngs)
        return rnn.run_lstm(cell, weights, initial_carry, inputs, seq_lengths, resets, options)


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
    return rnn.join_gates(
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
