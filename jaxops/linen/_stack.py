"""The methods of the `LSTM` and the `GRU` for Linen."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self, Unpack

import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._flax import stack
from jaxops._flax.signatures import StackOptions
from jaxops._ops.recurrent import kinds
from jaxops._ops.recurrent.options import check_sequences
from jaxops._ops.recurrent.stack import (
    Carries,
    Layers,
    LayersLike,
    check_dropout,
    warn_of_unused_dropout,
)


class _Options(StackOptions, total=False):
    deterministic: bool | None
    name: str | None
    parent: nn.Module | None


class Stack(nn.Module):
    """Each subclass declares all of its attributes, since their order is part of its signature."""

    _kind: ClassVar[kinds.Kind]

    def __post_init__(self) -> None:
        # With a list, the module could not be hashed, and so not be a static argument of `jit`.
        for name in "features", "bidirectional", self._kind.option:
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        is_new = self.dropout and not isinstance(self.dropout, _WarnedRate)
        if is_new and warn_of_unused_dropout(check_dropout(self.dropout), len(self._layout())):
            object.__setattr__(self, "dropout", _WarnedRate(self.dropout))
        super().__post_init__()

    @classmethod
    def from_weights(
        cls, layers: LayersLike, *, param_dtype: Dtype | None = None, **options: Unpack[_Options]
    ) -> tuple[Self, dict[str, Any]]:
        """The module and the variables for these weights, such as those from `jaxops.convert`.

        Args:
            layers: As in `jaxops.stacked_lstm` or `jaxops.stacked_gru`. They set the sizes,
                the directions, and `peephole` or `reset_after`.
            param_dtype: None keeps the type of the weights.
            **options: The constructor's other arguments.
        """
        sizes, tree = stack.from_weights(cls._kind, layers, "features", param_dtype)
        construct: Any = cls  # A subclass, with its own signature.
        return construct(**sizes, **options), {"params": tree}

    def to_weights(self, *, fold_forget_bias: bool = False, raw: bool = False) -> Layers:
        """A copy of a bound module's parameters, as `layers` for `jaxops.convert` or a function.

        Weights do not hold `forget_bias`, `cell_clip`, the activations or `reverse`, so if one of
        those is not the default, this raises `ValueError`.

        Args:
            fold_forget_bias: Add an LSTM's `forget_bias` to the biases. Run the result without it.
            raw: Give the weights whatever the options, which you then pass on yourself.
        """
        if self.scope is None:
            raise ValueError("to_weights needs variables: call model.bind(variables).to_weights()")
        params = nn.meta.unbox(self.variables.get("params", {}))

        def read(name: str, field: str) -> Array:
            if field not in params.get(name, {}):
                raise ValueError(
                    f"the variables bound to this {self._kind.name} lack params/{name}/{field}"
                )
            return params[name][field]

        layers = stack.read_weights(self._kind, self._layout(), read)
        return stack.to_weights(self, layers, fold_forget_bias, raw)

    @nn.nowrap
    def zero_carry(self, batch_shape: int | Sequence[int] = ()) -> Carries:
        """Zero carries with the types that a call returns, so that a `scan` can start from them.

        If the inputs are wider than the parameters, give the module their `dtype`.
        """
        return stack.zero_carries(self._kind, self, self._layout(), batch_shape)

    @nn.compact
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
    ) -> tuple[Carries, Array]:
        """Runs the layers over `inputs`, and returns the last carries and the outputs.

        `inputs` is `[*batch, T, I]`, or `[T, *batch, I]` if `time_major`. The other arguments and
        the results are as in `jaxops.stacked_lstm` and `jaxops.stacked_gru`. With dropout, give
        `deterministic` here or to the constructor.
        """
        inputs = check_sequences("inputs", inputs, self.time_major)
        layout, dtype = self._layout(), check.float_dtype("param_dtype", self.param_dtype)
        inits = self.kernel_init, self.recurrent_kernel_init, self.bias_init
        tree = {
            name: _Direction(name=name)(parameters, dtype)
            for name, parameters in stack.parameters(self._kind, layout, inputs.shape[-1], inits)
        }
        for function in self.gate_fn, self.activation_fn:
            if isinstance(function, nn.Module) and self.is_initializing():
                # Its parameters cannot be made inside the time loop.
                function(jnp.zeros((1, layout[0].hidden), dtype))
        key = self.make_rng("dropout") if self._is_training(deterministic) else None
        layers = stack.read_weights(self._kind, layout, lambda name, field: tree[name][field])
        flags = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        carries = {"initial_carry": initial_carry, "reset_carry": reset_carry}
        return stack.run(self, layers, key, inputs, **carries, **flags)

    def step(
        self,
        carries: Carries | None,
        x: ArrayLike,
        *,
        reset: ArrayLike | None = None,
        reset_carry: Carries | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carries, Array]:
        """One step, for acting or streaming: the new carries, and the output `[*batch, H]`.

        Args:
            carries: From the step before or from `zero_carry`, or None to start from `reset_carry`.
            x: `[*batch, I]`, with no axis of time.
            reset: Booleans `[*batch]`. Where True, the step starts from `reset_carry`.
            reset_carry: As in a call.
            deterministic: As in a call.
        """
        options = {"reset_carry": reset_carry, "deterministic": deterministic}
        is_training = self._is_training(deterministic)
        return stack.step(self, self._layout(), is_training, carries, x, reset, **options)

    @nn.nowrap
    def _is_training(self, deterministic: bool | None) -> bool:
        if not stack.has_dropout(self):
            return False
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        return not check.boolean("deterministic", deterministic)

    @nn.nowrap
    def _layout(self) -> tuple[stack.Layer, ...]:
        sizes = self.features, self.num_layers, self.bidirectional
        return stack.layout(self._kind, "features", *sizes, getattr(self, self._kind.option))


class _WarnedRate(float):
    """Linen builds a module anew from its attributes at each `apply`, and one warning is enough."""


class _Direction(nn.Module):
    """Gives one direction's parameters a level of their own in the tree."""

    @nn.compact
    def __call__(self, parameters: dict[str, stack.Parameter], dtype: Dtype) -> dict[str, Array]:
        return {
            field: self.param(field, init, shape, dtype)
            for field, (init, shape) in parameters.items()
        }
