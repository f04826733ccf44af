"""The k largest or smallest entries along an axis."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.derivatives import differentiate_as
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, choose
from jaxops._dispatch.sharding import MeshAxes
from jaxops._dispatch.target import Target, find_mesh, find_target
from jaxops._ops.top_k import xla
from jaxops._ops.top_k.order import order_keys, widened
from jaxops._ops.top_k.xla import take, take_differentiably


class _TopKOptions(NamedTuple):
    k: int
    largest: bool
    implementation: Implementation | None
    target: Target


def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """The `k` largest entries along `axis`, largest first, and their indices.

    The order is that of `lax.top_k`: `-NaN < -inf < -0.0 < 0.0 < inf < NaN`, and a tie goes to the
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
    k = check_k(k, x.shape[axis], f"the length of axis {axis} of x")
    options = _TopKOptions(k, check.boolean("largest", largest), implementation, find_target(x))
    return _top_k(x, axis, options)


def check_k(k: int, width: int, meaning: str) -> int:
    k = check.integer("k", k, at_least=0)
    check.within_int32(meaning, width)
    if not jax.export.is_symbolic_dim(width) and k > width:
        raise ValueError(f"k must be at most {width} ({meaning}), got {k}")
    return k


@functools.partial(jax.jit, static_argnums=(1, 2))
def _top_k(x: Array, axis: int, options: _TopKOptions) -> tuple[Array, Array]:
    x, mesh = jnp.moveaxis(x, axis, -1), options.target.mesh
    if not sharding.can_shard(mesh):
        x = replicate_last_axis(x)
    names = *partitioning.batch_names(x.ndim - 1), "width"
    partition = partitioning.explicit_partition(mesh, (x, names))
    interpreted = options.implementation == "interpret"
    partition = partitioning.usable(partition, mesh, interpreted=interpreted)
    select = functools.partial(_choose_and_select, options, partition)

    def run(x: Array) -> tuple[Array, Array]:
        args = (widened(lax.stop_gradient(x)),)
        values, indices = call_with_batch_axes(select, args, (0,), (0, 0))
        if values.dtype != x.dtype or jax.typeof(x).weak_type:
            values = take_differentiably(x, indices)
        elif jnp.issubdtype(x.dtype, jnp.floating):
            values = differentiate_as(take_differentiably, (x, indices), value=values)
        return values, indices

    rows = PartitionSpec(*sharding.explicit_spec(x)[:-1])
    values, indices = sharding.auto_sharded(run, (rows, rows))(x)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


def replicate_last_axis(x: Array) -> Array:
    """`x`, with its last axis gathered if it is explicitly sharded."""
    old = jax.typeof(x).sharding
    *batch, last = old.spec
    return x if last is None else jax.reshard(x, old.update(spec=PartitionSpec(*batch)))


def _choose_and_select(
    options: _TopKOptions, partition: partitioning.Partition | None, x: Array
) -> tuple[Array, Array]:
    k, largest, implementation, target = options
    target = target._replace(mesh=find_mesh(x))  # Its explicit axes are now automatic.
    batch = partitioning.batch_names(x.ndim - 1)
    names = *batch, "width"
    if partition is None:  # Only XLA will know the sharding. Plan for sharded rows.
        spec = sharding.batch_spec(target.mesh, x, range(x.ndim - 1))
    else:
        spec = [dict(partition).get(name, ()) for name in names]
    *rows, width = shape = sharding.local_shape(target.mesh, x.shape, spec)
    problem = {"dtype": x.dtype, "rows": math.prod(rows), "width": width, "k": min_dim(k, width)}
    cpu = Offer("top_k", {"dtype": x.dtype})
    gpu = Offer("top_k", problem, rule=Rule(streamed=("rows", "width")))
    plan = choose("top_k", implementation, target, (*shape, k), cpu=cpu, gpu=gpu)

    def on_one_device(axes: Mapping[str, MeshAxes], x: Array) -> tuple[Array, Array]:
        static = {"k": min_dim(k, x.shape[-1]) if axes["width"] else k, "largest": largest}
        plain = functools.partial(xla.select, **static, platform=target.platform)
        values, indices = plan.guarded(plain, **static)(x)
        if axes["width"]:
            return _best_of_all_devices(x, indices, axes["width"], functools.partial(plain, k=k))
        return values, indices

    like = tuple(jax.ShapeDtypeStruct((*x.shape[:-1], k), t) for t in (x.dtype, jnp.int32))
    signature = partitioning.Signature((names,), ((*batch, "k"),) * 2, names, like)
    values, indices = partitioning.on_shards(on_one_device, signature, partition, plan.recorded(x))
    return values, indices


def _best_of_all_devices(
    x: Array, indices: Array, axes: MeshAxes, select: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """`x` is one device's shard of the columns, and `indices` are that shard's best entries.

    The devices' candidates are joined in order, so a tie still goes to the lower index.
    """
    bits = x.view(f"uint{8 * x.itemsize}")  # XLA may widen a narrow float, and alter a NaN.
    candidates = take(bits, indices), indices + lax.axis_index(axes) * x.shape[-1]
    bits, indices = lax.all_gather(candidates, axes, axis=x.ndim - 1, tiled=True)
    _, places = select(order_keys(bits.view(x.dtype)))
    return take(bits, places).view(x.dtype), take(indices, places)
