"""Types that let an editor check the modules' keyword arguments and infer their results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._ops.dense.activations import ActivationLike

# The `return_carry` that an `RNN` was built with. It is `bool` where a checker cannot tell.
if TYPE_CHECKING:
    from typing_extensions import TypeVar  # `typing` has no `default` before Python 3.13.

    ReturnCarry = TypeVar(
        "ReturnCarry", Literal[False], Literal[True], bool, covariant=True, default=bool
    )
else:
    from typing import TypeVar

    ReturnCarry = TypeVar("ReturnCarry")


class RNNCallOptions(TypedDict, total=False):
    """What a call of either `RNN` takes, apart from `return_carry`."""

    initial_carry: Any
    seq_lengths: ArrayLike | Sequence[int] | None
    mask: ArrayLike | None
    resets: ArrayLike | None
    reset_carry: Any
    time_major: bool | None
    reverse: bool | None
    keep_order: bool | None
    checkpoint_every: int | None
    implementation: Implementation | None


class StackOptions(TypedDict, total=False):
    """The arguments of `LSTM` and `GRU` that `from_weights` cannot read from the weights."""

    dropout: float
    recurrent_dropout: float
    reverse: bool
    time_major: bool
    checkpoint_every: int | None
    forget_bias: float  # This and the next are the LSTM's alone.
    cell_clip: float | None
    gate_fn: ActivationLike
    activation_fn: ActivationLike
    dtype: Dtype | None
    precision: check.PrecisionLike
    kernel_init: Initializer
    recurrent_kernel_init: Initializer
    bias_init: Initializer
    implementation: Implementation | None
