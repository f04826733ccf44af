"""Stacks of LSTM and GRU layers for Linen."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._flax import stack
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent import kinds
from jaxops.linen._stack import Stack


class LSTM(Stack):
    """Layers of LSTMs in one direction or both, run by `jaxops.stacked_lstm`.

    It has the options and the parameter tree of `jaxops.nnx.LSTM`, and takes I from its inputs.

    >>> model, x = LSTM(8, num_layers=2, bidirectional=True, dropout=0.1), jnp.ones((2, 5, 3))
    >>> variables = model.init(jax.random.key(0), x, deterministic=True)
    >>> rngs = {"dropout": jax.random.key(1)}
    >>> carries, outputs = model.apply(variables, x, deterministic=False, rngs=rngs)
    >>> outputs.shape, variables["params"]["backward_1"]["kernel"].shape
    ((2, 5, 16), (16, 32))
    >>> model, variables = LSTM.from_weights(model.bind(variables).to_weights())

    Attributes:
        features: H, the width of one direction, or a list with that of each layer.
        deterministic: Turns dropout off. With dropout, give it here or to the call, as in
            `flax.linen.Dropout`. Keys come from the "dropout" stream.
    """

    _kind = kinds.LSTM

    features: int | Sequence[int]
    num_layers: int | None = None
    bidirectional: bool | Sequence[bool] = False
    peephole: bool | Sequence[bool] = False
    dropout: float = 0.0
    deterministic: bool | None = None
    reverse: bool = False
    time_major: bool = False
    checkpoint_every: int | None = None
    forget_bias: float = 0.0
    cell_clip: float | None = None
    gate_fn: ActivationLike = "sigmoid"
    activation_fn: ActivationLike = "tanh"
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: check.PrecisionLike = None
    kernel_init: Initializer = stack.LECUN_NORMAL
    recurrent_kernel_init: Initializer = stack.per_gate_orthogonal
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None
    recurrent_dropout: float = 0.0


class GRU(Stack):
    """Layers of GRUs in one direction or both, run by `jaxops.stacked_gru`.

    It has the options and the parameter tree of `jaxops.nnx.GRU`, and is used as `LSTM` is.

    >>> model, x = GRU(8, num_layers=2), jnp.ones((2, 5, 3))
    >>> variables = model.init(jax.random.key(0), x)
    >>> carries, outputs = model.apply(variables, x)
    >>> carries, y = model.apply(variables, carries, x[:, 0], method="step")
    >>> y.shape
    (2, 8)
    """

    _kind = kinds.GRU

    features: int | Sequence[int]
    num_layers: int | None = None
    bidirectional: bool | Sequence[bool] = False
    reset_after: bool | Sequence[bool] = True
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    deterministic: bool | None = None
    reverse: bool = False
    time_major: bool = False
    checkpoint_every: int | None = None
    gate_fn: ActivationLike = "sigmoid"
    activation_fn: ActivationLike = "tanh"
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: check.PrecisionLike = None
    kernel_init: Initializer = stack.LECUN_NORMAL
    recurrent_kernel_init: Initializer = stack.per_gate_orthogonal
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None
