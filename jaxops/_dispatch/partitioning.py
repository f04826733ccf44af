"""Run a function on the pieces that its operands are already in, whichever axes those split.

`shard_map` has to be told the split, and a type does not show it for an automatic mesh axis. A
wrong guess would gather a table, or move every score of a top-k. So there `custom_partitioning`
asks XLA, once it has decided. That has no derivative, and belongs inside a derivative rule.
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

Names = tuple[str, ...]  # One for each axis of an array. Axes of one name are split alike.
Split = tuple[tuple[str, MeshAxes], ...]  # Names, and the mesh axes that split them.
OnPieces = Callable[..., Sequence[Array]]  # Takes the mesh axes by name, and then the operands.


class Signature(NamedTuple):
    """The axes of a function, as in an einsum."""

    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    splittable: Names  # If two are split over one mesh axis, the later one is gathered.
    like: tuple[ShapeDtypeStruct, ...]  # The whole results.


def batch_names(count: int) -> Names:
    """Numbered from the end, so that they stay the same when `vmap` adds an axis in front."""
    return tuple(f"batch{i}" for i in reversed(range(count)))


def typed_split(mesh: AbstractMesh, *named: tuple[Array, Names]) -> Split | None:
    """How the leading axes of these arrays are split, or None if their types cannot show it."""
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) or sharding.vmap_holds_an_axis(mesh):
        return None
    pairs = (zip(names, sharding.typed_axes(x), strict=False) for x, names in named)
    return tuple(pair for of_one_array in pairs for pair in of_one_array)


def usable(split: Split | None, mesh: AbstractMesh, *, interpreted: bool) -> Split | None:
    """`split`, or none at all where XLA cannot be asked: in `shard_map`, or for the interpreter."""
    return () if split is None and (interpreted or not sharding.can_split(mesh)) else split


def on_pieces(
    function: OnPieces, signature: Signature, mesh: AbstractMesh, split: Split | None, *args: Array
) -> Sequence[Array]:
    """Call `function` on each device, where it may use collectives over the axes that it is given.

    Args:
        function: Its results must be the same on all devices that hold the same piece of them.
        signature: Its axes.
        mesh: With no explicit axes: see `sharding.partitioned_by_xla`.
        split: From `typed_split`.
        *args: The whole operands.
    """
    if not sharding.can_split(mesh) or any(0 in x.shape for x in (*args, *signature.like)):
        return _whole(*args, function=function, signature=signature)
    if split is None:
        return _pieces_p.bind(*args, function=function, signature=signature, mesh=mesh)
    axes = _settle(split, signature, mesh, args)
    return jax.shard_map(
        lambda *pieces: tuple(function(axes, *pieces)),
        mesh=mesh,
        in_specs=_specs(signature.operands, axes),
        out_specs=_specs(signature.results, axes),
        check_vma=False,
    )(*args)


def _whole(*args: Array, function: OnPieces, signature: Signature, **_: Any) -> Sequence[Array]:
    return function(dict.fromkeys(signature.splittable, ()), *args)


def _settle(
    split: Iterable[tuple[str, MeshAxes]], signature: Signature, mesh: AbstractMesh, args: Sequence
) -> dict[str, MeshAxes]:
    """For each name, the first split that was found, less the mesh axes that cannot serve it."""
    found = {name: axes for name, axes in reversed(list(split)) if axes}
    sizes = {
        name: size
        for names, x in zip(
            signature.operands + signature.results, (*args, *signature.like), strict=True
        )
        for name, size in zip(names, x.shape, strict=True)
    }
    settled: dict[str, MeshAxes] = {}
    for name in signature.splittable:
        taken = {axis for axes in settled.values() for axis in axes}
        axes = tuple(a for a in found.get(name, ()) if a not in taken and mesh.shape[a] > 1)
        while axes and sizes[name] % sharding.count_shards(mesh, axes) != 0:
            axes = axes[:-1]
        settled[name] = axes
    return settled


def _specs(arrays: Sequence[Names], axes: Mapping[str, MeshAxes]) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*(axes.get(name, ()) for name in names)) for names in arrays)


def _read(layout: Sharding, mesh: Mesh, ndim: int) -> list[MeshAxes]:
    """The mesh axes that split each axis of an array.

    JAX's own decoding raises if only part of a mesh axis does, as it may after a reshape.
    """
    slices = layout.devices_indices_map((mesh.size,) * ndim)
    starts = np.array([[s.start or 0 for s in slices[device]] for device in mesh.devices.flat])

    def splitting(starts: np.ndarray) -> MeshAxes:
        steps = {name: np.diff(starts, axis=i) for i, name in enumerate(mesh.axis_names)}
        strides = {name: step.min() for name, step in steps.items() if step.size and step.min() > 0}
        return tuple(sorted(strides, key=lambda name: -strides[name]))

    return [splitting(column.reshape(mesh.devices.shape)) for column in starts.T]


def _partitioned(function: OnPieces, signature: Signature) -> Callable[..., Sequence[Array]]:
    x64 = jax.enable_x64.value  # XLA calls back on a thread that is outside the caller's contexts.

    def partition(mesh: Mesh, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        arrays = zip(signature.operands + signature.results, (*args, *results), strict=True)
        split = (
            pair
            for names, x in arrays
            for pair in zip(names, _read(x.sharding, mesh, x.ndim), strict=True)
        )
        axes = _settle(split, signature, mesh.abstract_mesh, args)

        def local(*pieces: Array) -> tuple[Array, ...]:
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return tuple(function(axes, *pieces))

        def layouts(arrays: Sequence[Names]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(arrays, axes))

        return mesh, local, layouts(signature.results), layouts(signature.operands)

    # XLA replaces the body, which only gives the types.
    call = custom_partitioning(lambda *_: tuple(map(jnp.zeros_like, signature.like)))
    sides = (", ".join(map(" ".join, side)) for side in (signature.operands, signature.results))
    call.def_partition(partition, decode_shardings=False, sharding_rule=" -> ".join(sides))
    return call


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    function: OnPieces,
    signature: Signature,
    mesh: AbstractMesh,
) -> Sequence[Any]:
    """In the jaxpr, `custom_partitioning` would bar an export, and any lowering without devices."""
    module: Any = context.module_context
    devices = tuple(module.backend.devices()[: mesh.size]) if module.backend else ()
    spans_mesh = getattr(module.axis_context, "num_devices", None) == len(devices) == mesh.size
    run = functools.partial(_whole, function=function, signature=signature)
    shardy = jax.config.values.get("jax_use_shardy_partitioner", True)  # GSPMD would abort.
    if spans_mesh and shardy and not module.lowering_parameters.for_export:
        # It wants devices only to number them, so any will do.
        known = dataclasses.replace(
            module.axis_context, device_assignment=devices, abstract_mesh=mesh
        )
        context = context.replace(module_context=module.replace(axis_context=known))
        run = _partitioned(function, signature)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _abstract_eval(first: Any, *_: Any, signature: Signature, **__: Any) -> list[Any]:
    return [sharding.type_of_whole(first, x.shape, x.dtype) for x in signature.like]


_pieces_p = Primitive("jaxops_pieces")
_pieces_p.multiple_results = True
_pieces_p.def_impl(_whole)
_pieces_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_pieces_p, _lower)
