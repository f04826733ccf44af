"""`jaxops.row_sparse` for a function that updates its modules."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from flax import nnx

from jaxops._ops.tables import gradients

P = ParamSpec("P")


def row_sparse(grad_fn: Callable[P, Any]) -> Callable[P, Any]:
    """`jaxops.row_sparse` for `nnx.grad` and `nnx.value_and_grad`.

    The modules among the arguments keep what the loss does to their state, such as dropout's count
    and a batch's statistics.

    >>> model = nnx.Sequential(jaxops.nnx.Embed(100, 8, rngs=nnx.Rngs(0)), nnx.tanh)
    >>> tx = jaxops.table_optimizer(optax.adagrad(0.1), rest=optax.adam(1e-3))
    >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    >>> grads = row_sparse(nnx.grad(lambda model: model(jnp.array([3, 7])).sum()))(model)
    >>> grads["layers"][0]["embedding"].get_value()
    RowGradient(100 x 8, float32, 2 ids)
    >>> _ = optimizer.update(model, grads)
    """
    gradients.check_function(grad_fn)

    @functools.wraps(grad_fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        # NNX's own transforms carry every change back to the arguments in these four steps.
        with nnx.update_context(tag := object()):
            with nnx.split_context(tag) as outside:
                before = outside.split((args, kwargs))

            def on_copies() -> tuple[Any, Any]:
                with nnx.merge_context(tag, True) as inside:
                    args, kwargs = copies = inside.merge(*before)
                result = grad_fn(*args, **kwargs)
                with nnx.split_context(tag) as inside:
                    return result, inside.split(copies)

            result, after = gradients.row_sparse(on_copies)()
            with nnx.merge_context(tag, False) as outside:
                outside.merge(*gradients.dense(after))
        return result

    return wrapped
