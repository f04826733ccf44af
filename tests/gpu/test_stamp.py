"""A kernel's stamp changes with what it computes, and with nothing else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxops
import pallas_kernels
from jaxops._dispatch import stamp
from jaxops._ops.dense.activations import IN_KERNELS
from jaxops._ops.recurrent.gpu import functions
from jaxops._ops.recurrent.gpu import probes as loop_probes
from jaxops._ops.recurrent.gpu.offers import GPU_RULE
from jaxops._tuning import trial
from pallas_kernels.reduce import probes


def stamp_after(folder, file, old, new):
    """The reductions' stamp in a copy of the kernels, with `old` replaced in the matching files."""
    copy = shutil.copytree(Path(pallas_kernels.__file__).parent, folder / "pallas_kernels")
    paths = [path for path in copy.glob(file) if old in path.read_text()]
    assert paths
    for path in paths:
        path.write_text("# A new first line.\n" + path.read_text().replace(old, new))
    program = "from jaxops._dispatch import stamp; print(*stamp.current('reduce'))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "JAX_ENABLE_X64": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=environment)
    return stamp.Stamp(*output.decode().split())


@pytest.mark.parametrize(
    ("file", "old", "new", "change"),
    [
        ("reduce/*.py", "rows", "lines", None),  # Functions, variables and the kernel's own name.
        ("lanes/*.py", "ld.{space}", "ld.volatile.{space}", "the kernel has changed"),
        ("reduce/tiling.py", "_LOADS = 8", "_LOADS = 4", "the kernel has changed"),
    ],
    ids=["a rename", "inline PTX", "a launch rule"],
)
def test_an_edit_makes_a_list_stale_unless_it_only_renames(tmp_path, file, old, new, change):
    edited = stamp_after(tmp_path, file, old, new)
    assert edited.source != stamp.current("reduce").source
    assert stamp.change_since(edited, "reduce") == change


@pytest.mark.oldest_jax
def test_the_callers_trace_and_mesh_do_not_reach_the_stamp():
    found = []

    def inside(x):
        found.append(stamp.fingerprint(probes.run))
        return x

    mesh = jax.sharding.AbstractMesh((2,), ("a",))
    with jax.sharding.use_abstract_mesh(mesh), jax.default_matmul_precision("highest"):
        mapped = jax.shard_map(jax.vmap(inside), in_specs=jax.P(), out_specs=jax.P())
        jax.eval_shape(mapped, jax.ShapeDtypeStruct((2,), jnp.float32))
    assert found == [stamp.current("reduce").program]


def test_a_change_in_an_activation_that_the_kernel_traces_makes_its_list_stale():
    sigmoid, relu, *others = IN_KERNELS
    changed = sigmoid, relu._replace(forward=lambda x: jnp.maximum(x, 1)), *others
    checked = trial.current_stamp("batch_fc")
    assert stamp.change_since(checked, "batch_fc", IN_KERNELS) is None
    assert stamp.change_since(checked, "batch_fc", changed) == "the kernel has changed"


@pytest.mark.oldest_jax
def test_a_change_in_how_jaxops_builds_a_step_reaches_the_time_loops_stamp(monkeypatch):
    activations = jaxops.ACTIVATIONS["sigmoid"], jaxops.ACTIVATIONS["tanh"]

    def program():
        jax.clear_caches()
        return stamp.fingerprint(lambda: loop_probes._gru("float16", 33, *activations))

    assert stamp._source(IN_KERNELS, GPU_RULE.builders) != stamp._source(IN_KERNELS, ())
    before = program()
    monkeypatch.setitem(functions.FUNCTIONS, "tanh", jnp.sin)
    assert program() != before
    jax.clear_caches()
