"""Fit a reduction along any axes, on any mesh, to the GPU kernel."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target, find_target

Axes = tuple[int, ...]

_WORTH_A_LAUNCH = 2**20  # Elements.
_MARGIN = 1.5  # A narrower win would not pay for XLA's fusion with whatever computes the input.


def offer(op: str, target: Target, x: Array, axes: Axes) -> Offer | None:
    """The kernel's first pass on each device, which reads all of `x`."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return None
    mesh = target.mesh
    shape = [
        size // sharding.count_shards(mesh, names)
        for size, names in zip(x.shape, _split(x, mesh), strict=True)
    ]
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
        xla_wins = "only XLA knows how an automatic mesh axis splits the array"
    problem = {"dtype": x.dtype, **sizes}
    return Offer("reduce", problem, xla_wins, Rule(streamed=tuple(sizes), margin=_MARGIN))


def reduce(x: Array, kind: str, axes: Axes, plan: Plan, plain: Callable[..., Array]) -> Array:
    """`plain(x, axes=axes)` by the plan's kernel. It has no derivative."""
    from_end = [axis - x.ndim for axis in axes]

    def run(x: Array) -> tuple[Array]:
        """`x` may have gained axes in front, from a vmap, and they may be empty."""
        axes = tuple(axis + x.ndim for axis in from_end)
        if x.size == 0:
            return (plain(x, axes=axes),)
        fast = functools.partial(_over_devices, kind=kind, axes=axes, plan=plan, plain=plain)
        return (plan.guard(fast, functools.partial(plain, axes=axes))(x),)

    return call_with_batch_axes(run, (lax.stop_gradient(x),), (0,), (0,))[0]


def adjacent_runs(axes: Axes) -> list[range]:
    """Ascending axes, grouped. A kernel takes one group at a time."""
    starts = [axis for axis in axes if axis - 1 not in axes]
    stops = [axis + 1 for axis in axes if axis + 1 not in axes]
    return list(map(range, starts, stops))


def _over_devices(
    x: Array, kind: str, axes: Axes, plan: Plan, plain: Callable[..., Array]
) -> Array:
    """Each device reduces what it holds. If the axes are split, XLA combines those results."""
    mesh = find_target(x).mesh
    split = _split(x, mesh)
    is_partial = sharding.count_shards(mesh, *(split[axis] for axis in axes)) > 1

    def local(x: Array) -> Array:
        assert plan.kernel
        runs = _longest_first(x.shape, axes)
        for run in runs:
            dtype = result_type if run == runs[-1] else np.float32
            x = jnp.expand_dims(plan.kernel(x, axes=run, kind=kind, dtype=dtype), run)
        return x

    result_type = np.float32 if is_partial else x.dtype
    if sharding.can_split(mesh):
        local = sharding.on_each_device(local, mesh, (jax.P(*split),), jax.P(*split))
    return plain(local(x), axes=axes).astype(x.dtype) if is_partial else local(x).squeeze(axes)


def _split(x: Array, mesh: jax.sharding.AbstractMesh) -> Sequence[sharding.MeshAxes]:
    return (
        sharding.split_batch(mesh, x, range(x.ndim)) if sharding.can_split(mesh) else [()] * x.ndim
    )


def _longest_first(shape: Sequence[int], axes: Axes) -> list[range]:
    return sorted(adjacent_runs(axes), key=lambda run: -math.prod(shape[run.start : run.stop]))
