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
        graph, variables, others = nnx.split((args, kwargs), nnx.Variable, ...)

        def on_copies() -> tuple[Any, nnx.State]:
            args, kwargs = copies = nnx.merge(graph, variables, others, copy=True)
            return grad_fn(*args, **kwargs), nnx.state(copies, nnx.Variable)

        result, changed = gradients.row_sparse(on_copies)()
        nnx.update((args, kwargs), changed)
        return result

    return wrapped
