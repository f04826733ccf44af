"""Identify a GPU kernel, so that a table applies only to the code that `tune` checked."""

import functools
import hashlib
import importlib
import importlib.resources
import inspect
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

Activations = tuple[Any, ...]  # Those that jaxops hands to a kernel, which traces them.
Builders = tuple[str, ...]  # Packages that build what it traces. The first has its `probes.py`.


class Stamp(NamedTuple):
    """What was checked."""

    jax: str  # Its version.
    source: str  # A hash of all the kernels' files. If it is unchanged, so is `program`.
    program: str  # A hash of the kernel's lowered probes, which no name or comment changes.


def current(kernel: str, activations: Activations = (), builders: Builders = ()) -> Stamp:
    """The stamp of the kernel that is installed. This takes a few seconds."""
    source = _source(activations, builders)
    return Stamp(jax.__version__, source, _program(kernel, activations, builders))


def change_since(
    stamp: Stamp, kernel: str, activations: Activations = (), builders: Builders = ()
) -> str | None:
    """Why a list with this stamp is stale, or None if it is not."""
    if not stamp.program:
        return "an earlier jaxops wrote it, with fewer checks"
    if stamp.jax != jax.__version__:
        return f"it was measured with jax {stamp.jax}, and this is jax {jax.__version__}"
    try:
        unchanged = stamp.source == _source(activations, builders)
        unchanged = unchanged or stamp.program == _program(kernel, activations, builders)
    except Exception as error:  # A kernel that no longer lowers must not fail the call.
        return f"the kernel no longer loads ({error})"
    return None if unchanged else "the kernel has changed"


def fingerprint(function: Callable[[], Any]) -> str:
    """A hash of what `function` lowers to for a GPU. A jaxpr would hide the inline PTX."""

    def lower() -> list[str]:
        with (
            jax.enable_x64(False),
            jax.default_matmul_precision("default"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            traced = jax.jit(lambda: jax.tree.leaves(function())).trace()
            return _anonymous_texts(traced.lower(lowering_platforms=("cuda",)).compiler_ir())

    with ThreadPoolExecutor(1) as thread:  # A new thread is outside the caller's trace and mesh.
        return _hash(text.encode() for text in thread.submit(lower).result())


@functools.cache
def _source(activations: Activations, builders: Builders) -> str:
    folders = [Path(str(importlib.resources.files(name))) for name in ("pallas_kernels", *builders)]
    files = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    defining = {Path(inspect.getfile(activation.forward)) for activation in activations}
    return _hash(path.read_bytes() for path in (*files, *sorted(defining)))


@functools.cache
def _program(kernel: str, activations: Activations, builders: Builders) -> str:
    package = builders[0] if builders else f"pallas_kernels.{kernel}"
    probes = importlib.import_module(f"{package}.probes")
    return fingerprint(functools.partial(probes.run, *activations))


def _anonymous_texts(module: Any) -> list[str]:
    """Each Mosaic kernel in a StableHLO module, and the rest of the module, without names."""
    texts = []

    def take_out_kernel(op: Any) -> Any:
        if (
            op.name == "stablehlo.custom_call"
            and "mosaic" in op.attributes["call_target_name"].value
        ):
            texts.append(_kernel_text(op.attributes["mhlo.backend_config"]["module"].value_bytes))
            del op.attributes["mhlo.backend_config"]
        return ir.WalkResult.ADVANCE

    module.operation.walk(take_out_kernel)
    numbers: dict[str, int] = {}
    rest = module.operation.get_asm(enable_debug_info=False)
    return [
        *texts,
        re.sub(r"@\w+", lambda m: f"@{numbers.setdefault(m[0], len(numbers))}", rest),
    ]


def _kernel_text(bytecode: bytes) -> str:
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        kernel: Any = ir.Module.parse(bytecode).operation
        name, text = kernel.attributes["sym_name"].value, kernel.get_asm(enable_debug_info=False)
    return re.sub(rf'([@"]){re.escape(name)}\w*', r"\1", text)


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
