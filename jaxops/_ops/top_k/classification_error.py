"""Whether a label is among the top k, found by counting and with no selection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, ids, indexing
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops.reduce import rowwise
from jaxops._ops.top_k.order import order_keys
from jaxops._ops.top_k.top_k import check_k, replicate_last_axis
from jaxops._ops.top_k.xla import take


def classification_error(scores: ArrayLike, labels: ArrayLike, k: int = 1) -> Array:
    """0 where the label is among the indices of `top_k(scores, k)`, and 1 elsewhere.

    A label whose score is NaN counts as an error, wherever NaN ranks.

    Args:
        scores: `[*batch, classes]`.
        labels: `[*batch]` integers. A negative one is padding and gives 0. One past the end raises
            `ValueError`, or in a JAX array gives NaN.
        k: From 0 to the number of classes.

    Returns:
        `[*batch]` in float32, or in float64 for scores of that type.

    >>> scores = jnp.array([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]])
    >>> jaxops.classification_error(scores, [2, 2], k=2).tolist()
    [0.0, 1.0]
    """
    scores = check.ranked("scores", scores, ("*batch", "classes"))
    k = check_k(k, scores.shape[-1], "the number of classes in scores")
    labels = ids.checked("labels", labels, scores.shape[-1])
    labels = check.shaped("labels", labels, scores.shape[:-1], "scores without its last axis")
    return _classification_error(scores, labels, k=k)


@functools.partial(jax.jit, static_argnames="k")
def _classification_error(scores: Array, labels: Array, *, k: int) -> Array:
    classes = scores.shape[-1]
    scores = lax.stop_gradient(record_no_kernel("classification_error", scores))
    labels = ids.reported("labels", labels, classes)
    mesh = jax.typeof(scores).sharding.mesh
    if not sharding.can_shard(mesh):
        scores = replicate_last_axis(scores)
    rows = PartitionSpec(*sharding.batch_spec(mesh, scores, range(labels.ndim))[:-1])
    is_wrong = sharding.auto_sharded(_is_wrong, rows)  # The classes may be sharded.
    wrong = is_wrong(scores, jnp.clip(labels, 0, classes - 1), k=k) if k else True
    dtype = jnp.float64 if scores.dtype == jnp.float64 else jnp.float32
    return indexing.replace_bad(labels >= classes, (wrong & (labels >= 0)).astype(dtype))


def _is_wrong(scores: Array, labels: Array, *, k: int) -> Array:
    label = labels[..., None]
    own = take(scores, label)
    return (_rank(scores, label, order_keys(own)) >= k) | jnp.isnan(own[..., 0])


def _rank(scores: Array, label: Array, own: Array) -> Array:
    """How many classes rank before each label's class, whose key is `own`."""
    axis = scores.ndim - 1
    columns = lax.broadcasted_iota(jnp.int32, (1,) * axis + scores.shape[-1:], axis)

    def counts(scores: Array, columns: Array) -> tuple[Array, Array]:
        keys = order_keys(scores)
        higher, tied = keys > own, (keys == own) & (columns < label)
        return higher.astype(jnp.int32), tied.astype(jnp.int32)

    if rowwise.is_short(scores):
        return rowwise.total(lambda *column: jnp.add(*counts(*column)), scores, columns)[..., 0]
    # On a CPU, XLA stores the input of a single sum, but not the inputs of a variadic one.
    add = functools.partial(jax.tree.map, jnp.add)
    return jnp.add(*lax.reduce(counts(scores, columns), (np.int32(0),) * 2, add, (axis,)))
