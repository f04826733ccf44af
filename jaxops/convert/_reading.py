"""Another framework's arrays as `LSTMWeights`. Each error uses that framework's names."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.weights import LSTMWeights

Named = tuple[str, Any]

OTHER_CELLS = "jaxops.recurrent runs any cell: docs/cells.md has recipes."
_MOST_LISTED = 12


def weight(name: str, value: Any, axes: Sequence[str]) -> Array:
    """An array, tensor or variable of any framework, as a JAX array of floats with these axes."""
    try:
        value = [*map(_adopt, value)] if isinstance(value, list | tuple) else _adopt(value)
    except (TypeError, NotImplementedError) as error:  # Quantized, or on PyTorch's "meta" device.
        raise TypeError(f"{name} must be a dense array of 16- to 64-bit floats: {error}") from error
    value = check.ranked(name, value, axes)
    check.float_dtype(f"the type of {name}", value.dtype)
    return value


def _adopt(value: Any) -> Any:
    """A copy of an array, on the host unless it is JAX's. Anything else is left as it is."""
    if isinstance(value, Array):
        return jnp.copy(value)  # A step may donate the original.
    if not hasattr(value, "__array__"):
        return value
    if hasattr(value, "detach"):  # PyTorch's tensors give NumPy no gradients, GPUs or bfloat16.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float()).astype(jnp.bfloat16)
    # JAX may share the memory, which the other framework's next training step would overwrite.
    return np.asarray(value).copy()


def lstm_weights(
    kernel: Named, recurrent_kernel: Named, *biases: Named, gates_first: bool = False
) -> LSTMWeights:
    """One direction of one layer, with the gates as they came. The biases add up."""

    def oriented(*axes: Any) -> tuple[Any, ...]:
        return axes[::-1] if gates_first else axes

    recurrent = weight(*recurrent_kernel, oriented("H", "4H"))
    hidden, gates = oriented(*recurrent.shape)
    if gates != 4 * hidden:
        kinds = {hidden: "a plain RNN", 3 * hidden: "a GRU"}
        kind = f", as in {kinds[gates]}. {OTHER_CELLS}" if gates in kinds else ""
        raise ValueError(
            f"{recurrent_kernel[0]} must have shape [{', '.join(oriented('H', '4H'))}] for an "
            f"LSTM without a projection, got {recurrent.shape}{kind}"
        )
    meaning = f"{recurrent_kernel[0]} has H = {hidden}"
    inputs = weight(*kernel, oriented("I", "4H"))
    check.shaped(kernel[0], inputs, oriented(oriented(*inputs.shape)[0], gates), meaning)
    terms = [check.shaped(n, weight(n, b, ["4H"]), (gates,), meaning) for n, b in biases]
    bias = sum(terms[1:], terms[0]) if terms else jnp.zeros(gates, inputs.dtype)
    if gates_first:
        inputs, recurrent = inputs.T, recurrent.T
    return LSTMWeights(inputs, recurrent, bias)


def listing(names: Iterable[str]) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
