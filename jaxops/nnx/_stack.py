"""The methods of the `LSTM` and the `GRU` for NNX."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._flax import stack
from jaxops._flax.signatures import StackOptions
from jaxops._ops.recurrent import kinds
from jaxops._ops.recurrent.stack import (
    Carries,
    Layers,
    LayersLike,
    check_dropout,
    warn_of_unused_dropout,
)


class _Options(StackOptions, total=False):
    deterministic: bool


class Stack(nnx.Module):
    """A subclass's `options` become attributes."""

    _kind: ClassVar[kinds.Kind]

    if TYPE_CHECKING:  # The options and the layers, such as `forward_0`, are set by name.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        in_features: int,
        layout: Sequence[stack.Layer],
        inits: Sequence[Initializer],
        rngs: nnx.Rngs,
        *,
        dropout: float,
        recurrent_dropout: float,
        param_dtype: Dtype,
        **options: Any,
    ) -> None:
        self._layout = layout
        self.in_features = in_features
        self.num_layers = len(layout)
        self.out_features = layout[-1].out_features
        self.dropout = check_dropout(dropout)
        self.recurrent_dropout = check_dropout(recurrent_dropout, "recurrent_dropout")
        warn_of_unused_dropout(self.dropout, self.num_layers)
        self.param_dtype = check.float_dtype("param_dtype", param_dtype)
        for name, value in options.items():
            setattr(self, name, value)

        _check_rngs(rngs)
        for name, parameters in stack.parameters(self._kind, layout, in_features, inits):
            setattr(self, name, _Direction(parameters, self.param_dtype, rngs))
        self._keep_stream(rngs)

    @classmethod
    def from_weights(
        cls,
        layers: LayersLike,
        *,
        param_dtype: Dtype | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Unpack[_Options],
    ) -> Self:
        """The module that holds a copy of these weights, such as those from `jaxops.convert`.

        Args:
            layers: As in `jaxops.stacked_lstm` or `jaxops.stacked_gru`. They set the sizes,
                the directions, and `peephole` or `reset_after`.
            param_dtype: None keeps the type of the weights.
            rngs: Needed only for dropout.
            **options: The constructor's other arguments.
        """
        if rngs is not None:
            _check_rngs(rngs)
        sizes, tree = stack.from_weights(cls._kind, layers, "hidden_features", param_dtype)
        in_features = tree["forward_0"]["kernel"].shape[0]
        options.setdefault("kernel_init", nnx.initializers.zeros)  # Nothing need be drawn.
        options.setdefault("recurrent_kernel_init", nnx.initializers.zeros)
        construct: Any = cls  # A subclass, with its own signature.
        module = construct(in_features, **sizes, **options, rngs=nnx.Rngs(0))
        for name, direction in tree.items():
            for field, value in direction.items():
                getattr(getattr(module, name), field)[...] = value
        module._keep_stream(rngs)
        return module

    def to_weights(self, *, fold_forget_bias: bool = False, raw: bool = False) -> Layers:
        """A copy of the parameters as `layers`, for `jaxops.convert` or a stacked function.

        Weights do not hold `forget_bias`, `cell_clip`, the activations or `reverse`, so if one of
        those is not the default, this raises `ValueError`.

        Args:
            fold_forget_bias: Add an LSTM's `forget_bias` to the biases. Run the result without it.
            raw: Give the weights whatever the options, which you then pass on yourself.
        """
        return stack.to_weights(self, self._weights(), fold_forget_bias, raw)

    def zero_carry(self, batch_shape: int | Sequence[int] = ()) -> Carries:
        """Zero carries with the types that a call returns, so that a `scan` can start from them.

        If the inputs are wider than the parameters, give the module their `dtype`.
        """
        return stack.zero_carries(self._kind, self, self._layout, batch_shape)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carries | None = None,
        seq_lengths: ArrayLike | Sequence[int] | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_carry: Carries | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> tuple[Carries, Array]:
        """Runs the layers over `inputs`, and returns the last carries and the outputs.

        `inputs` is `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`. The other arguments and
        the results are as in `jaxops.stacked_lstm` and `jaxops.stacked_gru`. `deterministic` and
        `rngs` take the place of the module's own, as in `flax.nnx.Dropout`.
        """
        key = None
        if self._is_training(deterministic):
            key = _next_key(self.rngs if rngs is None else rngs)
        flags = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        carries = {"initial_carry": initial_carry, "reset_carry": reset_carry}
        return stack.run(self, self._weights(), key, inputs, **carries, **flags)

    def step(
        self,
        carries: Carries | None,
        x: ArrayLike,
        *,
        reset: ArrayLike | None = None,
        reset_carry: Carries | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> tuple[Carries, Array]:
        """One step, for acting or streaming: the new carries, and the output `[*batch, H]`.

        Args:
            carries: From the step before or from `zero_carry`, or None to start from `reset_carry`.
            x: `[*batch, I]`, with no axis of time.
            reset: Booleans `[*batch]`. Where True, the step starts from `reset_carry`.
            reset_carry: As in a call.
            deterministic: As in a call.
            rngs: As in a call.
        """
        options = {"reset_carry": reset_carry, "deterministic": deterministic, "rngs": rngs}
        is_training = self._is_training(deterministic)
        return stack.step(self, self._layout, is_training, carries, x, reset, **options)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Used by `nnx.view`.

        Args:
            deterministic: If True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _is_training(self, deterministic: bool | None) -> bool:
        deterministic = self.deterministic if deterministic is None else deterministic
        return stack.has_dropout(self) and not check.boolean("deterministic", deterministic)

    def _weights(self) -> Layers:
        def read(name: str, field: str) -> Array:
            return getattr(getattr(self, name), field)[...]

        return stack.read_weights(self._kind, self._layout, read)

    def _keep_stream(self, rngs: nnx.Rngs | None) -> None:
        """Without dropout, the module's state is its parameters and nothing else."""
        stream = rngs.dropout.fork() if stack.has_dropout(self) and rngs is not None else None
        self.rngs: nnx.RngStream | None = nnx.data(stream)


class _Direction(nnx.Module):
    """Gives one direction's parameters a level of their own in the tree."""

    def __init__(
        self, parameters: dict[str, stack.Parameter], dtype: Dtype, rngs: nnx.Rngs
    ) -> None:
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
