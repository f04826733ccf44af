"""A table's gradient as the rows that were read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxops._cell.trace import is_float
from jaxops._dispatch.sharding import varying_axes
from jaxops._dispatch.target import find_mesh
from jaxops._ops.tables import scatters
from jaxops._ops.tables.scatters import Scatter

P = ParamSpec("P")


def row_sparse(grad_fn: Callable[P, Any]) -> Callable[P, Any]:
    """`grad_fn`, with each table's gradient kept as the rows that were read, for `table_optimizer`.

    A table is any array that the loss reads only by `embedding_lookup` and `embedding_bag`, as our
    `Embed` modules do. One that it also uses whole keeps its dense gradient. Call the result under
    the same `jit` as the optimizer. For an NNX model, use `jaxops.nnx.row_sparse`.

    Args:
        grad_fn: A function that returns gradients, such as `jax.value_and_grad(loss)`.

    Returns:
        A function with the same arguments and results, except that a table's gradient is not an
        array. Its `todense()` gives the array.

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
            found, layout["tree"] = jax.tree.flatten_with_path(grad_fn(*args, **kwargs))
            layout["leaves"] = [(path, None if isinstance(x, Array) else x) for path, x in found]
            return [x for _, x in found if isinstance(x, Array)]

        results = zip(*scatters.evaluate(jax.make_jaxpr(arrays)()), strict=True)
        leaves = [
            _as_rows(path, *next(results)) if x is None else x for path, x in layout["leaves"]
        ]
        return layout["tree"].unflatten(_rows_last(leaves))

    return wrapped


def check_function(grad_fn: Any) -> None:
    if not callable(grad_fn):
        problem = f"such as jax.grad(loss), got {type(grad_fn).__name__}"
        raise TypeError(f"grad_fn must be a function that returns gradients, {problem}")


def dense(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.todense() if isinstance(x, RowGradient) else x, tree)


def _as_rows(path: KeyPath, value: Any, total: scatters.Sum | None) -> Any:
    value = value if isinstance(value, Array) else jnp.asarray(value)  # From a literal.
    # A table that this loss does not read has a gradient of zeros, and no row to train.
    if total and (total.scatters or (is_embedding(path) and value.ndim)):
        return RowGradient(list(total.scatters), value)
    return value


def _rows_last(leaves: list[Any]) -> list[Any]:
    """Make the ids wait for the other results, such as the gradient of a bag's weights.

    Those may read a table, and XLA copies one that it could be updating meanwhile.
    """
    rows = {i: x.scatters for i, x in enumerate(leaves) if isinstance(x, RowGradient)}
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array) and is_float(x)}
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


def name_of(path: KeyPath) -> str:
    """Such as "params/Embed_0/embedding", with or without Flax's box around the array."""
    return keystr(
        path[:-1] if path[-1:] == (GetAttrKey("value"),) else path, simple=True, separator="/"
    )


def is_embedding(path: KeyPath) -> bool:
    """Whether it leads to the table of an `Embed` module."""
    return name_of(path).rpartition("/")[2] == "embedding"


class NotAnArray:
    """It answers arithmetic with advice."""

    _advice: ClassVar[str]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} is not an array. {self._advice}")

    __array__ = __neg__ = __pow__ = __truediv__ = astype = _refuse
    __add__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    real = property(_refuse)  # The first thing that optax's norms ask for.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGradient(NotAnArray):
    """The gradient of a table, as a sum of scatters.

    It is no pytree, or arithmetic mapped over a model's gradients would reach its ids.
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
