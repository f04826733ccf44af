"""A table's gradient as the rows that were read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec

import jax
from jax import Array
from jax.core import Tracer
from jax.tree_util import GetAttrKey, KeyPath, keystr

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
        paths, leaves, trees = [], [], []

        def traced() -> list[Array]:
            """The arguments are closed over and only arrays return, so nothing else is traced."""
            found, tree = jax.tree.flatten_with_path(grad_fn(*args, **kwargs))
            paths.extend(path for path, _ in found)
            leaves.extend(None if isinstance(x, Array | Tracer) else x for _, x in found)
            trees.append(tree)
            return [x for _, x in found if isinstance(x, Array | Tracer)]

        results = zip(*scatters.evaluate(jax.make_jaxpr(traced)()), strict=True)
        return trees[0].unflatten(
            _as_rows(path, *next(results)) if leaf is None else leaf
            for path, leaf in zip(paths, leaves, strict=True)
        )

    return wrapped


def check_function(grad_fn: Any) -> None:
    if not callable(grad_fn):
        problem = f"such as jax.grad(loss), got {type(grad_fn).__name__}"
        raise TypeError(f"grad_fn must be a function that returns gradients, {problem}")


def _as_rows(path: KeyPath, value: Any, total: scatters.Sum | None) -> Any:
    value = value if isinstance(value, Array) else jax.numpy.asarray(value)  # From a literal.
    # A table that this loss does not read has a gradient of zeros, and no row to train.
    if total and (total.scatters or (is_embedding(path) and value.ndim)):
        return RowGradient(list(total.scatters), value)
    return value


def name_of(path: KeyPath) -> str:
    """Such as "params/Embed_0/embedding", with or without Flax's box around the array."""
    return keystr(
        path[:-1] if path[-1:] == (GetAttrKey("value"),) else path, simple=True, separator="/"
    )


def is_embedding(path: KeyPath) -> bool:
    """Whether it leads to the table of an `Embed` module."""
    return name_of(path).rpartition("/")[2] == "embedding"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGradient:
    """The gradient of a table, as a sum of scatters.

    It is no pytree, or arithmetic mapped over a model's gradients would reach its ids.
    """

    scatters: list[Scatter]
    _dense: Array  # Under `jit` it is computed only if it is used.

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

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self} is not an array. Pass it straight to jaxops.table_optimizer, and chain any "
            "other transformation inside that. Add or scale gradients inside the function that "
            "row_sparse wraps, or call todense()."
        )

    __array__ = __jax_array__ = __neg__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = astype = _refuse
