"""A faster `RNN` for Linen, around Flax's own cells."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core.scope import in_filter
from flax.linen.module import _global_interceptor_stack
from jax import Array
from jax.typing import ArrayLike

from jaxops import LSTMWeights
from jaxops._dispatch.choice import Implementation
from jaxops._flax import rnn


class RNN(nn.RNN):
    """`flax.linen.RNN`, with `LSTMCell` and `OptimizedLSTMCell` run by `jaxops.lstm`.

    Arguments, variables and results are Flax's, so checkpoints load as they are, except that
    padded outputs are zero and a row of length 0 returns its initial carry. Any other cell runs
    in Flax's own loop.

    >>> rnn = RNN(nn.LSTMCell(8))
    >>> x = jnp.ones((2, 5, 3))
    >>> variables = rnn.init(jax.random.key(0), x)
    >>> rnn.apply(variables, x, seq_lengths=jnp.array([5, 2])).shape
    (2, 5, 8)

    Attributes:
        implementation: as in `jaxops.lstm`. A call may override it.
    """

    implementation: Implementation | None = None

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        init_key: Array | None = None,
        seq_lengths: Any = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        implementation: Implementation | None = None,
    ) -> Any:
        """Runs the cell over `inputs`, as `flax.linen.RNN` does.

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
        steps_share_params = in_filter(self.variable_broadcast, "params")
        is_plain = steps_share_params and _is_plain_lstm(cell)
        if not is_plain or rnn.is_complex(cell, inputs, initial_carry):
            rnn.check_flax_can_run(cell, resets, options)
            return super().__call__(
                inputs,
                initial_carry=initial_carry,
                init_key=init_key,
                seq_lengths=seq_lengths,
                **flax_options,
            )

        shape = rnn.step_shape(inputs, options.time_major)
        if initial_carry is None:
            key = jax.random.key(0) if init_key is None else init_key
            initial_carry = cell.initialize_carry(key, shape)
        if not cell.has_variable("params", "ii"):
            # Only a call makes the cell create its parameters, or report that they are missing.
            cell(initial_carry, jnp.zeros(shape, inputs.dtype))
        return rnn.run_lstm(
            cell, _lstm_weights(cell), initial_carry, inputs, seq_lengths, resets, options
        )


def _is_plain_lstm(cell: Any) -> bool:
    """Whether the cell computes an LSTM step from its gates' parameters and nothing else."""
    if type(cell).__call__ not in (nn.LSTMCell.__call__, nn.OptimizedLSTMCell.__call__):
        return False
    if _global_interceptor_stack:  # `nn.intercept_methods` must see the cell's layers called.
        return False
    return not any(isinstance(fn, nn.Module) for fn in (cell.gate_fn, cell.activation_fn))


def _lstm_weights(cell: nn.Module) -> LSTMWeights:
    params = nn.meta.unbox(cell.variables["params"])
    return rnn.join_gates(
        [params[f"i{gate}"]["kernel"] for gate in "ifgo"],
        [params[f"h{gate}"]["kernel"] for gate in "ifgo"],
        [params[f"h{gate}"]["bias"] for gate in "ifgo"],
    )
