"""A stack of LSTM layers for NNX."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._flax import lstm
from jaxops._ops.dense.activations import ActivationLike
from jaxops._ops.recurrent.stack import (
    Carries,
    CarriesLike,
    Layers,
    LayersLike,
    check_dropout,
    warn_of_unused_dropout,
)


class LSTM(nnx.Module):
    """Layers of LSTMs in one direction or both, run by `jaxops.stacked_lstm`.

    Layer n keeps the fields of an `LSTMWeights` as parameters under `forward_n`, and under
    `backward_n` if it has both directions. `jaxops.linen.LSTM` has the same tree.

    >>> model = LSTM(3, 8, num_layers=2, bidirectional=True, dropout=0.1, rngs=nnx.Rngs(0))
    >>> carries, outputs = model(jnp.ones((2, 5, 3)), seq_lengths=[5, 2])
    >>> outputs.shape, model.backward_1.kernel.shape
    ((2, 5, 16), (16, 32))

    Args:
        in_features: I, the width of the inputs.
        hidden_features: H, the width of one direction. It, `bidirectional` and `peephole` are
            each one value for all the layers, or a list with a value for each.
        num_layers: None is the length of such a list, or else 1.
        bidirectional: whether a layer also runs backwards, which doubles its outputs.
        peephole: whether a layer has peepholes. They start at zero.
        dropout: the rate between layers. With one layer it does nothing, and warns.
        deterministic: turns dropout off. `eval`, `train` and `nnx.view` set it.
        dtype: of the computation and the outputs, or None to promote. `c` stays at least float32.
        param_dtype: of the parameters.
        kernel_init: called with a whole kernel's shape, all four gates at once, as are
            `recurrent_kernel_init` and `bias_init`. The defaults are those of `jaxops.lstm_init`.
        rngs: draws the parameters. With dropout, the module keeps a fork of its "dropout" stream.

    The other options are as in `jaxops.stacked_lstm`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        *,
        num_layers: int | None = None,
        bidirectional: bool | Sequence[bool] = False,
        peephole: bool | Sequence[bool] = False,
        dropout: float = 0.0,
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
        kernel_init: Initializer = lstm.LECUN_NORMAL,
        recurrent_kernel_init: Initializer = lstm.per_gate_orthogonal,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._layout = lstm.layout(
            "hidden_features", hidden_features, num_layers, bidirectional, peephole
        )
        self.in_features = in_features
        self.num_layers = len(self._layout)
        self.out_features = self._layout[-1].out_features
        self.dropout = check_dropout(dropout)
        warn_of_unused_dropout(self.dropout, self.num_layers)
        self.deterministic = deterministic
        self.reverse = reverse
        self.time_major = time_major
        self.checkpoint_every = checkpoint_every
        self.forget_bias = forget_bias
        self.cell_clip = cell_clip
        self.gate_fn = gate_fn
        self.activation_fn = activation_fn
        self.dtype = dtype
        self.param_dtype = check.float_dtype("param_dtype", param_dtype)
        self.precision = precision
        self.implementation: Implementation | None = implementation

        _check_rngs(rngs)
        inits = kernel_init, recurrent_kernel_init, bias_init
        for name, parameters in lstm.parameters(self._layout, in_features, *inits):
            setattr(self, name, _Direction(parameters, self.param_dtype, rngs))
        self._keep_stream(rngs)

    @classmethod
    def from_weights(
        cls,
        layers: LayersLike,
        *,
        param_dtype: Dtype | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """The module that holds a copy of these weights, such as those from `jaxops.convert`.

        >>> layers = [(jaxops.lstm_init(jax.random.key(0), 3, 8),)]
        >>> model = LSTM.from_weights(layers, dtype=jnp.bfloat16)
        >>> model.to_weights()[0][0].kernel.shape
        (3, 32)

        Args:
            layers: as in `jaxops.stacked_lstm`. They set the sizes, directions and peepholes.
            param_dtype: None keeps the type of the weights.
            rngs: for dropout only.
            **options: the constructor's others.
        """
        if rngs is not None:
            _check_rngs(rngs)
        sizes, tree = lstm.from_weights(layers, "hidden_features", param_dtype)
        in_features = tree["forward_0"]["kernel"].shape[0]
        for name in "kernel_init", "recurrent_kernel_init":  # Nothing need be drawn.
            options.setdefault(name, nnx.initializers.zeros)
        module = cls(in_features, **sizes, **options, rngs=nnx.Rngs(0))
        for name, direction in tree.items():
            for field, value in direction.items():
                getattr(getattr(module, name), field)[...] = value
        module._keep_stream(rngs)
        return module

    def to_weights(self, *, fold_forget_bias: bool = False, raw: bool = False) -> Layers:
        """A copy of the parameters as `layers`, for `jaxops.stacked_lstm` or `jaxops.convert`.

        Weights do not hold `forget_bias`, `cell_clip`, the activations or `reverse`, so if one of
        those is not the default, this raises `ValueError`.

        Args:
            fold_forget_bias: add `forget_bias` to the biases. Run the result without it.
            raw: give the weights whatever the options, which you then pass on yourself.
        """
        return lstm.to_weights(self, self._weights(), fold_forget_bias, raw)

    def zero_carry(self, batch_shape: int | Sequence[int] = ()) -> Carries:
        """Zeros with the types that a call returns, so that a `scan` can start from them.

        If the inputs are wider than the parameters, give the module their `dtype`.
        """
        return lstm.zero_carries(self, self._layout, batch_shape)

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
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> tuple[Carries, Array]:
        """The last carries and the outputs, as from `jaxops.stacked_lstm`.

        `deterministic` and `rngs` take the place of the module's own, as in `flax.nnx.Dropout`.
        """
        if deterministic is None:
            deterministic = self.deterministic
        key = None
        if self.dropout and not check.boolean("deterministic", deterministic):
            key = _next_key(self.rngs if rngs is None else rngs)
        flags = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        return lstm.run(self, self._weights(), inputs, initial_carry, reset_carry, key, **flags)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Used by `nnx.view`.

        Args:
            deterministic: if True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _weights(self) -> Layers:
        def read(name: str, field: str) -> Array:
            return getattr(getattr(self, name), field)[...]

        return lstm.read_weights(self._layout, read)

    def _keep_stream(self, rngs: nnx.Rngs | None) -> None:
        """Without dropout, the module's state is its parameters and nothing else."""
        stream = rngs.dropout.fork() if self.dropout and rngs is not None else None
        self.rngs: nnx.RngStream | None = nnx.data(stream)


class _Direction(nnx.Module):
    """Gives one direction's parameters a level of their own in the tree."""

    def __init__(self, parameters: dict[str, lstm.Parameter], dtype: Dtype, rngs: nnx.Rngs) -> None:
        for field, (init, shape) in parameters.items():
            setattr(self, field, nnx.Param(init(rngs.params(), shape, dtype)))


def _check_rngs(rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {type(rngs).__name__}")


def _next_key(rngs: nnx.Rngs | nnx.RngStream | Array | None) -> Array:
    if rngs is None:
        raise ValueError("dropout needs rngs, given to from_weights or to the call; or call eval()")
    if isinstance(rngs, nnx.Rngs):
        return rngs.dropout()
    return rngs() if isinstance(rngs, nnx.RngStream) else rngs
