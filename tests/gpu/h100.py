"""Compile a function to H100 machine code on a machine with no GPU, and report on the result.

It needs the `test-gpu` extra. Nothing is run.
"""

import gc
import importlib.util
import multiprocessing
import os
import pathlib
import re
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

KIND = "NVIDIA H100 80GB HBM3"
# These go to standard output. Dumping to a folder would add tens of megabytes of MLIR.
_DUMPS = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_PTX": "1"}
# These operations launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_TARGET = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 }}
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 84929347584
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 12 }}
device_description_str: "{KIND}"
"""


class Kernel(NamedTuple):
    spill_bytes: int
    ptx: str

    def uses(self, instruction):
        """Whether the kernel has a PTX instruction such as "mma" or "st.async", in any variant."""
        return bool(re.search(rf"(?<![\w.]){re.escape(instruction)}[.;]", self.ptx))


class Report(NamedTuple):
    kernels: list[Kernel]
    text: str  # The optimized program.
    temporaries: int  # The bytes that it needs beyond its arguments and results.

    def count(self, operation):
        """How often an XLA operation, such as "while" or "all-gather", appears."""
        return len(re.findall(rf" {operation}(-start)?\(", self.text))

    @property
    def launches(self):
        return self.text.count('custom_call_target="mosaic_gpu')

    @property
    def executed(self):
        """The kernels and copies that one run launches on the GPU, with every trip of its loops."""
        return self._executed_by(re.search(r"^ENTRY (\S+)", self.text, re.MULTILINE)[1])

    def _executed_by(self, computation):
        pattern = rf"^(?:ENTRY )?{re.escape(computation)} \([^\n]*\n(.*?)\n\}}"
        total = 0
        for line in re.search(pattern, self.text, re.MULTILINE | re.DOTALL)[1].splitlines():
            operation = re.search(r" ([a-z][a-z-]*)\(", line)[1]
            if operation == "while":
                trips = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
                total += trips * self._executed_by(re.search(r"body=([^\s,]+)", line)[1])
            elif operation == "call":
                total += self._executed_by(re.search(r"to_apply=([^\s,]+)", line)[1])
            elif operation not in _FREE and not operation.endswith("-done"):
                total += 1
        return total


def compile_in_child(build, *args, gpus=1, **compiler_options):
    """Compile the `(function, arguments, partition specs)` that `build(*args)` returns.

    A process dumps each kernel only the first time that it compiles it, and must never have looked
    for a driver. So each call gets a new process, forked from one that has imported JAX.
    """
    if importlib.util.find_spec("jax_plugins") is None:
        raise unittest.SkipTest("compiling for an H100 needs the test-gpu extra")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax.experimental.pallas.mosaic_gpu", "pytest"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as child:
        dump = pathlib.Path(folder, "dump")
        program = child.submit(_compile, build, args, gpus, compiler_options, dump).result()
        return Report(_read_kernels(dump.read_text()), *program)


def _read_kernels(dump):
    spills = re.findall(r"Function properties for (\S+)\n.* (\d+) bytes spill stores", dump)
    listings = re.findall(r"\.entry (\w+)\((.*?)(?=\.entry |\Z)", dump, re.DOTALL)
    assert sorted(dict(spills)) == sorted(dict(listings)), "ptxas has changed how it reports spills"
    assert len(spills) == len(listings), "a function's spills would go uncounted"
    return [
        Kernel(sum(int(size) for function, size in spills if function == name), ptx)
        for name, ptx in listings
    ]


def _compile(build, args, gpus, compiler_options, dump):
    gc.disable()  # The process is too short-lived for collecting to pay.
    os.dup2(os.open(dump, os.O_WRONLY | os.O_CREAT), 1)
    os.environ.update(_DUMPS, XDG_CACHE_HOME=str(dump.parent))  # Hides the user's tuning table.
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Loads the CUDA plugin.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology=f"1x1x{gpus}"
    )
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("data",))
    function, arguments, specs = build(*args)

    def place(spec, tree):
        sharding = jax.sharding.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
        )

    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*map(place, specs, arguments)).compile(compiler_options)
    return compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
