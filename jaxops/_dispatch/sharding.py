"""Run a kernel on each device's own rows. Left alone, XLA would gather the whole batch first."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, auto_axes

from jaxops._dispatch.guard import Function, PyTree
from jaxops._dispatch.target import find_target

MeshAxes = tuple[Hashable, ...]


def typed_axes(x: Array) -> list[MeshAxes]:
    """For each axis of `x`, the explicit mesh axes that split it."""
    return [_as_tuple(entry) for entry in jax.typeof(x).sharding.spec]


def type_of_whole(like: Any, shape: Sequence[int], dtype: Any) -> Any:
    """For a primitive's result: the type `like`, in this shape and split over no explicit axis."""
    whole = like.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def split_batch(mesh: AbstractMesh, x: Array, batch_axes: Sequence[int]) -> tuple[MeshAxes, ...]:
    """For each batch axis of `x`, the mesh axes to split it over.

    The type of `x` shows how explicit mesh axes split it, but hides the automatic ones. Each of
    those goes to the first batch axis that it divides.
    """
    split = [typed_axes(x)[axis] for axis in batch_axes]
    for name in mesh.auto_axes:
        for i, axis in enumerate(batch_axes):
            if x.shape[axis] % count_shards(mesh, split[i], (name,)) == 0:
                split[i] += (name,)
                break
    return tuple(split)


def spec_beside(x: Array, other: Array) -> list[MeshAxes]:
    """How the axes of `x` can stay split in one array with those of `other`, which come first."""
    taken = {name for axes in typed_axes(other) for name in axes}
    return [tuple(name for name in axes if name not in taken) for axes in typed_axes(x)]


def split_alike(*pairs: tuple[Any, Sequence[int]]) -> list[Any]:
    """Takes arrays (or None) with axes that match, and splits each such axis in all if in any.

    On an explicit mesh, `vmap`, `where` and a gather's derivative demand it, and `*` does not.
    """
    splits = ([typed_axes(x)[axis] for axis in axes] for x, axes in pairs if x is not None)
    shared = [next(filter(None, choices), ()) for choices in zip(*splits, strict=True)]

    def place(x: Array, axes: Sequence[int]) -> Array:
        spec = typed_axes(x)
        for axis, names in zip(axes, shared, strict=True):
            if not spec[axis] and all(name not in taken for name in names for taken in spec):
                spec[axis] = names
        if spec == typed_axes(x):
            return x
        mesh = find_target([x for x, _ in pairs]).mesh
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return [None if x is None else place(x, axes) for x, axes in pairs]


def count_shards(mesh: AbstractMesh, *split: MeshAxes) -> int:
    """Into how many pieces these groups of mesh axes cut an array."""
    return math.prod(mesh.shape[name] for axes in split for name in axes)


def can_split(mesh: AbstractMesh) -> bool:
    """Whether to change the mesh at all. Inside a caller's `shard_map`, JAX 0.10 fails to."""
    return not mesh.empty and not mesh.manual_axes


def on_each_device(
    function: Function, mesh: AbstractMesh, in_specs: PyTree, out_specs: PyTree
) -> Function:
    """`jax.shard_map`, with the inputs moved into place first."""

    def place(spec: PartitionSpec, tree: PyTree) -> PyTree:
        return jax.reshard(tree, _explicit_part(mesh, spec))

    def local(*args: PyTree) -> PyTree:
        return function(*vary_alike(args, like=args))

    def sharded(*args: PyTree) -> PyTree:
        if mesh.explicit_axes:
            args = jax.tree.map(place, in_specs, args)
        return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(*args)

    return sharded


def partitioned_by_xla(function: Function, mesh: AbstractMesh, out_specs: PyTree) -> Function:
    """`function` with the explicit axes made automatic, so that it need not say how it is split."""
    if not mesh.explicit_axes or not can_split(mesh):
        return function

    def automatic(*args: PyTree) -> PyTree:
        out_sharding = jax.tree.map(lambda spec: _explicit_part(mesh, spec), out_specs)
        with jax.sharding.use_abstract_mesh(mesh):
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)(*args)

    return automatic


def with_whole_results(function: Function) -> Function:
    """`partitioned_by_xla`, for a function with no batch axis. Keyword arguments are static."""

    @functools.wraps(function)
    def wrapped(*args: PyTree, **static: Any) -> PyTree:
        bound = functools.partial(function, **static)
        return partitioned_by_xla(bound, find_target(args).mesh, PartitionSpec())(*args)

    return wrapped


def over_devices(
    function: Function, mesh: AbstractMesh, in_specs: PyTree, out_specs: PyTree
) -> Function:
    """`on_each_device` where that is possible, and else `partitioned_by_xla`."""
    if can_split(mesh) and not vmap_holds_an_axis(mesh):
        return on_each_device(function, mesh, in_specs, out_specs)
    return partitioned_by_xla(function, mesh, out_specs)


def vmap_holds_an_axis(mesh: AbstractMesh) -> bool:
    """Whether an enclosing `vmap` runs along an explicit mesh axis, which bars `shard_map`."""
    if not mesh.explicit_axes or not can_split(mesh):
        return False
    axes = frozenset(mesh.axis_names)
    probe = jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names=axes)
    try:  # JAX has no public way to ask.
        jax.eval_shape(probe)
    except ValueError:
        return True
    return False


def vary_alike(tree: PyTree, *, like: PyTree) -> PyTree:
    """Inside `shard_map`, type each leaf as varying over every axis that a leaf of `like` does.

    For shared weights this cast transposes to the sum over devices, so no backward pass needs one.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def vary(x: Array) -> Array:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, tree)


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> NamedSharding:
    entries = (tuple(a for a in _as_tuple(entry) if a in mesh.explicit_axes) for entry in spec)
    return NamedSharding(mesh, PartitionSpec(*entries))


def _varying_axes(x: Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _as_tuple(entry: Any) -> MeshAxes:
    """An entry of a `PartitionSpec` is None, one name or several."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
