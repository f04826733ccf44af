"""A `checkify.debug_check` that costs nothing when `checkify` is not in use.

JAX's own adds an effect to the caller's program. The effect takes a jitted step off the fast
dispatch path, and `jax.export` cannot serialize it. This primitive is an identity with no effect.
It keeps the check in a parameter named `call_jaxpr`, which only `checkify` looks into.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def debug_checked(x: Array, is_valid: Callable[..., Array], message: str, *others: Array) -> Array:
    """Return the integers `x`. Under `checkify`, report unless all of `is_valid(x, *others)`.

    Use the result: a derivative drops a check whose result is unused.
    """

    def check(*xs: Array) -> Array:
        checkify.debug_check(is_valid(*xs).all(), message)
        return xs[0]

    def again(xs: Sequence[Array], axes: Sequence[int | None]) -> Array:
        return debug_checked(xs[0], jax.vmap(is_valid, tuple(axes)), message, *xs[1:])

    return _check_p.bind(x, *others, call_jaxpr=jax.make_jaxpr(check)(x, *others), again=again)[0]


class _CheckPrimitive(Primitive):
    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" in params:  # checkify has rewritten the check, and asks for it to be called.
            return params["subfuns"][0].call_wrapped(*args)
        return super().bind(*args, **params)


_check_p = _CheckPrimitive("jaxops_debug_check")
_check_p.def_impl(lambda x, *others, **_: [x])
_check_p.def_abstract_eval(lambda x, *others, **_: [x])
mlir.register_lowering(_check_p, lambda context, x, *others, **_: [x])
# Integers have no derivative, but JAX may still carry a tangent of type float0 beside them.
ad.primitive_jvps[_check_p] = lambda xs, tangents, **params: (
    _check_p.bind(*xs, **params),
    tangents[:1],
)
batching.primitive_batchers[_check_p] = lambda xs, axes, again, **_: ([again(xs, axes)], axes[:1])
