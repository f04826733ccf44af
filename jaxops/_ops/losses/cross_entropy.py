"""Cross entropies with one label for each row. Each gives a loss for each row, with no epsilon."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, ids, indexing
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.derivatives import recomputed, unchecked
from jaxops._dispatch.sharding import shard_alike, vary_alike
from jaxops._ops.reduce import rowwise


def cross_entropy(probs: ArrayLike, labels: ArrayLike) -> Array:
    """`-log(probs[..., label])`. A probability of 0 gives an infinite loss.

    Args:
        probs: Probabilities `[*batch, C]`.
        labels: Integers `[*batch]` below C. A negative label is padding: no loss and no gradient.

    Returns:
        Losses `[*batch]`.

    >>> losses = jaxops.cross_entropy(jnp.array([[0.5, 0.5], [0.9, 0.1]]), [1, -1])
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 0.0]
    """
    return _cross_entropy(*_scores_and_labels("probs", probs, labels))


def cross_entropy_with_logits(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: ArrayLike = 0.0
) -> Array:
    """`-log(softmax(logits)[..., label])`, computed stably and with no copy of the logits.

    Args:
        logits: `[*batch, C]`. To rule a class out, give it -inf.
        labels: Integers `[*batch]` below C. A negative label is padding: no loss and no gradient.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the
            classes that are not ruled out, the label included. It may be traced.

    Returns:
        Losses `[*batch]`.

    >>> losses = jaxops.cross_entropy_with_logits(jnp.array([[7.0, 7.0, -jnp.inf]] * 2), [1, -1])
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 0.0]
    """
    logits, labels = _scores_and_labels("logits", logits, labels)
    return _cross_entropy_with_logits(logits, labels, check_smoothing(label_smoothing))


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    scores = check.ranked(name, scores, ("*batch", "C"))
    check.within_int32(f"the number of classes in {name}", scores.shape[-1])
    labels = ids.checked("labels", labels, scores.shape[-1])
    return scores, check.shaped("labels", labels, scores.shape[:-1], f"one for each row of {name}")


def check_smoothing(value: ArrayLike) -> ArrayLike | None:
    """None for a known 0, which needs no sums."""
    if not isinstance(value, int | float):
        check.shaped("label_smoothing", value, (), "a scalar")
    if isinstance(value, Tracer):
        return value
    if not 0 <= (share := np.asarray(value).item()) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {share}")
    return float(share) or None


def smoothing_as(dtype: np.dtype, smoothing: ArrayLike | None) -> Array | None:
    """A traced value outside [0, 1] becomes NaN."""
    if smoothing is None:
        return None
    smoothing = jnp.asarray(smoothing, dtype)
    return indexing.spoil((smoothing < 0) | (smoothing > 1), smoothing)


def shard_alike_rows(scores: Array, labels: Array) -> list[Array]:
    return shard_alike((scores, range(labels.ndim)), (labels, range(labels.ndim)))


def at_labels(scores: Array, labels: Array, fill: float) -> Array:
    if scores.shape[-1] == 0:
        return jnp.full_like(labels, fill, scores.dtype)

    def take(index: Array, scores: Array) -> Array:
        return jnp.take_along_axis(scores, index[..., None], -1, mode="clip")[..., 0]

    index = jnp.clip(labels, 0, scores.shape[-1] - 1)
    return jnp.where(index == labels, unchecked(take)(index, scores), fill)


def mask_invalid_labels(losses: Array, labels: Array, classes: int) -> Array:
    return jnp.where(labels < 0, 0, indexing.replace_bad(labels >= classes, losses))


@jax.jit
def _cross_entropy(probs: Array, labels: Array) -> Array:
    dtype, classes = jnp.result_type(probs, float), probs.shape[-1]
    probs = record_no_kernel("cross_entropy", probs).astype(dtype)
    probs, labels = shard_alike_rows(probs, ids.reported("labels", labels, classes))
    losses = -jnp.log(at_labels(probs, labels, 1).astype(dtypes.accumulator(dtype)))
    return mask_invalid_labels(losses, labels, classes).astype(dtype)


@jax.jit
def _cross_entropy_with_logits(logits: Array, labels: Array, smoothing: ArrayLike | None) -> Array:
    dtype, classes = jnp.result_type(logits, float), logits.shape[-1]
    logits = record_no_kernel("cross_entropy_with_logits", logits).astype(dtype)
    logits, labels = shard_alike_rows(logits, ids.reported("labels", labels, classes))
    smoothing = smoothing_as(dtypes.accumulator(dtype), smoothing)
    losses = from_logits(*vary_alike((logits, labels, smoothing)))
    return mask_invalid_labels(losses, labels, classes).astype(dtype)


def _shift_and_total(logits: Array) -> tuple[Array, Array]:
    """XLA fuses the widening of 16-bit logits only if it has one user, so others need a barrier."""
    wide = dtypes.accumulator(logits.dtype)
    shift = rowwise.largest(jnp.positive, logits).astype(wide)
    return shift, rowwise.total(lambda x: jnp.exp(x.astype(wide) - shift), logits)


def _gap(logits: Array, labels: Array, shift: Array) -> Array:
    """How far the label's logit lies below the largest."""
    chosen = at_labels(lax.optimization_barrier(logits), labels, 0)
    return shift - chosen.astype(shift.dtype)[..., None]


@jax.custom_jvp
def _mean_gap(logits: Array, shift: Array) -> tuple[Array, Array]:
    """The mean of `shift - logits` over the classes that are not ruled out, and their number."""
    allowed, width = logits > -np.inf, jnp.maximum(logits.shape[-1], 1).astype(shift.dtype)
    gaps = jnp.where(allowed, shift - logits.astype(shift.dtype), 0) / width  # Cannot overflow.
    # XLA would store the operands of two separate sums, but fuses those of a joint one.
    total, count = lax.reduce(
        (gaps, allowed.astype(jnp.int32)),
        (np.zeros((), shift.dtype), np.int32(0)),
        lambda x, y: (x[0] + y[0], x[1] + y[1]),
        [logits.ndim - 1],
    )
    count = jnp.maximum(count, 1).astype(shift.dtype)[..., None]
    return total[..., None] * (width / count), count


@_mean_gap.defjvp
def _mean_gap_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    mean, count = _mean_gap(*primals)
    d_gaps = jnp.where(primals[0] > -np.inf, tangents[1] - tangents[0].astype(mean.dtype), 0)
    return (mean, count), (jnp.sum(d_gaps, -1, keepdims=True) / count, jnp.zeros_like(count))


def _penalty_and_count(logits: Array, shift: Array, gap: Array) -> tuple[Array, Array]:
    """What full smoothing adds to the loss, and the number of classes that it spreads over."""
    logits, shift = lax.optimization_barrier((logits, shift))
    # A joint sum drifts on long rows, so a second one measures its error.
    centre = lax.stop_gradient(shift - _mean_gap(logits, shift)[0])
    error, count = _mean_gap(logits, centre)
    penalty = (shift - centre) + error - gap
    return jnp.where(penalty > -np.inf, penalty, 0), count  # An infinite loss stays so.


def _stores_exp(logits: Array) -> bool:
    """Whether to keep exp(logits) for the gradient, which then reuses its buffer.

    float32 does not fit a 16-bit buffer, but XLA stores the exponentials of short rows in any case.
    """
    return logits.dtype == dtypes.accumulator(logits.dtype) or rowwise.is_short(logits)


@jax.custom_jvp
def from_logits(logits: Array, labels: Array, smoothing: Array | None) -> Array:
    shift, total = _shift_and_total(logits)
    gap = _gap(logits, labels, shift)
    if smoothing is not None:
        gap += smoothing * _penalty_and_count(logits, shift, gap)[0]
    return (gap + jnp.log(total))[..., 0]


@from_logits.defjvp
def _from_logits_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    logits, labels, smoothing = primals
    shift, total = _shift_and_total(logits)
    if _stores_exp(logits):
        total = rowwise.total(jnp.positive, jnp.exp(logits.astype(shift.dtype) - shift))
    gap = _gap(logits, labels, shift)

    def along_logits(on_label: ArrayLike, on_each: Array | None) -> Array:
        saved = logits, labels, shift, total, on_label, on_each  # The logits, not their softmax.
        return recomputed(_loss_tangent, saved, tangents[0])

    if smoothing is None:
        return (gap + jnp.log(total))[..., 0], along_logits(np.ones((), gap.dtype), None)
    penalty, count = _penalty_and_count(logits, shift, gap)
    tangent = along_logits(1 - smoothing, smoothing / count) + tangents[2] * penalty[..., 0]
    return (gap + smoothing * penalty + jnp.log(total))[..., 0], tangent


def _loss_tangent(saved: tuple, tangent: Array) -> Array:
    """`(softmax - target) . tangent`. The target is `on_each`, plus `on_label` at the label."""
    logits, labels, shift, total, on_label, on_each = saved
    if not _stores_exp(logits):
        logits, shift = lax.optimization_barrier((logits, shift))  # Forces a recompute.
    labels, classes = labels[..., None], logits.shape[-1]
    is_real = (labels >= 0) & (labels < classes)
    # A row of padding may hold NaN. Masking each value vectorises, and masking the row does not.
    weights = jnp.exp(logits.astype(shift.dtype) - shift)
    weights = jnp.where(weights < np.inf, weights, 0)
    chosen = labels == lax.broadcast_to_rank(jnp.arange(classes, dtype=jnp.int32), labels.ndim)
    slope = weights * jnp.where(is_real, 1 / total, 0) - jnp.where(chosen, on_label, 0)
    if on_each is not None:
        slope -= jnp.where(logits > -np.inf, jnp.where(is_real, on_each, 0), 0)
    tangent = tangent.astype(shift.dtype)
    if logits.dtype == shift.dtype:
        # XLA never repeats a division, and LLVM removes this one. Without it XLA computes the
        # gradient anew for each matrix product that reads it, and keeps exp(logits) to do so.
        tangent /= (chosen | ~chosen).astype(shift.dtype)
    return jnp.sum(slope * tangent, -1)
