"""Run a kernel on each device's own rows. Left alone, XLA would gather the whole batch first."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

PyTree = Any
MeshAxes = tuple[Hashable, ...]


def split_batch(mesh: AbstractMesh, x: Array, batch_axes: range) -> tuple[MeshAxes, ...]:
    """For each batch axis of `x`, the mesh axes to split it over.

    The type of `x` shows how explicit mesh axes split it, but hides the automatic ones. Each of
    those goes to the first batch axis that it divides.
    """
    spec = jax.typeof(x).sharding.spec
    split = [_as_tuple(spec[axis]) for axis in batch_axes]
    for name in mesh.auto_axes:
        for i, axis in enumerate(batch_axes):
            if x.shape[axis] % count_shards(mesh, (*split[i], name)) == 0:
                split[i] += (name,)
                break
    return tuple(split)


def count_shards(mesh: AbstractMesh, axes: MeshAxes) -> int:
    """Into how many pieces these mesh axes cut an array."""
    return math.prod(mesh.shape[name] for name in axes)


def on_each_device(
    function: Callable[..., PyTree], mesh: AbstractMesh, in_specs: PyTree, out_specs: PyTree
) -> Callable[..., PyTree]:
    """`jax.shard_map` over the axes that are not yet manual, with the inputs moved into place."""
    axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)

    def place(spec: PartitionSpec, tree: PyTree) -> PyTree:
        explicit = [[a for a in _as_tuple(entry) if a in mesh.explicit_axes] for entry in spec]
        sharding = NamedSharding(mesh, PartitionSpec(*(tuple(names) for names in explicit)))
        return jax.reshard(tree, sharding)

    def sharded(*args: PyTree) -> PyTree:
        if mesh.explicit_axes:
            args = jax.tree.map(place, in_specs, args)
        return jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes
        )(*args)

    return sharded


def vary_alike(tree: PyTree, *, like: PyTree) -> PyTree:
    """Inside `shard_map`, type each leaf as varying over every axis that a leaf of `like` does.

    For shared weights this cast transposes to the sum over devices, so no backward pass needs one.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def vary(x: Array) -> Array:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, tree)


def _varying_axes(x: Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _as_tuple(entry: Any) -> MeshAxes:
    """An entry of a `PartitionSpec` is None, one name or several."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
