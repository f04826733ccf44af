"""What each operation of the graph computes, and an interpreter in JAX."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell.graph import PRODUCTS, Node, Value, ancestors

# JAX's primitives of these names. `max` and `min` propagate NaN, as the reductions do.
AS_IN_LAX = (
    *("neg", "abs", "sign", "floor", "ceil", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min"),
)
COMPARISONS = "eq", "ne", "lt", "le"
REDUCTIONS = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}


def _compare(name: str, a: Array, b: Array) -> Array:
    return getattr(lax, name)(a, b).astype(a.dtype)


def _round_to(dtype: str, x: Array) -> Array:
    return x.astype(dtype).astype(x.dtype)


ELEMENTWISE: Mapping[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in AS_IN_LAX},
    **{name: functools.partial(_compare, name) for name in COMPARISONS},
    **{f"to_{t}": functools.partial(_round_to, t) for t in ("bfloat16", "float16", "float32")},
    "round": jnp.round,  # To the nearest even.
    "select": lambda which, if_zero, otherwise: jnp.where(which == 0, if_zero, otherwise),
    # The gradient at the function's input, from its result y and the gradient g there.
    "tanh_grad": lambda g, y: g * ((1 - y) * (1 + y)),
    "logistic_grad": lambda g, y: g * (y * (1 - y)),
}


def evaluate(
    nodes: Sequence[Node],
    values: Iterable[Value | None],
    known: dict[int, Array],
    *,
    multiply: Callable[[Node, Array], Array] | None = None,
    like: Array,
) -> None:
    """Add to `known` the nodes that `values` need. Each is an array [..., width].

    Args:
        nodes: The graph.
        values: What to compute.
        known: The leaves that they depend on, and any other nodes.
        multiply: Computes a product, or a transposed one, from its joined operand, if any is left.
        like: An array with those leading axes, of the type to compute in.
    """
    for n in ancestors(nodes, values, known=known):
        node = nodes[n]
        args, shape = [read((part,), known) for part in node.args], (*like.shape[:-1], node.width)
        if node.op == "literal":
            known[n] = jnp.full_like(like, node.param, shape=shape)
        elif node.op == "broadcast":
            known[n] = jnp.broadcast_to(args[0], shape)
        elif node.op in REDUCTIONS:
            known[n] = REDUCTIONS[node.op](args[0], axis=-1, keepdims=True)
        elif multiply and node.op in PRODUCTS:
            known[n] = multiply(node, read(node.args, known))
        else:
            known[n] = ELEMENTWISE[node.op](*args)


def read(value: Value, known: Mapping[int, Any]) -> Array:
    """The columns that `value` refers to, joined."""

    def columns(array: Array, start: int, width: int) -> Array:
        is_whole = width == array.shape[-1]
        return array if is_whole else lax.slice_in_dim(array, start, start + width, axis=-1)

    parts = [columns(known[node], start, width) for node, start, width in value]
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=-1)
