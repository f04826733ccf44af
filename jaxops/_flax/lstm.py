"""What the NNX and Linen `LSTM` share: their sizes, their parameter tree and their call.

The tree is stored in users' checkpoints, so its names and shapes must not change.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check
from jaxops._ops.recurrent import stack
from jaxops._ops.recurrent.options import check_cell
from jaxops._ops.recurrent.stack import Carries, CarriesLike, Layers, LayersLike
from jaxops._ops.recurrent.weights import LSTMCarry, LSTMWeights, lstm_init, zero_carry

LECUN_NORMAL = jax.nn.initializers.lecun_normal()

# The attributes that go to `stacked_lstm` as they are.
_OPTIONS = (
    "reverse",
    "time_major",
    "checkpoint_every",
    "forget_bias",
    "cell_clip",
    "gate_fn",
    "activation_fn",
    "precision",
    "implementation",
)


class Layer(NamedTuple):
    """The size of one layer, and the names of its one or two directions in the parameter tree."""

    hidden: int
    peephole: bool
    names: tuple[str, ...]

    @property
    def out_features(self) -> int:
        return self.hidden * len(self.names)


class Parameter(NamedTuple):
    """How to make one of a direction's arrays."""

    init: Initializer
    shape: check.Shape


def per_gate_orthogonal(key: Array, shape: Sequence[int], dtype: Any = jnp.float32) -> Array:
    """An initialiser of the recurrent kernel [H, 4H]."""
    return lstm_init(key, 0, shape[0], dtype=dtype).recurrent_kernel


def layout(
    hidden_name: str, hidden: Any, count: Any, bidirectional: Any, peephole: Any
) -> tuple[Layer, ...]:
    """The layers that a module's arguments describe. NNX and Linen name H differently."""
    settings = {hidden_name: hidden, "peephole": peephole, "bidirectional": bidirectional}
    lists = {name: value for name, value in settings.items() if isinstance(value, tuple | list)}
    if count is None:
        count = max([1, *map(len, lists.values())])
    count = check.integer("num_layers", count, at_least=1)
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} must be one value, or {count} for the layers, got {values}")

    columns = [lists.get(name, [value] * count) for name, value in settings.items()]
    return tuple(
        Layer(
            check.integer(hidden_name, hidden, at_least=1),
            check.boolean("peephole", peephole),
            _names(n, check.boolean("bidirectional", bidirectional)),
        )
        for n, (hidden, peephole, bidirectional) in enumerate(zip(*columns, strict=True))
    )


def parameters(
    layers: Sequence[Layer],
    in_features: int,
    kernel_init: Initializer,
    recurrent_kernel_init: Initializer,
    bias_init: Initializer,
) -> Iterator[tuple[str, dict[str, Parameter]]]:
    """The name of each direction of each layer, and its parameters."""
    features = check.integer("in_features", in_features, at_least=1)
    for layer in layers:
        hidden = layer.hidden
        direction = {
            "kernel": Parameter(kernel_init, (features, 4 * hidden)),
            "recurrent_kernel": Parameter(recurrent_kernel_init, (hidden, 4 * hidden)),
            "bias": Parameter(bias_init, (4 * hidden,)),
        }
        if layer.peephole:
            direction["peephole"] = Parameter(jax.nn.initializers.zeros, (3, hidden))
        yield from ((name, direction) for name in layer.names)
        features = layer.out_features


def from_weights(
    layers: LayersLike, hidden_name: str, param_dtype: DTypeLike | None
) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """The attributes of the module that fits these weights, and its parameter tree."""
    layers = stack.check_layers(layers)
    if param_dtype is None:
        param_dtype = jnp.result_type(*jax.tree.leaves(layers))
    param_dtype = check.float_dtype("param_dtype", param_dtype)

    tree = {}
    for n, layer in enumerate(layers):
        if len({(stack.hidden_size(w), w.peephole is None) for w in layer}) > 1:
            raise ValueError(
                f"the directions of layers[{n}] differ in size or in having peepholes, which the "
                "LSTM module cannot hold; run them with jaxops.stacked_lstm"
            )
        for name, weights in zip(_names(n, len(layer) == 2), layer, strict=True):
            arrays = weights._asdict().items()
            # Copies, so that a step may donate them though the caller keeps or repeats an array.
            tree[name] = {field: jnp.array(a, param_dtype) for field, a in arrays if a is not None}

    def per_layer(values: list[Any]) -> Any:
        return values[0] if len(set(values)) == 1 else tuple(values)

    attributes = {
        hidden_name: per_layer([stack.hidden_size(layer[0]) for layer in layers]),
        "num_layers": len(layers),
        "bidirectional": per_layer([len(layer) == 2 for layer in layers]),
        "peephole": per_layer([layer[0].peephole is not None for layer in layers]),
        "param_dtype": param_dtype,
    }
    # Until the copies are done, JAX may be reading the caller's NumPy arrays.
    return attributes, jax.block_until_ready(tree)


def read_weights(layers: Sequence[Layer], read: Callable[[str, str], Array]) -> Layers:
    """The weights, given a function from the names of a direction and a field to the array."""

    def direction(name: str, peephole: bool) -> LSTMWeights:
        fields = LSTMWeights._fields if peephole else LSTMWeights._fields[:3]
        return LSTMWeights(*(read(name, field) for field in fields))

    return tuple(tuple(direction(name, layer.peephole) for name in layer.names) for layer in layers)


def to_weights(module: Any, layers: Layers, fold_forget_bias: bool, raw: bool) -> Layers:
    """A copy of a module's weights, unless they alone would be another model."""
    cell = check_cell(module.forget_bias, module.cell_clip, module.gate_fn, module.activation_fn)
    fold = check.boolean("fold_forget_bias", fold_forget_bias)
    is_set = {
        "forget_bias": cell.forget_bias and not fold,
        "cell_clip": cell.cell_clip,
        "gate_fn": cell.gate_fn.name != "sigmoid",
        "activation_fn": cell.activation_fn.name != "tanh",
        "reverse": module.reverse,
    }
    lost = [name for name, value in is_set.items() if value]
    if not check.boolean("raw", raw) and lost:
        folding = "fold_forget_bias=True to add forget_bias to the biases, or "
        folding = folding if "forget_bias" in lost else ""
        raise ValueError(
            f"the weights do not hold this LSTM's {', '.join(lost)}, so alone they are another "
            f"model. Pass {folding}raw=True and set the same options wherever the weights go"
        )

    def copy(weights: LSTMWeights) -> LSTMWeights:
        weights = jax.tree.map(jnp.array, weights)  # A step may donate the parameters.
        if not fold:
            return weights
        i, f, g, o = jnp.split(weights.bias, 4)
        return weights._replace(bias=jnp.concatenate([i, f + cell.forget_bias, g, o]))

    return jax.block_until_ready(tuple(tuple(map(copy, layer)) for layer in layers))


def zero_carries(module: Any, layers: Sequence[Layer], batch_shape: int | Sequence[int]) -> Carries:
    dtype = check.float_dtype("dtype", module.param_dtype if module.dtype is None else module.dtype)
    return tuple(
        tuple(zero_carry(batch_shape, layer.hidden, dtype) for _ in layer.names) for layer in layers
    )


def run(
    module: Any,
    layers: Layers,
    inputs: ArrayLike,
    initial_carry: CarriesLike | None,
    reset_carry: CarriesLike | None,
    key: Array | None,
    **flags: Any,
) -> tuple[Carries, Array]:
    """`stacked_lstm` in the module's `dtype`, with dropout if there is a key."""
    x, carries = stack.check_inputs("inputs", inputs, initial_carry, layers, module.time_major)
    fresh = stack.check_carries("reset_carry", reset_carry, layers, None)
    if module.dtype is not None:
        dtype = check.float_dtype("dtype", module.dtype)
        layers, x = jax.tree.map(lambda a: a.astype(dtype), (layers, x))
        carries = [[_with_h_in(dtype, carry) for carry in row] for row in carries]
        fresh = [[_with_h_in(dtype, carry) for carry in row] for row in fresh]
    return stack.stacked_lstm(
        layers,
        x,
        dropout=0 if key is None or len(layers) == 1 else module.dropout,  # The module has warned.
        key=key,
        initial_carry=None if initial_carry is None else stack.nest_like(initial_carry, carries),
        reset_carry=fresh,
        **flags,
        **{name: getattr(module, name) for name in _OPTIONS},
    )


def _names(n: int, bidirectional: bool) -> tuple[str, ...]:
    return (f"forward_{n}", f"backward_{n}") if bidirectional else (f"forward_{n}",)


def _with_h_in(dtype: DTypeLike, carry: LSTMCarry | None) -> LSTMCarry | None:
    """Only h is cast, so that c is not rounded between one call and the next."""
    return carry and LSTMCarry(carry.c, carry.h.astype(dtype))
