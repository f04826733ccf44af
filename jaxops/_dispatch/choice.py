"""Record each call's implementation in the jaxpr, and read the records back.

The record is an identity primitive, so it survives JAX's caches and costs nothing at run time. The
primitives in derivative rules may have the same parameter `choice`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import ad, mlir

from jaxops._dispatch.primitives import register_batching

Implementation = Literal["xla", "simd", "pallas", "interpret"]
CpuImplementation = Literal["xla", "simd"]  # For an operation with only a CPU kernel.
GpuImplementation = Literal["xla", "pallas", "interpret"]  # For one with only a GPU kernel.


class Choice(NamedTuple):
    """The implementation that one call of an operation uses, and why.

    Attributes:
        op: The name of the operation, such as "lstm".
        implementation: "xla" for plain JAX, "simd" for a CPU kernel, "pallas" for a GPU kernel, or
            "interpret" for a GPU kernel in the Pallas interpreter.
        reason: Why that implementation was chosen, in words.
    """

    op: str
    implementation: Implementation
    reason: str


class _ChoiceTable(tuple[Choice, ...]):
    """Choices that print as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jaxops operation is called"
        rows = [Choice._fields, *self]
        width = max(len(op) for op, _, _ in rows)
        return "\n".join(f"{op:{width}}  {name:14}  {reason}" for op, name, reason in rows)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sequence[Choice]:
    """Say which implementation each jaxops call in `fn(*args, **kwargs)` uses, without running it.

    It sees through `jit`, `grad`, `scan` and Flax modules. An NNX module that updates its state, as
    dropout does, must be `fn` or one of its arguments, and is left as it was.

    Args:
        fn: The function or module to trace.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand in for an array. NumPy arrays stay
            on the host, as in an eager call. To see what runs under `jit`, pass `jax.jit(fn)`.
        **kwargs: Its keyword arguments.

    Returns:
        One `Choice` for each call, in order. The sequence prints as a table.

    >>> weights = jaxops.lstm_init(jax.random.key(0), 3, 4)
    >>> jaxops.explain(jaxops.lstm, weights, jnp.ones((2, 5, 3)), implementation="xla")
    op    implementation  reason
    lstm  xla             requested
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}; try explain(fn, *args)")
    # Only arrays are traced, so that options such as reverse=True stay static. Any modules are
    # rebuilt inside the trace, where `fn` may update them without harm.
    leaves = jax.tree.leaves(given := (fn, args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, Array]) -> list[Array]:
        fn, args, kwargs = _rebuilt(given, (arrays.get(i, x) for i, x in enumerate(leaves)), {})
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, Array)]

    return _ChoiceTable(_choices(jax.make_jaxpr(call)(arrays).jaxpr))


def _rebuilt(node: Any, leaves: Iterator[Any], copies: dict[int, tuple[Any, Any]]) -> Any:
    """The pytree with new leaves. Unlike `unflatten`, this keeps a shared module shared."""
    children, tree = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    if children and children[0] is node:
        return next(leaves)
    copy = tree.unflatten([_rebuilt(child, leaves, copies) for child in children])
    return copies.setdefault(id(node), (node, copy))[1]  # Holding `node` keeps its id unique.


def _choices(jaxpr: Jaxpr) -> Iterator[Choice]:
    for equation in jaxpr.eqns:
        if isinstance(choice := equation.params.get("choice"), Choice):
            yield choice
        elif not equation.params.get("differentiated"):  # That is jax.checkpoint, recomputing.
            for inner in jaxprs_in_params(equation.params):
                yield from _choices(inner)


def record(choice: Choice, x: Array, *, derivative: Choice | None = None) -> Array:
    """Return `x`, the input of an operation, marked with the choice made for that operation.

    Once `x` is differentiated, `derivative` replaces the choice, if it is given.
    """
    return _choice_p.bind(x, choice=choice, derivative=derivative)


def record_no_kernel(op: str, x: Array) -> Array:
    """`record`, for an operation that is only ever plain JAX."""
    return record(Choice(op, "xla", "this operation has no kernel"), x)


_choice_p = Primitive("jaxops_choice")
_choice_p.def_impl(lambda x, **_: x)
_choice_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_choice_p, lambda context, x, **_: [x])
# The tangent goes unmarked, or a derivative would list the call twice.
ad.primitive_jvps[_choice_p] = lambda xs, dxs, choice, derivative: (
    record(derivative or choice, *xs),
    *dxs,
)
ad.primitive_transposes[_choice_p] = lambda cotangent, x, **_: [cotangent]
register_batching(_choice_p, lambda xs, axes, **p: (_choice_p.bind(*xs, **p), *axes))
