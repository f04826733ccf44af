"""Find the device that an operation is being traced for."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import Tracer
from jax.sharding import AbstractMesh


class Target(NamedTuple):
    """Where an operation is expected to run."""

    platform: str  # "cpu", "gpu" or "tpu"
    device_kind: str  # Such as "NVIDIA H100 80GB HBM3".
    mesh: AbstractMesh  # Empty on a single device.


def find_target(operands: Any) -> Target:
    """Look at the operands' mesh, the ambient mesh, the operands' device and the default device."""
    arrays = jax.tree.leaves(operands)
    mesh = find_mesh(arrays)
    device = mesh.abstract_device or _find_device(arrays)
    platform = "gpu" if device.platform in ("cuda", "rocm") else device.platform
    return Target(platform, device.device_kind, mesh)


def find_mesh(operands: Any) -> AbstractMesh:
    """The operands' mesh, or else the ambient one."""
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes:  # Inside shard_map, a closed-over array still shows the outer mesh.
        return ambient
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands))
    return next((mesh for mesh in meshes if not mesh.empty), ambient)


def _find_device(arrays: list[Array]) -> Any:
    for array in arrays:
        if isinstance(array, Array) and not isinstance(array, Tracer) and array.committed:
            return next(iter(array.devices()))
    default = jax.default_device.value  # A device, the name of a platform, or None.
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default
