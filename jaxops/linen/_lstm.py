"""A stack of LSTM layers for Linen."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._flax import lstm
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent.options import check_sequences
from jaxops._ops.recurrent.stack import (
    Carries,
    CarriesLike,
    Layers,
    LayersLike,
    check_dropout,
    warn_of_unused_dropout,
)


class LSTM(nn.Module):
    """Layers of LSTMs in one direction or both, run by `jaxops.stacked_lstm`.

    It has the options and the parameter tree of `jaxops.nnx.LSTM`, and takes I from its inputs.

    >>> model, x = LSTM(8, num_layers=2, bidirectional=True, dropout=0.1), jnp.ones((2, 5, 3))
    >>> variables = model.init(jax.random.key(0), x, deterministic=True)
    >>> rngs = {"dropout": jax.random.key(1)}
    >>> carries, outputs = model.apply(variables, x, deterministic=False, rngs=rngs)
    >>> outputs.shape, variables["params"]["backward_1"]["kernel"].shape
    ((2, 5, 16), (16, 32))

    Attributes:
        features: H, the width of one direction, or a list with that of each layer.
        deterministic: turns dropout off. With dropout, give it here or to the call, as in
            `flax.linen.Dropout`. Keys come from the "dropout" stream.
    """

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
    kernel_init: Initializer = lstm.LECUN_NORMAL
    recurrent_kernel_init: Initializer = lstm.per_gate_orthogonal
    bias_init: Initializer = nn.initializers.zeros
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        # With a list, the module could not be hashed, and so not be a static argument of `jit`.
        for name in "features", "bidirectional", "peephole":
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        is_new = self.dropout and not isinstance(self.dropout, _WarnedRate)
        if is_new and warn_of_unused_dropout(check_dropout(self.dropout), len(self._layout())):
            object.__setattr__(self, "dropout", _WarnedRate(self.dropout))
        super().__post_init__()

    @classmethod
    def from_weights(
        cls, layers: LayersLike, *, param_dtype: Dtype | None = None, **options: Any
    ) -> tuple[Self, dict[str, Any]]:
        """The module and the variables for these weights, such as those from `jaxops.convert`.

        >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 8),)]
        >>> model, variables = LSTM.from_weights(layers, dtype=jnp.bfloat16)
        >>> model.bind(variables).to_weights()[0][0].kernel.shape
        (3, 32)

        Args:
            layers: as in `jaxops.stacked_lstm`. They set the sizes, directions and peepholes.
            param_dtype: None keeps the type of the weights.
            **options: the other attributes.
        """
        sizes, tree = lstm.from_weights(layers, "features", param_dtype)
        return cls(**sizes, **options), {"params": tree}

    def to_weights(self, *, fold_forget_bias: bool = False, raw: bool = False) -> Layers:
        """A copy of a bound module's parameters, for `jaxops.stacked_lstm` or `jaxops.convert`.

        Weights do not hold `forget_bias`, `cell_clip`, the activations or `reverse`, so if one of
        those is not the default, this raises `ValueError`.

        Args:
            fold_forget_bias: add `forget_bias` to the biases. Run the result without it.
            raw: give the weights whatever the options, which you then pass on yourself.
        """
        if self.scope is None:
            raise ValueError("to_weights needs variables: call model.bind(variables).to_weights()")
        params = nn.meta.unbox(self.variables.get("params", {}))

        def read(name: str, field: str) -> Array:
            if field not in params.get(name, {}):
                raise ValueError(f"the variables bound to this LSTM lack params/{name}/{field}")
            return params[name][field]

        return lstm.to_weights(self, lstm.read_weights(self._layout(), read), fold_forget_bias, raw)

    @nn.nowrap
    def zero_carry(self, batch_shape: int | Sequence[int] = ()) -> Carries:
        """Zeros with the types that a call returns, so that a `scan` can start from them.

        If the inputs are wider than the parameters, give the module their `dtype`.
        """
        return lstm.zero_carries(self, self._layout(), batch_shape)

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: CarriesLike | None = None,
        seq_lengths: ArrayLike | Sequence[int] | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_carry: CarriesLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carries, Array]:
        """The last carries and the outputs, as from `jaxops.stacked_lstm`."""
        inputs = check_sequences("inputs", inputs, self.time_major)
        layout, dtype = self._layout(), check.float_dtype("param_dtype", self.param_dtype)
        inits = self.kernel_init, self.recurrent_kernel_init, self.bias_init
        tree = {
            name: _Direction(name=name)(parameters, dtype)
            for name, parameters in lstm.parameters(layout, inputs.shape[-1], *inits)
        }
        for function in self.gate_fn, self.activation_fn:
            if isinstance(function, nn.Module) and self.is_initializing():
                # Its parameters cannot be made inside the time loop.
                function(jnp.zeros((1, layout[0].hidden), dtype))
        key = None
        if check_dropout(self.dropout):
            deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
            if not check.boolean("deterministic", deterministic):
                key = self.make_rng("dropout")
        flags = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        layers = lstm.read_weights(layout, lambda name, field: tree[name][field])
        return lstm.run(self, layers, inputs, initial_carry, reset_carry, key, **flags)

    @nn.nowrap
    def _layout(self) -> tuple[lstm.Layer, ...]:
        sizes = self.features, self.num_layers, self.bidirectional, self.peephole
        return lstm.layout("features", *sizes)


class _WarnedRate(float):
    """Linen builds a module anew from its attributes at each `apply`, and one warning is enough."""


class _Direction(nn.Module):
    """Gives one direction's parameters a level of their own in the tree."""

    @nn.compact
    def __call__(self, parameters: dict[str, lstm.Parameter], dtype: Dtype) -> dict[str, Array]:
        return {
            field: self.param(field, init, shape, dtype)
            for field, (init, shape) in parameters.items()
        }
