"""Cross entropies. Each gives one loss a row, and has no epsilon."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops import checks, dtypes, ids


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


def multi_label_cross_entropy(probs: ArrayLike, labels: Any) -> Array:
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
    probs = checks.ranked("probs", probs, ("*batch", "C"))
    if dataclasses.is_dataclass(labels):
        labels = dataclasses.replace(labels, data=None).todense() != 0
    return _multi_label(probs, checks.flags("labels", labels, probs.shape, "that of probs"))


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    scores = checks.ranked(name, scores, ("*batch", "C"))
    checks.within_int32(f"the number of classes in {name}", scores.shape[-1])
    labels = ids.checked("labels", labels, scores.shape[-1])
    return scores, checks.shaped("labels", labels, scores.shape[:-1], f"one a row of {name}")


def _at_labels(scores: Array, labels: Array, fill: float) -> Array:
    if scores.shape[-1] == 0:
        return jnp.full_like(labels, fill, scores.dtype)
    index = ids.unwrapped(labels)[..., None]
    return jnp.take_along_axis(scores, index, -1, mode="fill", fill_value=fill)[..., 0]


def _by_label_rules(losses: Array, labels: Array, classes: int) -> Array:
    return jnp.where(labels < 0, 0, jnp.where(labels < classes, losses, jnp.nan))


@jax.jit
def _cross_entropy(probs: Array, labels: Array) -> Array:
    dtype, classes = jnp.result_type(probs, float), probs.shape[-1]
    probs = record_no_kernel("cross_entropy", probs).astype(dtype)
    labels = ids.reported("labels", labels, classes)
    losses = -jnp.log(_at_labels(probs, labels, 1).astype(dtypes.accumulator(dtype)))
    return _by_label_rules(losses, labels, classes).astype(dtype)


@jax.jit
def _cross_entropy_with_logits(logits: Array, labels: Array) -> Array:
    dtype, classes = jnp.result_type(logits, float), logits.shape[-1]
    logits = record_no_kernel("cross_entropy_with_logits", logits)
    labels = ids.reported("labels", labels, classes)
    real = (labels >= 0) & (labels < classes)
    x = jnp.where(real[..., None], logits.astype(dtypes.accumulator(dtype)), 0)
    x -= lax.stop_gradient(jnp.max(x, -1, keepdims=True, initial=-jnp.inf))
    losses = jnp.log(jnp.exp(x).sum(-1)) - _at_labels(x, labels, 0)
    return _by_label_rules(losses, labels, classes).astype(dtype)


@jax.jit
def _multi_label(probs: Array, positive: Array) -> Array:
    dtype = jnp.result_type(probs, float)
    p = record_no_kernel("multi_label_cross_entropy", probs).astype(dtypes.accumulator(dtype))
    logs = jnp.log(jnp.where(positive, p, 1)) + jnp.log1p(-jnp.where(positive, 0, p))
    return jnp.sum(-logs, -1).astype(dtype)
