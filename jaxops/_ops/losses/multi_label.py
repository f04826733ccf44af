"""The cross entropy of rows that have any number of positive classes. It has no epsilon."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, indexing
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.sharding import auto_sharded, shard_alike
from jaxops._ops.reduce import rowwise
from jaxops._ops.sparse import compressed
from jaxops._ops.sparse.matrix import CSC, CSR


def multi_label_cross_entropy(probs: ArrayLike, labels: ArrayLike | CSR | CSC) -> Array:
    """The sum of `-log(p)` over a row's positive classes, and of `-log(1 - p)` over the rest.

    Args:
        probs: Probabilities `[*batch, C]`.
        labels: Booleans `[*batch, C]`, or a `CSR` or `CSC` matrix whose nonzero elements are the
            positive classes.

    Returns:
        Losses `[*batch]`.

    >>> loss = jaxops.multi_label_cross_entropy(jnp.array([1.0, 0.5, 0.0]), [True, True, False])
    >>> round(float(loss), 3)
    0.693
    """
    probs = check.ranked("probs", probs, ("*batch", "C"))
    if not isinstance(labels, CSR | CSC):
        labels = check.array("labels", labels)
        return _multi_label(probs, check.flags("labels", labels, probs.shape, "that of probs"))
    if labels.shape != probs.shape:
        raise ValueError(f"labels must have the shape of probs, {probs.shape}, got {labels.shape}")
    return _multi_label(probs, labels)


@jax.jit
def _multi_label(probs: Array, labels: Array | CSR | CSC) -> Array:
    dtype = jnp.result_type(probs, float)
    probs = record_no_kernel("multi_label_cross_entropy", probs).astype(dtype)
    axes = range(probs.ndim)
    if not isinstance(labels, CSR | CSC):
        return _from_flags(*shard_alike((probs, axes), (labels, axes))).astype(dtype)
    probs, dense = shard_alike((probs, axes), (labels.todense(), axes))
    bad = auto_sharded(compressed.loses_entries)(labels) | jnp.isnan(dense).any(-1)
    return indexing.spoil(bad, _from_flags(probs, dense.astype(bool)).astype(dtype))


def _likelihood(probs: Array, positive: Array) -> Array:
    p = probs.astype(dtypes.accumulator(probs.dtype))
    return jnp.where(positive, p, 1 - p)


@jax.custom_jvp
def _from_flags(probs: Array, positive: Array) -> Array:
    def loss(p: Array, positive: Array) -> Array:
        # Add back the rounding error of `1 - p`, for the accuracy of log1p from one logarithm.
        likelihood = _likelihood(p, positive)
        error = jnp.where(positive, 0, p.astype(likelihood.dtype) - (1 - likelihood))
        return error - jnp.log(likelihood)

    return rowwise.total(loss, probs, positive)[..., 0]


@_from_flags.defjvp
def _from_flags_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    probs, positive = lax.optimization_barrier(primals)  # Or XLA would store the likelihoods.
    slope = jnp.where(positive, -1, 1) / _likelihood(probs, positive)
    return _from_flags(*primals), jnp.sum(slope * tangents[0].astype(slope.dtype), -1)
