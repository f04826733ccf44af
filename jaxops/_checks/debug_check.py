"""A `checkify.debug_check` that costs nothing when `checkify` is not in use.

JAX's own adds an effect to the caller's program. The effect takes a jitted step off the fast
dispatch path, and `jax.export` cannot serialize it. `checkify` has no public way to add a rule, so
this binds JAX's own primitive, with an error that is empty for everyone but `checkify`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval


def debug_checked(x: Array, valid: Array, message: str) -> Array:
    """Return the integers `x`. Under `checkify`, report the message unless all of `valid`.

    Use the result: a derivative drops a check whose result is unused.
    """
    leaves, tree = jax.tree.flatten(_EmptyError(valid.all(), message))

    def check(_: Array) -> bool:
        _check_primitive().bind(*leaves, err_tree=tree, debug=True)
        return False

    # Before jax 0.12.2, the gradient of a scan loses whatever no result depends on. This loop of no
    # steps ties the check to `x`, and XLA removes it.
    return lax.while_loop(check, jnp.invert, x)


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
def _check_primitive() -> Primitive:
    traced = jax.make_jaxpr(lambda valid: checkify.debug_check(valid, ""))(True)
    primitive = traced.jaxpr.eqns[-1].primitive
    # Never drop a check as dead code. An effect says the same of JAX's own checks.
    partial_eval.dce_rules[primitive] = _keep
    return primitive


def _keep(*args: Any) -> tuple[list[bool], JaxprEqn]:
    equation = args[-1]  # What comes before it differs between releases.
    return [True] * len(equation.invars), equation
