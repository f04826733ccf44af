"""A `checkify.debug_check` that costs nothing when `checkify` is not in use.

The plain one leaves an effect on the caller's whole program. That takes a jitted step off JAX's
fast dispatch path, and `jax.export` cannot serialize it. This primitive is an identity with no
effect. It keeps the check in a parameter named `call_jaxpr`, which only `checkify` opens.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def debug_checked(x: Array, is_valid: Callable[[Array], Array], message: str) -> Array:
    """Return the integers `x`. Under `checkify`, report `message` unless all of them are valid."""

    def check(x: Array) -> Array:
        checkify.debug_check(is_valid(x).all(), message)
        return x

    def again(x: Array, axis: int) -> Array:
        return debug_checked(x, jax.vmap(is_valid, axis), message)

    return _check_p.bind(x, call_jaxpr=jax.make_jaxpr(check)(x), again=again)[0]


class _CheckPrimitive(Primitive):
    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" in params:  # checkify has rewritten the check, and asks for it to be called.
            return params["subfuns"][0].call_wrapped(*args)
        return super().bind(*args, **params)


_check_p = _CheckPrimitive("jaxops_debug_check")
_check_p.def_impl(lambda x, **_: [x])
_check_p.def_abstract_eval(lambda x, **_: [x])
mlir.register_lowering(_check_p, lambda context, x, **_: [x])
batching.primitive_batchers[_check_p] = lambda xs, axes, again, **_: ([again(*xs, *axes)], axes)
