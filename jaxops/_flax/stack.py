"""What the `LSTM` and `GRU` of NNX and Linen share: sizes, the parameter tree and the call.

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
from jaxops._ops.recurrent import kinds, stack
from jaxops._ops.recurrent.cells.options import CellOptions
from jaxops._ops.recurrent.kinds import Kind, hidden_size
from jaxops._ops.recurrent.options import check_cell
from jaxops._ops.recurrent.stack import Carries, Layers, LayersLike

LECUN_NORMAL = jax.nn.initializers.lecun_normal()


class Layer(NamedTuple):
    """The size of one layer, and the names of its one or two directions in the parameter tree."""

    hidden: int
    has_fourth: bool  # See `Kind`.
    names: tuple[str, ...]

    @property
    def out_features(self) -> int:
        return self.hidden * len(self.names)


class Parameter(NamedTuple):
    """How to make one of a direction's arrays."""

    init: Initializer
    shape: check.Shape


def per_gate_orthogonal(key: Array, shape: Sequence[int], dtype: Any = jnp.float32) -> Array:
    """An initialiser of the recurrent kernel, [H, 4H] or [H, 3H]."""
    kind = kinds.GRU if shape[1] == 3 * shape[0] else kinds.LSTM
    return kinds.init(kind, key, 0, shape[0], False, dtype).recurrent_kernel


def layout(
    kind: Kind, hidden_name: str, hidden: Any, count: Any, bidirectional: Any, option: Any
) -> tuple[Layer, ...]:
    """The layers that a module's arguments describe. NNX and Linen name H differently."""
    settings = {hidden_name: hidden, kind.option: option, "bidirectional": bidirectional}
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
            check.boolean(kind.option, option),
            _names(n, check.boolean("bidirectional", bidirectional)),
        )
        for n, (hidden, option, bidirectional) in enumerate(zip(*columns, strict=True))
    )


def parameters(
    kind: Kind, layers: Sequence[Layer], in_features: int, inits: Sequence[Initializer]
) -> Iterator[tuple[str, dict[str, Parameter]]]:
    """The name of each direction of each layer, and its parameters. `inits` make three of them."""
    features = check.integer("in_features", in_features, at_least=1)
    for layer in layers:
        own = *inits, *[jax.nn.initializers.zeros] * layer.has_fourth
        pairs = zip(kind.shapes(features, layer.hidden).items(), own, strict=False)
        direction = {field: Parameter(init, shape) for (field, shape), init in pairs}
        yield from ((name, direction) for name in layer.names)
        features = layer.out_features


def from_weights(
    kind: Kind, layers: LayersLike, hidden_name: str, param_dtype: DTypeLike | None
) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """The attributes of the module that fits these weights, and its parameter tree."""
    layers = stack.check_layers(layers, kind)
    if param_dtype is None:
        param_dtype = jnp.result_type(*jax.tree.leaves(layers))
    param_dtype = check.float_dtype("param_dtype", param_dtype)

    tree = {}
    for n, layer in enumerate(layers):
        if len({(hidden_size(w), w[3] is None) for w in layer}) > 1:
            raise ValueError(
                f"the directions of layers[{n}] differ in size or in having a "
                f"{kind.record._fields[3]}, which the {kind.name} module cannot hold; run them "
                f"with jaxops.stacked_{kind.name.lower()}"
            )
        for name, weights in zip(_names(n, len(layer) == 2), layer, strict=True):
            arrays = weights._asdict().items()
            # Copies, so that a step may donate them though the caller keeps or repeats an array.
            tree[name] = {field: jnp.array(a, param_dtype) for field, a in arrays if a is not None}

    def per_layer(values: list[Any]) -> Any:
        return values[0] if len(set(values)) == 1 else tuple(values)

    attributes = {
        hidden_name: per_layer([hidden_size(layer[0]) for layer in layers]),
        "num_layers": len(layers),
        "bidirectional": per_layer([len(layer) == 2 for layer in layers]),
        kind.option: per_layer([layer[0][3] is not None for layer in layers]),
        "param_dtype": param_dtype,
    }
    # Until the copies are done, JAX may be reading the caller's NumPy arrays.
    return attributes, jax.block_until_ready(tree)


def read_weights(kind: Kind, layers: Sequence[Layer], read: Callable[[str, str], Array]) -> Layers:
    """The weights, given a function from the names of a direction and a field to the array."""

    def direction(name: str, layer: Layer) -> Any:
        *fields, fourth = kind.record._fields
        arrays: list[Any] = [read(name, field) for field in fields]
        return kind.record(*arrays, read(name, fourth) if layer.has_fourth else None)

    return tuple(tuple(direction(name, layer) for name in layer.names) for layer in layers)


def to_weights(module: Any, layers: Layers, fold_forget_bias: bool, raw: bool) -> Layers:
    """A copy of a module's weights. It raises if they need an option to give the same model."""
    cell, fold = _cell_options(module), check.boolean("fold_forget_bias", fold_forget_bias)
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
            f"the weights do not hold this {kinds.kind_of(layers[0][0]).name}'s {', '.join(lost)}, "
            f"so alone they are another model. Pass {folding}raw=True and set the same options "
            "wherever the weights go"
        )

    def copy(weights: Any) -> Any:
        weights = jax.tree.map(jnp.array, weights)  # A step may donate the parameters.
        if not fold or not cell.forget_bias:
            return weights
        i, f, g, o = jnp.split(weights.bias, 4)
        return weights._replace(bias=jnp.concatenate([i, f + cell.forget_bias, g, o]))

    return jax.block_until_ready(tuple(tuple(map(copy, layer)) for layer in layers))


def zero_carries(
    kind: Kind, module: Any, layers: Sequence[Layer], batch_shape: int | Sequence[int]
) -> Carries:
    dtype = check.float_dtype("dtype", module.param_dtype if module.dtype is None else module.dtype)
    return tuple(
        tuple(kinds.zero_carry(kind, batch_shape, layer.hidden, dtype) for _ in layer.names)
        for layer in layers
    )


def has_dropout(module: Any) -> bool:
    names = "dropout", "recurrent_dropout"
    return max(stack.check_dropout(getattr(module, name), name) for name in names) > 0


def run(
    module: Any,
    layers: Layers,
    key: Array | None,
    inputs: ArrayLike,
    *,
    initial_carry: Carries | None,
    reset_carry: Carries | None,
    **flags: Any,
) -> tuple[Carries, Array]:
    """The stack in the module's `dtype`, with dropout if there is a key."""
    x, carries = stack.check_inputs("inputs", inputs, initial_carry, layers, module.time_major)
    fresh = stack.check_carries("reset_carry", reset_carry, layers, None)
    if module.dtype is not None:
        dtype = check.float_dtype("dtype", module.dtype)
        layers, x = jax.tree.map(lambda a: a.astype(dtype), (layers, x))
        carries = [[kinds.typed(carry, dtype) for carry in row] for row in carries]
        fresh = [[kinds.typed(carry, dtype) for carry in row] for row in fresh]
    passed_on = "reverse", "time_major", "checkpoint_every", "implementation"
    return stack.run(
        kinds.kind_of(layers[0][0]),
        _cell_options(module),
        layers,
        x,
        dropout=0 if key is None or len(layers) == 1 else module.dropout,  # The module has warned.
        recurrent_dropout=0 if key is None else module.recurrent_dropout,
        key=key,
        initial_carry=None if initial_carry is None else stack.nest_like(initial_carry, carries),
        reset_carry=fresh,
        **flags,
        **{name: getattr(module, name) for name in passed_on},
    )


def step(
    module: Any,
    layers: Sequence[Layer],
    is_training: bool,
    carries: Any,
    x: Any,
    reset: Any,
    **options: Any,
) -> tuple[Carries, Array]:
    """The module's own call, on a sequence of one step."""
    if module.reverse or any(len(layer.names) > 1 for layer in layers):
        raise ValueError("step cannot run a direction that starts from the end of a sequence")
    if is_training and module.recurrent_dropout:
        raise ValueError(
            "step cannot keep the mask of recurrent_dropout from one call to the next; pass "
            "deterministic=True, or train on whole sequences"
        )
    x = check.ranked("x", x, ("*batch", "I"))
    reset = check.flags("reset", reset, x.shape[:-1], "x without its last axis")
    time_axis = 0 if module.time_major else x.ndim - 1
    x, resets = jax.tree.map(lambda a: jnp.expand_dims(a, time_axis), (x, reset))
    carries, outputs = module(x, initial_carry=carries, resets=resets, **options)
    return carries, outputs.squeeze(time_axis)


def _cell_options(module: Any) -> CellOptions:
    own = getattr(module, "forget_bias", 0.0), getattr(module, "cell_clip", None)  # Of an LSTM.
    return check_cell(*own, module.gate_fn, module.activation_fn, module.precision)


def _names(n: int, bidirectional: bool) -> tuple[str, ...]:
    return (f"forward_{n}", f"backward_{n}") if bidirectional else (f"forward_{n}",)
