"""Another framework's arrays as our weights. Each error uses that framework's names."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.kinds import GRU, LSTM, Kind, Weights
from jaxops._ops.recurrent.weights import GRUWeights, LSTMWeights, reorder_gates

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


def kind_from_shape(name: str, shape: Sequence[int], *, gates_first: bool = False) -> Kind:
    """The kind of cell whose recurrent kernel has this shape."""
    hidden, gates = shape[::-1] if gates_first else shape
    for kind in (LSTM, GRU):
        if gates == kind.gates * hidden:
            return kind
    lstm, gru = (f"[{n}H, H]" if gates_first else f"[H, {n}H]" for n in (4, 3))
    hint = f", as in a plain RNN. {OTHER_CELLS}" if gates == hidden else ""
    raise ValueError(
        f"{name} must have shape {lstm} for an LSTM without a projection or {gru} for a GRU, "
        f"got {tuple(shape)}{hint}"
    )


def read_weights(
    kernel: Named,
    recurrent_kernel: Named,
    *biases: Named,
    gates_first: bool = False,
    reset_after: bool = True,
) -> Weights:
    """One direction of one layer, of the kind that its shapes show, with the gates as they came.

    The biases add up, but a GRU that resets after keeps the last third of the second one apart.
    """

    def oriented(*axes: Any) -> tuple[Any, ...]:
        return axes[::-1] if gates_first else axes

    recurrent = weight(*recurrent_kernel, oriented("H", "gates x H"))
    kind = kind_from_shape(recurrent_kernel[0], recurrent.shape, gates_first=gates_first)
    hidden, gates = oriented(*recurrent.shape)
    meaning, width = f"{recurrent_kernel[0]} has H = {hidden}", f"{kind.gates}H"
    inputs = weight(*kernel, oriented("I", width))
    check.shaped(kernel[0], inputs, oriented(oriented(*inputs.shape)[0], gates), meaning)
    terms = [check.shaped(n, weight(n, b, [width]), (gates,), meaning) for n, b in biases]
    bias, *second = terms or [jnp.zeros(gates, inputs.dtype)]
    if gates_first:
        inputs, recurrent = inputs.T, recurrent.T
    if kind is LSTM:
        return LSTMWeights(inputs, recurrent, sum(second, bias))
    if not reset_after:
        return GRUWeights(inputs, recurrent, sum(second, bias), None)
    outside, inside = jnp.split(second[0] if second else jnp.zeros_like(bias), [2 * hidden])
    return GRUWeights(inputs, recurrent, bias + jnp.pad(outside, (0, hidden)), inside)


def reordered(weights: Weights, source: str, target: str) -> Weights:
    """The kernels and the bias with their gates in another order."""
    arrays = zip(weights._fields[:3], weights[:3], strict=True)
    return weights._replace(**{name: reorder_gates(a, source, target) for name, a in arrays})


def check_form(reset_after: Any, kind: Kind) -> bool | None:
    """The optional argument that says which form a GRU has."""
    if reset_after is None:
        return None
    if kind is LSTM:
        raise ValueError("reset_after is for a GRU, and these are the weights of an LSTM")
    return check.boolean("reset_after", reset_after)


def listing(names: Iterable[str]) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
