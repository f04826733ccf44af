"""Stacks of LSTM and GRU layers for NNX."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._flax import stack
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent import kinds
from jaxops.nnx._stack import Stack


class LSTM(Stack):
    """Layers of LSTMs in one direction or both, run by `jaxops.stacked_lstm`.

    Layer n keeps the fields of an `LSTMWeights` as parameters under `forward_n`, and under
    `backward_n` if it has both directions. `jaxops.linen.LSTM` has the same tree.

    >>> model = LSTM(3, 8, num_layers=2, bidirectional=True, dropout=0.1, rngs=nnx.Rngs(0))
    >>> carries, outputs = model(jnp.ones((2, 5, 3)), seq_lengths=[5, 2])
    >>> outputs.shape, model.backward_1.kernel.shape
    ((2, 5, 16), (16, 32))
    >>> model = LSTM.from_weights(model.to_weights(), dtype=jnp.bfloat16)

    Args:
        in_features: I, the width of the inputs.
        hidden_features: H, the width of one direction. It, `bidirectional` and `peephole` are
            each one value for all the layers, or a list with a value for each.
        num_layers: None is the length of such a list, or else 1.
        bidirectional: Whether a layer also runs backwards, which doubles its outputs.
        peephole: Whether a layer has peepholes. They start at zero.
        dropout: The dropout rate between layers. With one layer it does nothing, and warns.
        recurrent_dropout: The dropout rate for the `h` that enters each recurrent product.
        deterministic: Turns both kinds of dropout off. `eval`, `train` and `nnx.view` set it.
        dtype: The type of the computation and the outputs, or None to promote. `c` stays at least
            float32.
        param_dtype: The type of the parameters.
        kernel_init: Called with a whole kernel's shape, all four gates at once, as are
            `recurrent_kernel_init` and `bias_init`. The defaults are those of `jaxops.lstm_init`.
        rngs: Draws the parameters. With dropout, the module keeps a fork of its "dropout" stream.

    The other options are as in `jaxops.stacked_lstm`.
    """

    _kind = kinds.LSTM

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        *,
        num_layers: int | None = None,
        bidirectional: bool | Sequence[bool] = False,
        peephole: bool | Sequence[bool] = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        deterministic: bool = False,
        reverse: bool = False,
        time_major: bool = False,
        checkpoint_every: int | None = None,
        forget_bias: float = 0.0,
        cell_clip: float | None = None,
        gate_fn: ActivationLike = "sigmoid",
        activation_fn: ActivationLike = "tanh",
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: check.PrecisionLike = None,
        kernel_init: Initializer = stack.LECUN_NORMAL,
        recurrent_kernel_init: Initializer = stack.per_gate_orthogonal,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            stack.layout(
                self._kind, "hidden_features", hidden_features, num_layers, bidirectional, peephole
            ),
            (kernel_init, recurrent_kernel_init, bias_init),
            rngs,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            deterministic=deterministic,
            reverse=reverse,
            time_major=time_major,
            checkpoint_every=checkpoint_every,
            forget_bias=forget_bias,
            cell_clip=cell_clip,
            gate_fn=gate_fn,
            activation_fn=activation_fn,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            implementation=implementation,
        )


class GRU(Stack):
    """Layers of GRUs in one direction or both, run by `jaxops.stacked_gru`, and used as `LSTM` is.

    Layer n keeps the fields of a `GRUWeights` as parameters under `forward_n`, and under
    `backward_n` if it has both directions. `jaxops.linen.GRU` has the same tree.

    >>> model = GRU(3, 8, num_layers=2, recurrent_dropout=0.1, rngs=nnx.Rngs(0))
    >>> carries, outputs = model(jnp.ones((2, 5, 3)), seq_lengths=[5, 2])
    >>> carries, y = model.step(carries, jnp.ones((2, 3)), deterministic=True)
    >>> y.shape, model.forward_1.kernel.shape
    ((2, 8), (8, 24))

    Args:
        reset_after: Whether the reset gate acts after the recurrent product or before it: one value
            for all the layers, or a list with a value for each. With True, a layer has a
            `recurrent_bias`, which starts at zero.
    """

    _kind = kinds.GRU

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        *,
        num_layers: int | None = None,
        bidirectional: bool | Sequence[bool] = False,
        reset_after: bool | Sequence[bool] = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        deterministic: bool = False,
        reverse: bool = False,
        time_major: bool = False,
        checkpoint_every: int | None = None,
        gate_fn: ActivationLike = "sigmoid",
        activation_fn: ActivationLike = "tanh",
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: check.PrecisionLike = None,
        kernel_init: Initializer = stack.LECUN_NORMAL,
        recurrent_kernel_init: Initializer = stack.per_gate_orthogonal,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            stack.layout(
                self._kind,
                "hidden_features",
                hidden_features,
                num_layers,
                bidirectional,
                reset_after,
            ),
            (kernel_init, recurrent_kernel_init, bias_init),
            rngs,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            deterministic=deterministic,
            reverse=reverse,
            time_major=time_major,
            checkpoint_every=checkpoint_every,
            gate_fn=gate_fn,
            activation_fn=activation_fn,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            implementation=implementation,
        )
