"""Run a function on its operands' shards, however the operands happen to be sharded.

`shard_map` must be told the sharding, and types do not show it for automatic mesh axes. A wrong
guess would reshard a large operand. So for those axes `custom_partitioning` asks XLA, once XLA has
decided. It has no derivative, so call `on_shards` inside a derivative rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxops._dispatch import sharding
from jaxops._dispatch.sharding import MeshAxes
from jaxops._dispatch.target import find_mesh

Names = tuple[str, ...]  # One for each axis of an array. Axes of one name are sharded alike.
Partition = tuple[tuple[str, MeshAxes], ...]  # Each name, and the mesh axes that shard it.
OnShards = Callable[..., Sequence[Array]]  # Takes the mesh axes by name, and then the operands.


class Signature(NamedTuple):
    """The axes of a function, as in an einsum."""

    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    shardable: Names  # If two are sharded over one mesh axis, the later one is gathered.
    like: tuple[ShapeDtypeStruct, ...]  # The results, in their global shapes.


def batch_names(count: int) -> Names:
    """Numbered from the end, so that they stay the same when `vmap` adds an axis in front."""
    return tuple(f"batch{i}" for i in reversed(range(count)))


def explicit_partition(mesh: AbstractMesh, *named: tuple[Array, Names]) -> Partition | None:
    """How the leading axes of these arrays are sharded, or None if their types do not show it."""
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) or sharding.vmap_is_sharded(mesh):
        return None
    pairs = (zip(names, sharding.explicit_spec(x), strict=False) for x, names in named)
    return tuple(pair for of_one_array in pairs for pair in of_one_array)


def usable(
    partition: Partition | None, mesh: AbstractMesh, *, interpreted: bool
) -> Partition | None:
    """XLA cannot be asked inside `shard_map` or for the interpreter. There, shard nothing."""
    return () if partition is None and (interpreted or not sharding.can_shard(mesh)) else partition


def on_shards(
    function: OnShards, signature: Signature, partition: Partition | None, *args: Array
) -> Sequence[Array]:
    """Call `function` on each device, where it may use collectives over the axes that it is given.

    Args:
        function: Its results must be the same on all devices that hold the same shard of them.
        signature: Its axes.
        partition: From `explicit_partition`.
        *args: The operands, on a mesh with no explicit axes: see `sharding.auto_sharded`.
    """
    mesh = find_mesh(args)
    if not sharding.can_shard(mesh) or any(0 in x.shape for x in (*args, *signature.like)):
        return _unsharded(*args, function=function, signature=signature)
    if partition is None:
        return _on_shards_p.bind(*args, function=function, signature=signature, mesh=mesh)
    axes = _resolve(partition, signature, mesh, args)
    return jax.shard_map(
        lambda *shards: tuple(function(axes, *shards)),
        mesh=mesh,
        in_specs=_specs(signature.operands, axes),
        out_specs=_specs(signature.results, axes),
        check_vma=False,
    )(*args)


def _unsharded(*args: Array, function: OnShards, signature: Signature, **_: Any) -> Sequence[Array]:
    return function(dict.fromkeys(signature.shardable, ()), *args)


def _resolve(
    partition: Iterable[tuple[str, MeshAxes]],
    signature: Signature,
    mesh: AbstractMesh,
    args: Sequence,
) -> dict[str, MeshAxes]:
    """For each name, the first sharding found, less any mesh axis that cannot be used."""
    found = {name: axes for name, axes in reversed(list(partition)) if axes}
    sizes = {
        name: size
        for names, x in zip(
            signature.operands + signature.results, (*args, *signature.like), strict=True
        )
        for name, size in zip(names, x.shape, strict=True)
    }
    resolved: dict[str, MeshAxes] = {}
    for name in signature.shardable:
        axes = tuple(axis for axis in found.get(name, ()) if mesh.shape[axis] > 1)
        axes = sharding.without(axes, resolved.values())
        while axes and sizes[name] % sharding.count_shards(mesh, axes) != 0:
            axes = axes[:-1]
        resolved[name] = axes
    return resolved


def _specs(arrays: Sequence[Names], axes: Mapping[str, MeshAxes]) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*(axes.get(name, ()) for name in names)) for names in arrays)


def _decode(given: Sharding, mesh: Mesh, ndim: int) -> list[MeshAxes]:
    """The mesh axes that shard each axis of an array.

    JAX's own decoding raises if an axis is sharded over part of a mesh axis, as after a reshape.
    """
    slices = given.devices_indices_map((mesh.size,) * ndim)
    starts = np.array([[s.start or 0 for s in slices[device]] for device in mesh.devices.flat])

    def mesh_axes(starts: np.ndarray) -> MeshAxes:
        steps = {name: np.diff(starts, axis=i) for i, name in enumerate(mesh.axis_names)}
        strides = {name: step.min() for name, step in steps.items() if step.size and step.min() > 0}
        return tuple(sorted(strides, key=lambda name: -strides[name]))

    return [mesh_axes(column.reshape(mesh.devices.shape)) for column in starts.T]


def _partitioned(function: OnShards, signature: Signature) -> Callable[..., Sequence[Array]]:
    x64 = jax.enable_x64.value  # XLA calls back on a thread that is outside the caller's contexts.

    def rule(mesh: Mesh, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        arrays = zip(signature.operands + signature.results, (*args, *results), strict=True)
        partition = (
            pair
            for names, x in arrays
            for pair in zip(names, _decode(x.sharding, mesh, x.ndim), strict=True)
        )
        axes = _resolve(partition, signature, mesh.abstract_mesh, args)

        def local(*shards: Array) -> tuple[Array, ...]:
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return tuple(function(axes, *shards))

        def shardings(arrays: Sequence[Names]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(arrays, axes))

        return mesh, local, shardings(signature.results), shardings(signature.operands)

    # XLA replaces the body, which only gives the types.
    call = custom_partitioning(lambda *_: tuple(map(jnp.zeros_like, signature.like)))
    sides = (", ".join(map(" ".join, side)) for side in (signature.operands, signature.results))
    call.def_partition(rule, decode_shardings=False, sharding_rule=" -> ".join(sides))
    return call


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    function: OnShards,
    signature: Signature,
    mesh: AbstractMesh,
) -> Sequence[Any]:
    """`custom_partitioning` is added only here: it fails in an export, and with no devices."""
    module: Any = context.module_context
    devices = tuple(module.backend.devices()[: mesh.size]) if module.backend else ()
    spans_mesh = getattr(module.axis_context, "num_devices", None) == len(devices) == mesh.size
    run = functools.partial(_unsharded, function=function, signature=signature)
    shardy = jax.config.values.get("jax_use_shardy_partitioner", True)  # GSPMD would abort.
    if spans_mesh and shardy and not module.lowering_parameters.for_export:
        # `custom_partitioning` wants devices only to number them, so any will do.
        known = dataclasses.replace(
            module.axis_context, device_assignment=devices, abstract_mesh=mesh
        )
        context = context.replace(module_context=module.replace(axis_context=known))
        run = _partitioned(function, signature)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _abstract_eval(first: Any, *_: Any, signature: Signature, **__: Any) -> list[Any]:
    return [sharding.replicated_type(first, x.shape, x.dtype) for x in signature.like]


_on_shards_p = Primitive("jaxops_on_shards")
_on_shards_p.multiple_results = True
_on_shards_p.def_impl(_unsharded)
_on_shards_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_on_shards_p, _lower)
