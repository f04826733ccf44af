"""Cross entropies. Each gives one loss for each row, and has no epsilon."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, ids
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.sharding import shard_alike
from jaxops._ops.reduce import rowwise
from jaxops._ops.sparse.matrix import CSC, CSR


def cross_entropy(probs: ArrayLike, labels: ArrayLike) -> Array:
    """`-log(probs[..., label])`. A probability of 0 gives an infinite loss.

    Args:
        probs: Probabilities [*batch, C].
        labels: Integers [*batch] below C. A negative label is padding: no loss and no gradient.

    Returns:
        Losses [*batch].

    >>> losses = jaxops.cross_entropy(jnp.array([[0.5, 0.5], [0.9, 0.1]]), [1, -1])
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 0.0]
    """
    return _cross_entropy(*_scores_and_labels("probs", probs, labels))


def cross_entropy_with_logits(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-log(softmax(logits)[..., label])`, computed stably and with no copy of the logits.

    Args:
        logits: [*batch, C]. To rule a class out, give it -inf.
        labels: Integers [*batch] below C. A negative label is padding: no loss and no gradient.

    Returns:
        Losses [*batch].

    >>> losses = jaxops.cross_entropy_with_logits(jnp.array([[7.0, 7.0, -jnp.inf]] * 2), [1, -1])
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 0.0]
    """
    return _cross_entropy_with_logits(*_scores_and_labels("logits", logits, labels))


def multi_label_cross_entropy(probs: ArrayLike, labels: ArrayLike | CSR | CSC) -> Array:
    """The sum of `-log(p)` over a row's positive classes, and of `-log(1 - p)` over the rest.

    Args:
        probs: Probabilities [*batch, C].
        labels: Booleans [*batch, C], or a `CSR` or `CSC` matrix whose stored positions are the
            positive classes. Its values are ignored, and a repeated position counts once.

    Returns:
        Losses [*batch].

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


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    scores = check.ranked(name, scores, ("*batch", "C"))
    check.within_int32(f"the number of classes in {name}", scores.shape[-1])
    labels = ids.checked("labels", labels, scores.shape[-1])
    return scores, check.shaped("labels", labels, scores.shape[:-1], f"one a row of {name}")


def _shard_alike(scores: Array, labels: Array) -> list[Array]:
    return shard_alike((scores, range(labels.ndim)), (labels, range(labels.ndim)))


def _at_labels(scores: Array, labels: Array, fill: float) -> Array:
    if scores.shape[-1] == 0:
        return jnp.full_like(labels, fill, scores.dtype)
    index = ids.unwrapped(labels)[..., None]
    return jnp.take_along_axis(scores, index, -1, mode="fill", fill_value=fill)[..., 0]


def _mask_invalid_labels(losses: Array, labels: Array, classes: int) -> Array:
    return jnp.where(labels < 0, 0, jnp.where(labels < classes, losses, jnp.nan))


@jax.jit
def _cross_entropy(probs: Array, labels: Array) -> Array:
    dtype, classes = jnp.result_type(probs, float), probs.shape[-1]
    probs = record_no_kernel("cross_entropy", probs).astype(dtype)
    probs, labels = _shard_alike(probs, ids.reported("labels", labels, classes))
    losses = -jnp.log(_at_labels(probs, labels, 1).astype(dtypes.accumulator(dtype)))
    return _mask_invalid_labels(losses, labels, classes).astype(dtype)


@jax.jit
def _cross_entropy_with_logits(logits: Array, labels: Array) -> Array:
    dtype, classes = jnp.result_type(logits, float), logits.shape[-1]
    logits = record_no_kernel("cross_entropy_with_logits", logits).astype(dtype)
    logits, labels = _shard_alike(logits, ids.reported("labels", labels, classes))
    return _mask_invalid_labels(_from_logits(logits, labels), labels, classes).astype(dtype)


def _shift_and_total(logits: Array) -> tuple[Array, Array]:
    """XLA fuses the widening of 16-bit logits only if it has one user, so others need a barrier."""
    wide = dtypes.accumulator(logits.dtype)
    shift = rowwise.largest(jnp.positive, logits).astype(wide)
    return shift, rowwise.total(lambda x: jnp.exp(x.astype(wide) - shift), logits)


def _loss(logits: Array, labels: Array, shift: Array, total: Array) -> Array:
    chosen = _at_labels(lax.optimization_barrier(logits), labels, 0).astype(shift.dtype)
    return (shift[..., 0] - chosen) + jnp.log(total[..., 0])


@jax.custom_jvp
def _from_logits(logits: Array, labels: Array) -> Array:
    return _loss(logits, labels, *_shift_and_total(logits))


@_from_logits.defjvp
def _from_logits_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    logits, labels = primals
    shift, total = _shift_and_total(logits)
    if logits.dtype == shift.dtype:  # Store exp(logits) once. The gradient then reuses its buffer.
        total = rowwise.total(jnp.positive, jnp.exp(logits - shift))
    args = logits, labels, shift, total
    return _loss(*args), _loss_tangent(*args, tangents[0])


@functools.partial(jax.checkpoint, prevent_cse=False)  # Save the logits, not their softmax.
def _loss_tangent(
    logits: Array, labels: Array, shift: Array, total: Array, tangent: Array
) -> Array:
    if logits.dtype != shift.dtype:
        # XLA reuses the gradient's buffer for exp(logits). float32 does not fit a 16-bit buffer, so
        # force a recompute.
        logits, shift = lax.optimization_barrier((logits, shift))
    labels, classes = labels[..., None], logits.shape[-1]
    # A row of padding may hold NaN. Masking each value vectorises, and masking the row does not.
    weights = jnp.exp(logits.astype(shift.dtype) - shift)
    scale = jnp.where((labels >= 0) & (labels < classes), 1 / total, 0)
    probs = jnp.where(weights < np.inf, weights, 0) * scale
    chosen = labels == lax.broadcast_to_rank(jnp.arange(classes, dtype=jnp.int32), labels.ndim)
    return jnp.sum((probs - chosen.astype(probs.dtype)) * tangent.astype(shift.dtype), -1)


@jax.jit
def _multi_label(probs: Array, positive: Array | CSR | CSC) -> Array:
    if isinstance(positive, CSR | CSC):
        positive = dataclasses.replace(positive, data=None).todense() != 0
    dtype = jnp.result_type(probs, float)
    probs = record_no_kernel("multi_label_cross_entropy", probs).astype(dtype)
    return _from_flags(*_shard_alike(probs, positive)).astype(dtype)


def _likelihood(probs: Array, positive: Array) -> Array:
    p = probs.astype(dtypes.accumulator(probs.dtype))
    return jnp.where(positive, p, 1 - p)


@jax.custom_jvp
def _from_flags(probs: Array, positive: Array) -> Array:
    def loss(p: Array, positive: Array) -> Array:
        # Add back the rounding error of `1 - p`, for the accuracy of log1p from one logarithm.
        likelihood = _likelihood(p, positive)
        return jnp.where(positive, 0, p - (1 - likelihood)) - jnp.log(likelihood)

    return rowwise.total(loss, probs, positive)[..., 0]


@_from_flags.defjvp
def _from_flags_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    probs, positive = lax.optimization_barrier(primals)  # Or XLA would store the likelihoods.
    slope = jnp.where(positive, -1, 1) / _likelihood(probs, positive)
    return _from_flags(*primals), jnp.sum(slope * tangents[0].astype(slope.dtype), -1)
