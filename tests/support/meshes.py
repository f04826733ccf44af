"""Meshes of the four CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.support.programs import quick_jit

MESH_TYPES = [AxisType.Auto, AxisType.Explicit]
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"


def make_mesh(axis_types, **sizes):
    """`axis_types` is one type for all the axes, or one for each."""
    if isinstance(axis_types, AxisType):
        axis_types = (axis_types,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), axis_types=axis_types)


def run_sharded(function, mesh, args, specs):
    """The results and the text of the program, which sees the mesh only in its arguments."""
    args = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    compiled = quick_jit(function).lower(*args).compile()
    return compiled(*args), compiled.as_text()


def shapes_in(text):
    """The shape of every array that one device holds in a compiled program."""
    found = re.findall(r"\b(?:pred|[a-z]+\d+)\[([\d,]*)\]", text)
    return {tuple(int(size) for size in shape.split(",") if size) for shape in found}


def exchanged(text):
    """For each kind of collective in a compiled program, the shapes of its results."""
    results = {name: re.findall(rf" = (.*?) {name}(?:-start)?\(", text) for name in COLLECTIVES}
    return {name: shapes_in(" ".join(types)) for name, types in results.items() if types}
