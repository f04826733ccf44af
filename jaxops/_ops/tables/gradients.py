"""A table's gradient as the rows that were read."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell.trace import is_float
from jaxops._dispatch.sharding import varying_axes
from jaxops._dispatch.target import find_mesh
from jaxops._ops.tables import scatters
from jaxops._ops.tables.scatters import Scatter

P = ParamSpec("P")

# The results of `row_sparse` that are known to be all zeros, by `id`. Each may be an auxiliary
# output or the gradient of an unread table. Only the optimizer can tell, so they stay arrays.
_zeros: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def row_sparse(grad_fn: Callable[P, Any]) -> Callable[P, Any]:
    """`grad_fn`, with each table's gradient kept as the rows that were read, for `table_optimizer`.

    A table is any array that the loss reads only by `embedding_lookup` and `embedding_bag`, as the
    `Embed` modules of jaxops do. A table that the loss also uses in another way, as with tied
    weights, keeps its dense gradient. A table that the loss does not read gets an array of zeros,
    and `table_optimizer` then trains none of its rows.

    Call the result under the same `jit` as the optimizer. For an NNX model, use
    `jaxops.nnx.row_sparse`.

    Args:
        grad_fn: A function that returns gradients, such as `jax.value_and_grad(loss)`.

    Returns:
        A function with the same arguments and results, except that a table's gradient is a
        `RowGradient`. That is not an array, but its `todense()` gives one.

    >>> def loss(table):
    ...     return jaxops.embedding_lookup(table, [2, 0, 2]).sum()
    >>> gradient = jaxops.row_sparse(jax.grad(loss))(jnp.ones((3, 1)))
    >>> gradient
    RowGradient(3 x 1, float32, 3 ids)
    >>> gradient.todense().tolist()
    [[1.0], [0.0], [2.0]]
    """
    check_function(grad_fn)

    @functools.wraps(grad_fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        layout = {}

        def arrays() -> list[Array]:
            """The arguments are closed over and only arrays return, so nothing else is traced."""
            found, layout["tree"] = jax.tree.flatten(grad_fn(*args, **kwargs))
            layout["leaves"] = [None if isinstance(x, Array) else x for x in found]
            return [x for x in found if isinstance(x, Array)]

        results = zip(*scatters.evaluate(jax.make_jaxpr(arrays)()), strict=True)
        leaves = [_as_rows(*next(results)) if x is None else x for x in layout["leaves"]]
        return layout["tree"].unflatten(_rows_last(leaves))

    return wrapped


def check_function(grad_fn: Any) -> None:
    if not callable(grad_fn):
        problem = f"such as jax.grad(loss), got {type(grad_fn).__name__}"
        raise TypeError(f"grad_fn must be a function that returns gradients, {problem}")


def dense(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.todense() if isinstance(x, RowGradient) else x, tree)


def scatters_of(gradient: Any) -> list[Scatter] | None:
    """The scatters that a result of `row_sparse` is the sum of, or None if it is dense."""
    if isinstance(gradient, RowGradient):
        return gradient.scatters
    return [] if id(gradient) in _zeros else None


def _as_rows(value: Any, total: scatters.Sum | None) -> Any:
    value = value if isinstance(value, Array) else jnp.asarray(value)  # From a literal.
    if total and total.scatters:
        return RowGradient(list(total.scatters), value)
    if total:
        _zeros[id(value)] = value
    return value


def _rows_last(leaves: list[Any]) -> list[Any]:
    """Make the ids wait for the other results, such as the gradient of a bag's weights.

    Those may read a table, and XLA copies one that it could be updating meanwhile.
    """
    rows = {i: x.scatters for i, x in enumerate(leaves) if isinstance(x, RowGradient)}
    others = {i: x for i, x in enumerate(leaves) if scatters_of(x) is None}
    arrays = {i: x for i, x in others.items() if isinstance(x, Array) and is_float(x)}
    if not (rows and arrays):
        return leaves
    if find_mesh((rows, arrays)).empty:  # On a CPU, jax 0.10 drops a barrier too early.
        firsts = (x.ravel()[:1] for x in arrays.values())
        padding = -1 - sum(jnp.isnan(x).sum(dtype=jnp.int32) for x in firsts)  # Any negative id.
        rows = {i: [x._replace(ids=jnp.maximum(x.ids, padding)) for x in rows[i]] for i in rows}
    else:
        rows, arrays = _barrier((rows, arrays))
    gradients = {i: RowGradient(rows[i], leaves[i].todense()) for i in rows}
    return list((dict(enumerate(leaves)) | arrays | gradients).values())


def _barrier(tree: Any) -> Any:
    """In `shard_map`, jax 0.10 makes a barrier's results vary alike. Take none that changed."""

    def choose(old: Array, new: Array) -> Array:
        return new if varying_axes(new) == varying_axes(old) else old

    return jax.tree.map(choose, tree, lax.optimization_barrier(tree))


class NotAnArray:
    """Raises a `TypeError` with advice on any arithmetic."""

    _advice: ClassVar[str]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} is not an array. {self._advice}")

    __array__ = __neg__ = __pow__ = __truediv__ = astype = _refuse
    __add__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    real = property(_refuse)  # The first thing that optax's norms ask for.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGradient(NotAnArray):
    """The gradient of a table, as a sum of scatters.

    It is not a pytree, so that arithmetic mapped over a model's gradients cannot reach its ids.
    """

    scatters: list[Scatter]
    _dense: Array  # Under `jit` it is computed only if it is used.

    _advice = (
        "Pass it straight to jaxops.table_optimizer, under the same jit, and put any other "
        "transformation inside that. Add or scale gradients inside the function that row_sparse "
        "wraps, or call todense()."
    )
    __radd__ = NotAnArray._refuse

    def todense(self) -> Array:
        return self._dense

    @property
    def shape(self) -> tuple[int, ...]:
        return self._dense.shape

    @property
    def dtype(self) -> Any:
        return self._dense.dtype

    def __repr__(self) -> str:
        count = sum(scatter.ids.size for scatter in self.scatters)
        return f"RowGradient({' x '.join(map(str, self.shape))}, {self.dtype}, {count} ids)"

    @property
    def __jax_array__(self) -> NoReturn:
        """`jit` only asks whether there is one, and would replace a `TypeError` with its own."""
        raise ValueError(f"{self} is not an array. {self._advice}")
