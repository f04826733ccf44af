"""Run a function on a mesh. There are three ways, and an operation takes the first that serves:

1. `auto_sharded` leaves the partitioning to XLA. It is for plain JAX.
2. `per_device` is `shard_map`. It is for a kernel with batch axes, whose operands XLA would gather.
3. `partitioning.on_shards` keeps the operands sharded as they come. It is for an operand that is
   too large to reshard.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import (
    AbstractMesh,
    ManualAxisType,
    NamedSharding,
    PartitionSpec,
    auto_axes,
    explicit_axes,
)

from jaxops._dispatch.guard import Function, PyTree
from jaxops._dispatch.target import find_mesh

MeshAxes = tuple[Hashable, ...]
REPLICATED = PartitionSpec()


def auto_sharded(function: Function, out_specs: PyTree = REPLICATED) -> Function:
    """`function` with the explicit mesh axes made automatic. Keyword arguments are static."""

    @functools.wraps(function)
    def wrapped(*args: PyTree, **static: Any) -> PyTree:
        mesh, bound = find_mesh(args), functools.partial(function, **static)
        if not _is_explicit(mesh):
            return bound(*args)
        out_sharding = jax.tree.map(lambda spec: _explicit_part(mesh, spec), out_specs)
        with jax.sharding.use_abstract_mesh(mesh):
            run = auto_axes(bound, axes=mesh.explicit_axes, out_sharding=out_sharding)
            return run(*jax.tree.map(_onto_mesh, args))

    return wrapped


def as_typed(function: Function, *args: PyTree) -> Function:
    """`function` to call inside `auto_sharded`, given back the explicit axes that `args` have."""
    mesh = find_mesh(args)
    if not _is_explicit(mesh):
        return function
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, args)
    return explicit_axes(function, axes=mesh.explicit_axes, in_sharding=specs)


def per_device(function: Function, in_specs: PyTree, out_specs: PyTree) -> Function:
    """`jax.shard_map` on resharded inputs, or `auto_sharded` where JAX allows no `shard_map`."""

    def local(*args: PyTree) -> PyTree:
        return function(*vary_alike(args))

    def wrapped(*args: PyTree) -> PyTree:
        mesh = find_mesh(args)
        if not can_shard(mesh) or vmap_is_sharded(mesh):
            return auto_sharded(function, out_specs)(*args)
        args = reshard(mesh, args, in_specs)
        return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(*args)

    return wrapped


def reshard(mesh: AbstractMesh, tree: PyTree, specs: PyTree) -> PyTree:
    """`tree` sharded over the explicit axes among those of `specs`, which is a prefix of it."""
    if not _is_explicit(mesh):
        return tree
    shardings = jax.tree.map(lambda spec: _explicit_part(mesh, spec), specs)
    return jax.tree.map(lambda to, part: jax.reshard(part, to), shardings, onto(mesh, tree))


def onto(mesh: AbstractMesh, tree: PyTree) -> PyTree:
    """`tree` as it is sharded, but with an explicit `mesh` in the type of each leaf."""
    if not _is_explicit(mesh):
        return tree
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(_onto_mesh, tree)


def replicated(x: Array) -> Array:
    """`x`, with no explicit axis sharded."""
    return typed_like(x, row_type(x, 0))


def typed_like(x: Array, like: Any) -> Array:
    """`x`, sharded as the type `like` is."""
    mesh = jax.typeof(x).sharding.mesh
    if explicit_spec(x) == [_as_tuple(entry) for entry in like.sharding.spec]:
        return x
    return jax.reshard(x, NamedSharding(mesh, like.sharding.spec))


def row_type(x: Array, dropped: int, varying: frozenset[Hashable] | None = None) -> Any:
    """The type of `x` without so many leading axes: replicated, and maybe `varying` otherwise."""
    like = jax.typeof(x)
    row = replicated_type(like, like.shape[dropped:], like.dtype).update(weak_type=like.weak_type)
    return row.update(manual_axis_type=ManualAxisType(varying=varying)) if varying else row


def can_shard(mesh: AbstractMesh) -> bool:
    """Whether there is a mesh, outside any `shard_map`. Inside one, JAX 0.10 cannot change it."""
    return not mesh.empty and not mesh.manual_axes


def is_local(mesh: AbstractMesh) -> bool:
    """Whether every array lies on one device: with no mesh, or in a `shard_map` over all of it."""
    return mesh.empty or mesh.are_all_axes_manual


def vmap_is_sharded(mesh: AbstractMesh) -> bool:
    """Whether an enclosing `vmap` maps an explicitly sharded axis, which rules out `shard_map`."""
    if not _is_explicit(mesh):
        return False
    axes = frozenset(mesh.axis_names)
    probe = jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names=axes)
    try:  # JAX has no public way to ask.
        jax.eval_shape(probe)
    except ValueError:
        return True
    return False


def explicit_spec(x: Array) -> list[MeshAxes]:
    """For each axis of `x`, the explicit mesh axes that it is sharded over."""
    return [_as_tuple(entry) for entry in jax.typeof(x).sharding.spec]


def batch_spec(mesh: AbstractMesh, x: Array, batch_axes: Sequence[int]) -> list[MeshAxes]:
    """For each axis of `x`, the mesh axes to shard it over. Only the batch axes get any.

    The type of `x` shows the explicit mesh axes, but not the automatic ones. Each automatic mesh
    axis goes to the first batch axis whose size it divides.
    """
    spec = [names if axis in batch_axes else () for axis, names in enumerate(explicit_spec(x))]
    for name in mesh.auto_axes:
        for axis in batch_axes:
            if x.shape[axis] % count_shards(mesh, (*spec[axis], name)) == 0:
                spec[axis] += (name,)
                break
    return spec


def local_shape(mesh: AbstractMesh, shape: Sequence[int], spec: Iterable[MeshAxes]) -> list[int]:
    """The shape of one device's shard."""
    counts = [count_shards(mesh, names) for names in spec] if can_shard(mesh) else []
    return [size // count for size, count in itertools.zip_longest(shape, counts, fillvalue=1)]


def count_shards(mesh: AbstractMesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def shard_alike(*operands: tuple[Any, Sequence[int | None]]) -> list[Any]:
    """Reshard arrays so that their matching axes are sharded over the same explicit mesh axes.

    `vmap`, `where` and the derivative of a gather all require that, although `*` does not.

    Args:
        *operands: Pairs of an array and its matching axes, in one order, with None for an axis that
            it lacks. An array may be None. Where two disagree, the earlier one wins.
    """
    arrays = [(explicit_spec(x), axes) for x, axes in operands if x is not None]
    shared: dict[int, MeshAxes] = {}
    for spec, axes in arrays:
        for i, axis in enumerate(axes):
            if axis is not None and not shared.get(i):
                shared[i] = without(spec[axis], shared.values())

    def reshard(x: Array, axes: Sequence[int | None]) -> Array:
        matching = {axis: shared[i] for i, axis in enumerate(axes) if axis is not None}
        old = explicit_spec(x)
        new = [matching.get(i, without(names, matching.values())) for i, names in enumerate(old)]
        if new == old:
            return x
        mesh = find_mesh([x for x, _ in operands])
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*new)))

    return [None if x is None else reshard(x, axes) for x, axes in operands]


def without(axes: MeshAxes, spec: Iterable[MeshAxes]) -> MeshAxes:
    """Those of the mesh `axes` that `spec` does not use. An array may use each only once."""
    taken = {name for names in spec for name in names}
    return tuple(name for name in axes if name not in taken)


def replicated_type(like: Any, shape: Sequence[int], dtype: Any) -> Any:
    """The type of a primitive's result: on the mesh of the type `like`, and replicated."""
    replicated = like.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=replicated)


def vary_alike(tree: PyTree) -> PyTree:
    """Inside `shard_map`, cast each leaf to vary over every mesh axis that any leaf varies over.

    A custom derivative rule needs this first. The cast of a shared weight transposes to `psum`, so
    the rule itself never sums over devices.
    """
    axes = varying_axes(tree)

    def vary(x: Array) -> Array:
        missing = axes - varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, tree)


def varying_axes(tree: PyTree) -> frozenset[Hashable]:
    """Inside `shard_map`, the mesh axes that any leaf varies over."""
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(leaf.manual_axis_type.varying for leaf in types))


def _is_explicit(mesh: AbstractMesh) -> bool:
    """Whether the mesh has explicit axes, over which an array may be resharded here."""
    return bool(mesh.explicit_axes) and can_shard(mesh)


def _onto_mesh(x: Array) -> Array:
    """`x`, typed with the ambient mesh if it was made outside one.

    A reshard would transpose to one onto no mesh, which fails under a sharded `vmap`.
    """
    if jax.typeof(x).sharding.mesh.empty and jnp.issubdtype(jax.typeof(x).dtype, jnp.floating):
        return x * jnp.ones_like(x, shape=())
    return x


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> NamedSharding:
    entries = (tuple(a for a in _as_tuple(entry) if a in mesh.explicit_axes) for entry in spec)
    return NamedSharding(mesh, PartitionSpec(*entries))


def _as_tuple(entry: Any) -> MeshAxes:
    """An entry of a `PartitionSpec` is None, one name or several."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
