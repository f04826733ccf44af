"""A `checkify.debug_check` that costs nothing when `checkify` is not in use.

JAX's own adds an effect to the caller's program. The effect takes a jitted step off the fast
dispatch path, and `jax.export` cannot serialize it. `checkify` has no public way to add a rule, so
each way of hiding the effect suits only some releases.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir, partial_eval

from jaxops._dispatch.primitives import register_batching


def debug_checked(x: Array, valid: Array, message: str) -> Array:
    """Return the integers `x`. Under `checkify`, report the message unless all of `valid`.

    Use the result: a derivative may drop a check whose result is unused.
    """
    if jax.__version_info__ < (0, 12, 2):
        return _in_call_jaxpr(x, valid, message)
    leaves, tree = jax.tree.flatten(_EmptyError(valid.all(), message))
    _jax_check_primitive().bind(*leaves, err_tree=tree, debug=True)
    return x


# From jax 0.12.2: JAX's own primitive, with an error that is empty for all but `checkify`.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class _EmptyError:
    """The primitive's rules each rebuild this pytree, and take their effects from the result."""

    valid: Any
    message: str

    def __getattr__(self, name: str) -> Any:
        return getattr(checkify.init_error, name)

    def tree_flatten(self) -> tuple[list[Any], str]:
        return [self.valid], self.message

    @classmethod
    def tree_unflatten(cls, message: str, leaves: Any) -> Any:
        (valid,) = leaves
        if isinstance(valid, ShapedArray):  # The rule for types, which must find no effect.
            return cls(valid, message)
        if valid.ndim > 0:  # The rule for vmap, which binds what it finds.
            return cls(valid.all(), message)
        return checkify.checkify(lambda: checkify.check(valid, message))()[0]


@functools.cache
def _jax_check_primitive() -> Primitive:
    traced = jax.make_jaxpr(lambda valid: checkify.debug_check(valid, ""))(True)
    primitive = traced.jaxpr.eqns[-1].primitive
    # Never drop a check as dead code. An effect says the same of JAX's own checks.
    partial_eval.dce_rules[primitive] = _keep
    return primitive


def _keep(*args: Any) -> tuple[list[bool], JaxprEqn]:
    equation = args[-1]
    return [True] * len(equation.invars), equation


# Before that, the gradient of a scan loses a check that has no result. But `checkify` opens any
# parameter named `call_jaxpr`, so an identity can carry the check.


def _in_call_jaxpr(x: Array, valid: Array, message: str) -> Array:
    def check(x: Array, valid: Array) -> Array:
        checkify.debug_check(valid.all(), message)
        return x

    return _check_p.bind(x, valid, call_jaxpr=jax.make_jaxpr(check)(x, valid), message=message)[0]


class _CheckPrimitive(Primitive):
    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" in params:  # checkify has rewritten the check, and asks for it to be called.
            return params["subfuns"][0].call_wrapped(*args)
        return super().bind(*args, **params)


_check_p = _CheckPrimitive("jaxops_debug_check")
_check_p.def_impl(lambda x, valid, **_: [x])
_check_p.def_abstract_eval(lambda x, valid, **_: [x])
mlir.register_lowering(_check_p, lambda context, x, valid, **_: [x])
# Integers have no derivative, but JAX may still carry a tangent of type float0 beside them.
ad.primitive_jvps[_check_p] = lambda xs, tangents, **params: (
    _check_p.bind(*xs, **params),
    tangents[:1],
)
register_batching(
    _check_p, lambda xs, axes, message, **_: ([_in_call_jaxpr(xs[0], xs[1], message)], axes[:1])
)
