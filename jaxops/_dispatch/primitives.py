"""What our primitives' rules have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching


def register_batching(primitive: Primitive, rule: Callable[..., tuple[Any, Any]]) -> None:
    """Have `vmap` call `rule(operands, axes, **params)`, unless it maps none of the operands."""

    def batch(_: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        result = primitive.bind(*operands, **params)
        return result, [None] * len(result) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch
