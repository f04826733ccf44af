"""The k largest or smallest entries along an axis, and whether a label is among them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import min_dim
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, ids
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch import plan as planning
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import Implementation, record_no_kernel
from jaxops._dispatch.derivatives import differentiate_as
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.sharding import MeshAxes
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.reduce import rowwise
from jaxops._ops.top_k import xla
from jaxops._ops.top_k.order import order_keys, widened
from jaxops._ops.top_k.xla import take


def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """The `k` largest entries along `axis`, largest first, and their indices.

    The order is that of `lax.top_k`: -NaN < -inf < -0.0 < 0.0 < inf < NaN, and a tie goes to the
    lower index. Gradients flow to the selected entries.

    Args:
        x: Booleans, integers or floats, with at least one axis.
        k: From 0 to the length of `axis`.
        axis: The axis to select along.
        largest: False gives the smallest entries, smallest first. Ties still go to the lower index.
        implementation: "xla", "simd" (CPU), "pallas" (GPU), "interpret", or None for the fastest.

    Returns:
        The values and their int32 indices, both shaped like `x` with `k` along `axis`.

    >>> values, indices = jaxops.top_k(jnp.array([1.0, 7.0, 3.0, 7.0]), 3)
    >>> values.tolist(), indices.tolist()
    ([7.0, 7.0, 3.0], [1, 3, 2])
    """
    check.implementation(implementation, Implementation)
    x = check.array("x", x)
    axis = check.axis("axis", axis, x)
    return _top_k(
        x,
        k=_checked_k(k, x.shape[axis], f"the length of axis {axis} of x"),
        axis=axis,
        largest=check.boolean("largest", largest),
        implementation=implementation,
        target=find_target(x),
    )


def classification_error(scores: ArrayLike, labels: ArrayLike, k: int = 1) -> Array:
    """0 where the label is among the indices of `top_k(scores, k)`, and 1 elsewhere.

    Args:
        scores: [*batch, classes].
        labels: [*batch] integers. A negative one is padding and gives 0; one past the end, NaN.
        k: From 0 to the number of classes.

    Returns:
        [*batch] in float32, or in float64 for scores of that type.

    >>> scores = jnp.array([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]])
    >>> jaxops.classification_error(scores, [2, 2], k=2).tolist()
    [0.0, 1.0]
    """
    scores = check.ranked("scores", scores, ("*batch", "classes"))
    k = _checked_k(k, scores.shape[-1], "the number of classes in scores")
    labels = ids.checked("labels", labels, scores.shape[-1])
    labels = check.shaped("labels", labels, scores.shape[:-1], "scores without its last axis")
    return _classification_error(scores, labels, k=k)


def _checked_k(k: int, width: int, meaning: str) -> int:
    k = check.integer("k", k, at_least=0)
    check.within_int32(meaning, width)
    if not jax.export.is_symbolic_dim(width) and k > width:
        raise ValueError(f"k must be at most {width} ({meaning}), got {k}")
    return k


@functools.partial(jax.jit, static_argnames="k")
def _classification_error(scores: Array, labels: Array, *, k: int) -> Array:
    classes = scores.shape[-1]
    scores = lax.stop_gradient(record_no_kernel("classification_error", scores))
    labels = ids.reported("labels", labels, classes)
    mesh = jax.typeof(scores).sharding.mesh
    if not sharding.can_split(mesh):
        scores = _with_whole_rows(scores)
    rows = PartitionSpec(*sharding.split_batch(mesh, scores, range(labels.ndim)))
    place = sharding.partitioned_by_xla(_place, mesh, rows)  # The classes may be sharded.
    wrong = place(scores, jnp.clip(labels, 0, classes - 1)) >= k if k else True
    dtype = jnp.float64 if scores.dtype == jnp.float64 else jnp.float32
    return jnp.where(labels < classes, (wrong & (labels >= 0)).astype(dtype), jnp.nan)


def _place(scores: Array, labels: Array) -> Array:
    """How many classes rank before each label's."""
    label = labels[..., None]
    own = order_keys(take(scores, label))
    columns = lax.broadcasted_iota(jnp.int32, (1,) * labels.ndim + scores.shape[-1:], labels.ndim)

    def counts(scores: Array, columns: Array) -> tuple[Array, Array]:
        keys = order_keys(scores)
        higher, tied = keys > own, (keys == own) & (columns < label)
        return higher.astype(jnp.int32), tied.astype(jnp.int32)

    if rowwise.is_short(scores):
        return rowwise.total(lambda *column: jnp.add(*counts(*column)), scores, columns)[..., 0]
    # On a CPU, XLA stores the input of a single sum, but not that of two taken together.
    add = functools.partial(jax.tree.map, jnp.add)
    return jnp.add(*lax.reduce(counts(scores, columns), (np.int32(0),) * 2, add, (labels.ndim,)))


@functools.partial(jax.jit, static_argnames=("k", "axis", "largest", "implementation", "target"))
def _top_k(
    x: Array,
    *,
    k: int,
    axis: int,
    largest: bool,
    implementation: Implementation | None,
    target: Target,
) -> tuple[Array, Array]:
    x, mesh = jnp.moveaxis(x, axis, -1), target.mesh
    if not sharding.can_split(mesh):
        x = _with_whole_rows(x)
    split = partitioning.typed_split(mesh, (x, (*partitioning.batch_names(x.ndim - 1), "width")))
    split = partitioning.usable(split, mesh, interpreted=implementation == "interpret")
    select = functools.partial(
        _choose_and_select,
        k=k,
        largest=largest,
        implementation=implementation,
        target=target,
        split=split,
    )

    def run(x: Array) -> tuple[Array, Array]:
        args = (widened(lax.stop_gradient(x)),)
        values, indices = call_with_batch_axes(select, args, (0,), (0, 0))
        if values.dtype != x.dtype or jax.typeof(x).weak_type:
            values = take(x, indices)
        elif jnp.issubdtype(x.dtype, jnp.floating):
            values = differentiate_as(take, (x, indices), value=values)
        return values, indices

    rows = PartitionSpec(*sharding.typed_axes(x)[:-1])
    values, indices = sharding.partitioned_by_xla(run, mesh, (rows, rows))(x)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


def _with_whole_rows(x: Array) -> Array:
    """`x`, with its last axis gathered if an explicit mesh axis splits it."""
    layout = jax.typeof(x).sharding
    *batch, last = layout.spec
    return x if last is None else jax.reshard(x, layout.update(spec=PartitionSpec(*batch)))


def _choose_and_select(
    x: Array,
    *,
    k: int,
    largest: bool,
    implementation: Implementation | None,
    target: Target,
    split: partitioning.Split | None,
) -> tuple[Array, Array]:
    target = target._replace(mesh=find_target(x).mesh)  # Its explicit axes are now automatic.
    batch = partitioning.batch_names(x.ndim - 1)
    dtype, mesh, names = x.dtype, target.mesh, (*batch, "width")

    def plan_for(shape: Sequence[int]) -> Plan:
        count = min_dim(k, shape[-1])
        problem = {"dtype": dtype, "rows": math.prod(shape[:-1]), "width": shape[-1], "k": count}
        cpu = Offer("top_k", {"dtype": dtype})
        gpu = Offer("top_k", problem, rule=Rule(streamed=("rows", "width")))
        return planning.plan("top_k", implementation, target, (*shape, k), cpu=cpu, gpu=gpu)

    def on_one_device(axes: Mapping[str, MeshAxes], x: Array) -> tuple[Array, Array]:
        plan = plan_for(x.shape)
        static = {"k": min_dim(k, x.shape[-1]) if axes["width"] else k, "largest": largest}
        select = plain = functools.partial(xla.select, **static, platform=target.platform)
        if plan.kernel:
            select = plan.guard(functools.partial(plan.kernel, **static), plain)
        values, indices = select(x)
        if axes["width"]:
            return _best_of_all_devices(x, indices, axes["width"], functools.partial(plain, k=k))
        return values, indices

    # Where only XLA will know the split, `explain` speaks for a split of the rows.
    expected = sharding.split_batch(mesh, x, range(len(batch))) if split is None else ()
    axes = dict(zip(batch, expected, strict=False) if split is None else split)
    counts = (sharding.count_shards(mesh, axes.get(name, ())) for name in names)
    x = plan_for([size // count for size, count in zip(x.shape, counts, strict=True)]).recorded(x)
    like = tuple(jax.ShapeDtypeStruct((*x.shape[:-1], k), t) for t in (dtype, jnp.int32))
    signature = partitioning.Signature((names,), ((*batch, "k"),) * 2, names, like)
    values, indices = partitioning.on_pieces(on_one_device, signature, mesh, split, x)
    return values, indices


def _best_of_all_devices(
    x: Array, indices: Array, axes: MeshAxes, select: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """`x` is one device's part of the rows, and `indices` its best entries.

    The devices' candidates are joined in order, so a tie still goes to the lower index.
    """
    bits = x.view(f"uint{8 * x.itemsize}")  # XLA may widen a narrow float, and alter a NaN.
    candidates = take(bits, indices), indices + lax.axis_index(axes) * x.shape[-1]
    bits, indices = lax.all_gather(candidates, axes, axis=x.ndim - 1, tiled=True)
    _, places = select(order_keys(bits.view(x.dtype)))
    return take(bits, places).view(x.dtype), take(indices, places)
