"""Fit a reduction along any axes, on any mesh, to a kernel that reduces one run of axes."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.guard import guarded
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target, find_mesh

Axes = tuple[int, ...]
Reduction = Callable[[Array, Axes], Array]

_WORTH_A_LAUNCH = 2**20  # Elements.
_MARGIN = 1.5  # A narrower win would not pay for XLA's fusion with whatever computes the input.


def gpu_offer(op: str, target: Target, x: Array, axes: Axes) -> Offer | None:
    """The problem is the kernel's first pass, which reads all of one device's shard."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return None
    mesh = target.mesh
    shape = sharding.local_shape(mesh, x.shape, sharding.batch_spec(mesh, x, range(x.ndim)))
    first = _longest_first(shape, axes)[0] if axes else range(0)
    sizes = {
        "outer": math.prod(shape[: first.start]),
        "length": math.prod(shape[first.start : first.stop]),
        "inner": math.prod(shape[first.stop :]),
    }
    xla_wins = None
    if op == "aggregate":
        xla_wins = "XLA reduces the values without storing them"
    elif sizes["length"] == 1 or math.prod(shape) < _WORTH_A_LAUNCH:
        xla_wins = "there is too little to reduce"
    elif sharding.count_shards(mesh, mesh.auto_axes) > 1:
        xla_wins = "only XLA knows how an automatic mesh axis shards the array"
    problem = {"dtype": x.dtype, **sizes}
    return Offer("reduce", problem, xla_wins, Rule(streamed=tuple(sizes), margin=_MARGIN))


def reduce(plan: Plan, kind: str, plain: Reduction, x: Array, axes: Axes) -> Array:
    """`plain(x, axes)` on the plan's kernel. It has no derivative."""
    from_end = [axis - x.ndim for axis in axes]

    def run(x: Array) -> tuple[Array]:
        """A vmap may have added axes in front, and they may be empty."""
        axes = tuple(axis + x.ndim for axis in from_end)
        if x.size == 0:
            return (plain(x, axes),)
        return ((_on_gpu if plan.is_pallas else _on_cpu)(plan, kind, plain, x, axes),)

    return call_with_batch_axes(run, (x,), (0,), (0,))[0]


def _on_cpu(plan: Plan, kind: str, plain: Reduction, x: Array, axes: Axes) -> Array:
    def kernel(x: Array) -> Array:
        assert plan.kernel
        for run in reversed(_adjacent_runs(axes)):
            x = plan.kernel(x, axes=run, largest=kind == "max")
        return x

    kept = [names for axis, names in enumerate(sharding.explicit_spec(x)) if axis not in axes]
    run = functools.partial(guarded, kernel, plan.guard(lambda x: plain(x, axes)))
    return sharding.auto_sharded(run, PartitionSpec(*kept))(x)


def _on_gpu(plan: Plan, kind: str, plain: Reduction, x: Array, axes: Axes) -> Array:
    """Each device reduces its shard. If a reduced axis is sharded, XLA combines the results."""
    mesh = find_mesh(x)
    spec = sharding.batch_spec(mesh, x, range(x.ndim))
    shape = sharding.local_shape(mesh, x.shape, spec)
    is_partial = any(shape[axis] != x.shape[axis] for axis in axes)
    result_type = np.float32 if is_partial else x.dtype

    def kernel(x: Array) -> Array:
        assert plan.kernel
        runs = _longest_first(x.shape, axes)
        for run in runs:
            dtype = result_type if run == runs[-1] else np.float32
            x = jnp.expand_dims(plan.kernel(x, axes=run, kind=kind, dtype=dtype), run)
        return x

    guard = plan.guard(lambda x: jnp.expand_dims(plain(x.astype(result_type), axes), axes))
    local = functools.partial(guarded, kernel, guard)
    result = sharding.per_device(local, (PartitionSpec(*spec),), PartitionSpec(*spec))(x)
    return plain(result, axes).astype(x.dtype) if is_partial else result.squeeze(axes)


def _adjacent_runs(axes: Axes) -> list[range]:
    starts = [axis for axis in axes if axis - 1 not in axes]
    stops = [axis + 1 for axis in axes if axis + 1 not in axes]
    return list(map(range, starts, stops))


def _longest_first(shape: Sequence[int], axes: Axes) -> list[range]:
    return sorted(_adjacent_runs(axes), key=lambda run: -math.prod(shape[run.start : run.stop]))
