"""The matrix functions in NumPy, written as their definitions read."""

import functools
import itertools

import numpy as np


def softmax(x, axis=-1, where=True):
    with np.errstate(invalid="ignore"):
        masked = np.where(where, x, -np.inf)
        weights = np.exp(masked - masked.max(axis, keepdims=True, initial=-np.inf))
        return np.where(where, weights / weights.sum(axis, keepdims=True), 0)


def sequence_softmax(x, offsets):
    y = np.zeros_like(x)
    for start, stop in itertools.pairwise(offsets):
        y[start:stop] = softmax(x[start:stop])
    return y


def sequence_softmax_gradient(x, offsets, grad):
    y, dx = sequence_softmax(x, offsets), np.zeros_like(x)
    for span in itertools.starmap(slice, itertools.pairwise(offsets)):
        dx[span] = y[span] * (grad[span] - y[span] @ grad[span])
    return dx


def cross_entropy(probs, labels):
    losses = np.zeros(labels.shape)
    for row in zip(*np.nonzero(labels >= 0), strict=True):
        losses[row] = -np.log(probs[row][labels[row]])
    return losses


def cross_entropy_with_logits(logits, labels, label_smoothing=0.0):
    probs, allowed = softmax(logits), logits != -np.inf
    losses = cross_entropy(probs, labels)
    if label_smoothing == 0:
        return losses
    uniform = -np.log(np.where(allowed, probs, 1)).sum(-1) / allowed.sum(-1)
    return (1 - label_smoothing) * losses + label_smoothing * np.where(labels < 0, 0, uniform)


def multi_label_cross_entropy(probs, labels):
    return -np.log(np.where(labels, probs, 1 - probs)).sum(-1)


def _by_column(values, x):
    return values[np.arange(x.shape[-1]) // (x.shape[-1] // len(values))]


def prelu(x, slope):
    return np.where(x > 0, x, _by_column(slope, x) * x)


def add_shared_bias(x, bias, scale=1.0):
    return x + scale * _by_column(bias, x)


def cosine_similarity(a, b, scale=1.0):
    return scale * (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def batch_transpose(x):
    return np.swapaxes(x, -1, -2)


@functools.cache
def _patch_entries(shape, window, strides, padding):
    """The shape of one volume's patches, and each (row, column) with the place that it copies."""
    channels, *sizes = shape[-4:]
    stops = (np.add(sizes, np.multiply(2, padding)) - window) // strides + 1
    rows, columns = list(np.ndindex(channels, *window)), list(np.ndindex(*stops))
    entries = []
    for (row, (channel, *tap)), (column, stop) in itertools.product(
        *map(enumerate, (rows, columns))
    ):
        place = np.multiply(stop, strides) - padding + tap
        if np.all((place >= 0) & (place < sizes)):
            entries.append((row, column, channel, *place))
    row, column, *place = np.array(entries, int).reshape(-1, 6).T
    return (len(rows), len(columns)), (..., row, column), (..., *place)


def vol2col(x, window, strides=1, padding=0):
    shape, entries, places = _patch_entries(x.shape[-4:], window, strides, padding)
    cols = np.zeros(x.shape[:-4] + shape, x.dtype)
    cols[entries] = x[places]
    return cols


def col2vol(cols, shape, window, strides=1, padding=0):
    _, entries, places = _patch_entries(shape, window, strides, padding)
    x = np.zeros(cols.shape[:-2] + shape, cols.dtype)
    np.add.at(x, places, cols[entries])
    return x
