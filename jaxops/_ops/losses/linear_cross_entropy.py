"""An output layer and its cross entropy, computed tile by tile.

The forward pass keeps a few numbers for each row, and the backward pass computes the logits again.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, ids
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import record_no_kernel
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.target import find_target
from jaxops._ops.dense.tiles import Axis, Block, Placement
from jaxops._ops.losses import cross_entropy

_MOST_ROWS = 2048


class _Layer(NamedTuple):
    x: Array  # [*batch, D], or [rows, D] inside the loops.
    kernel: Array
    bias: Array | None


class _Loops(NamedTuple):
    rows: Axis
    classes: Axis
    precision: lax.Precision | None


class _Allowed(NamedTuple):
    """A row's logits that are above -inf."""

    number: Array
    scaled_sum: Array  # Over the number of classes, so that it cannot overflow.


class _RowSums(NamedTuple):
    """What the loss needs to know of a row's logits so far."""

    shift: Array  # The largest, or the lowest finite number.
    total: Array  # Of exp(logit - shift).
    chosen: Array  # The label's logit.
    allowed: _Allowed | None  # Only for smoothing.


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    precision: check.PrecisionLike = None,
) -> Array:
    """`cross_entropy_with_logits(x @ kernel + bias, labels)`, without holding all the logits.

    That holds for the gradients too, but not for forward mode or higher derivatives. If `kernel` is
    sharded by classes, each device computes the logits of its own classes.

    Args:
        x: Features `[*batch, D]`.
        kernel: Weights `[D, V]`. For tied weights, pass the transpose of the table.
        labels: Integers `[*batch]` below V. A negative label is padding: no loss and no gradient.
        bias: `[V]`, or None. To rule a class out, give it -inf.
        label_smoothing: As in `cross_entropy_with_logits`.
        precision: The precision of the products, as a `lax.Precision` or its name.

    Returns:
        Losses `[*batch]`.

    >>> losses = jaxops.linear_cross_entropy(jnp.ones((2, 3)), jnp.ones((3, 4)), [1, -1])
    >>> [round(loss, 3) for loss in losses.tolist()]
    [1.386, 0.0]
    """
    x, kernel = check.ranked("x", x, ("*batch", "D")), check.ranked("kernel", kernel, ("D", "V"))
    classes = kernel.shape[1]
    kernel = check.shaped("kernel", kernel, (x.shape[-1], classes), "[D, V], to match x")
    check.within_int32("the number of classes in kernel", classes)
    if bias is not None:
        bias = check.shaped("bias", bias, (classes,), "[V], to match kernel")
    labels = ids.checked("labels", labels, classes)
    labels = check.shaped("labels", labels, x.shape[:-1], "one for each row of x")
    layer, smoothing = _Layer(x, kernel, bias), cross_entropy.check_smoothing(label_smoothing)
    placement = Placement.of(x, kernel, 1, find_target((layer, labels)))
    return _linear_cross_entropy(layer, labels, smoothing, check.precision(precision), placement)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _linear_cross_entropy(
    layer: _Layer,
    labels: Array,
    smoothing: ArrayLike | None,
    precision: lax.Precision | None,
    placement: Placement,
) -> Array:
    x, kernel, bias = layer
    factor = jnp.result_type(x, kernel, float)
    dtype, classes = jnp.result_type(*jax.tree.leaves(layer), float), kernel.shape[1]
    wide, labels = dtypes.accumulator(dtype), ids.reported("labels", labels, classes)
    x, labels = cross_entropy.shard_alike_rows(record_no_kernel("linear_cross_entropy", x), labels)

    def run(x: Array, kernel: Array, bias: Array | None, labels: Array, smoothing: Array) -> Array:
        args = x.astype(factor), kernel, bias, labels, smoothing
        losses = functools.partial(_losses, precision=precision, placement=placement)
        return call_with_batch_axes(losses, args, (0, None, None, 0, None), (0,))[0]

    bias = None if bias is None else bias.astype(wide)
    args = x, kernel, bias, labels, cross_entropy.smoothing_as(wide, smoothing)
    rows = PartitionSpec(*sharding.explicit_spec(labels))
    losses = sharding.auto_sharded(run, rows)(*sharding.vary_alike(args))
    return cross_entropy.mask_invalid_labels(losses, labels, classes).astype(dtype)


def _losses(
    x: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    smoothing: Array | None,
    *,
    precision: lax.Precision | None,
    placement: Placement,
) -> list[Array]:
    def at_once(layer: _Layer, labels: Array, smoothing: Array | None) -> Array:
        logits = _logits(layer._replace(x=_unpadded(layer.x, labels)), precision)
        return cross_entropy.from_logits(logits, labels, smoothing)

    rows, (depth, classes) = math.prod(labels.shape), kernel.shape
    if not (axes := placement.cut(rows, depth, classes, _MOST_ROWS)):
        return [at_once(_Layer(x, kernel, bias), labels, smoothing)]
    tiled = with_reference(functools.partial(_tiled, _Loops(axes[0], axes[1], precision)), at_once)
    x, flat_labels = (placement.flatten(a, labels.ndim) for a in (x, labels))
    return [tiled(_Layer(x, kernel, bias), flat_labels, smoothing).reshape(labels.shape)]


def _unpadded(x: Array, labels: Array) -> Array:
    """NaN in a row of padding would reach the kernel's gradient."""
    return jnp.where(labels[..., None] < 0, 0, x)


def _logits(layer: _Layer, precision: lax.Precision | None) -> Array:
    logits = _dot(layer.x, layer.kernel, precision)
    return logits if layer.bias is None else logits + lax.broadcast_to_rank(layer.bias, logits.ndim)


def _dot(a: Array, b: Array, precision: lax.Precision | None) -> Array:
    wide = dtypes.accumulator(a.dtype)
    return jnp.dot(a, b.astype(a.dtype), precision=precision, preferred_element_type=wide)


def _with_classes(layer: _Layer, block: Block) -> _Layer:
    return layer._replace(
        kernel=block.take(layer.kernel, 1), bias=jax.tree.map(block.take, layer.bias)
    )


def _places(labels: Array, columns: Block, classes: int) -> Array:
    """[rows, shards]: each label's position, counted from the start of each range of the block."""
    return labels[:, None] - columns.firsts(classes)[None]


def _forward(
    loops: _Loops, layer: _Layer, labels: Array, smoothing: Array | None
) -> tuple[Array, tuple]:
    classes = layer.kernel.shape[1]

    def add_classes(sums: _RowSums, columns: Block) -> _RowSums:
        narrow = _with_classes(layer, columns)

        def add_tile(sums: _RowSums, rows: Block) -> _RowSums:
            x = _unpadded(rows.take(layer.x), rows.take(labels))
            logits = _logits(narrow._replace(x=x), loops.precision)
            places = _places(rows.take(labels), columns, classes)
            new = _add_logits(jax.tree.map(rows.take, sums), logits, places, classes)
            return jax.tree.map(rows.put, sums, new)

        return loops.rows.fold(add_tile, sums)

    zero = jnp.zeros_like(labels, jax.eval_shape(lambda: _logits(layer, None)).dtype)
    allowed = None if smoothing is None else _Allowed(zero, zero)
    sums = _RowSums(zero + jnp.finfo(zero.dtype).min, zero, zero, allowed)
    sums = loops.classes.fold(add_classes, sums)
    losses = sums.shift - sums.chosen + jnp.log(sums.total)
    if smoothing is not None:
        losses += smoothing * _penalty(sums, classes)
    return losses, (layer, labels, smoothing, sums)


def _add_logits(sums: _RowSums, logits: Array, places: Array, classes: int) -> _RowSums:
    shift = jnp.maximum(sums.shift, logits.max(1))
    total = sums.total * jnp.exp(sums.shift - shift) + jnp.exp(logits - shift[:, None]).sum(1)
    chosen = cross_entropy.at_labels(logits.reshape(*places.shape, -1), places, 0).sum(1)
    allowed, is_allowed = sums.allowed, logits > -np.inf
    if allowed:
        scaled_sum = allowed.scaled_sum + jnp.where(is_allowed, logits / classes, 0).sum(1)
        allowed = _Allowed(allowed.number + is_allowed.sum(1, dtype=logits.dtype), scaled_sum)
    return _RowSums(shift, total, sums.chosen + chosen, allowed)


def _penalty(sums: _RowSums, classes: int) -> Array:
    """What full smoothing adds to the loss. An infinite loss stays so."""
    assert sums.allowed
    mean = sums.allowed.scaled_sum * (classes / jnp.maximum(sums.allowed.number, 1))
    penalty = sums.chosen - mean
    return jnp.where(penalty > -np.inf, penalty, 0)


def _backward(loops: _Loops, saved: tuple, d_losses: Array) -> tuple[_Layer, None, Array | None]:
    layer, labels, smoothing, sums = saved
    classes, wide = layer.kernel.shape[1], d_losses.dtype

    def d_logits(logits: Array, rows: Block, columns: Block) -> Array:
        row, d = jax.tree.map(lambda a: rows.take(a)[:, None], (sums, d_losses))
        places = _places(rows.take(labels), columns, classes)
        is_label = jax.nn.one_hot(places, columns.length, dtype=bool).reshape(logits.shape)
        total = jnp.where(d == 0, 1, row.total)  # Padding may have every class ruled out.
        slope = jnp.exp(logits - row.shift) * (d / total)
        if smoothing is None:
            return slope - jnp.where(is_label, d, 0)
        on_each = jnp.where(logits > -np.inf, d * smoothing / row.allowed.number, 0)
        return slope - jnp.where(is_label, d * (1 - smoothing), 0) - on_each

    def add_classes(grads: _Layer, columns: Block) -> _Layer:
        narrow = _with_classes(layer, columns)

        def add_tile(grads: _Layer, rows: Block) -> _Layer:
            x = _unpadded(rows.take(layer.x), rows.take(labels))
            d = d_logits(_logits(narrow._replace(x=x), loops.precision), rows, columns)
            d_x = _dot(d.astype(x.dtype), narrow.kernel.T, loops.precision)
            return _Layer(
                rows.put(grads.x, rows.take(grads.x) + d_x),
                grads.kernel + _dot(x.T, d.astype(x.dtype), loops.precision),
                None if grads.bias is None else grads.bias + d.sum(0),
            )

        zeros = jax.tree.map(lambda a: jnp.zeros_like(a, wide), narrow)
        own = loops.rows.fold(add_tile, zeros._replace(x=grads.x))
        d_bias = jax.tree.map(columns.put, grads.bias, own.bias)
        return _Layer(own.x, columns.put(grads.kernel, own.kernel, 1), d_bias)

    zeros = jax.tree.map(jnp.zeros_like, layer)
    grads = loops.classes.fold(add_classes, zeros._replace(x=zeros.x.astype(wide)))
    d_smoothing = None if smoothing is None else jnp.sum(d_losses * _penalty(sums, classes))
    return grads._replace(x=grads.x.astype(layer.x.dtype)), None, d_smoothing


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(loops: _Loops, layer: _Layer, labels: Array, smoothing: Array | None) -> Array:
    return _forward(loops, layer, labels, smoothing)[0]


_tiled.defvjp(_forward, _backward)
