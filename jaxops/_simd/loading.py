"""Finds the compiled kernels, checks that they fit this package and jaxlib, and registers them.

There is one library for each vector width, all built from the same source.
"""

import ctypes
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from jaxops._simd import sources

_KERNELS = (
    "extremum",
    "recurrent_backward",
    "recurrent_forward",
    "rows",
    "sequence_softmax",
    "sparse",
    "sparse_softmax",
    "top_k",
)
# XLA refuses a library whose FFI version is too old, but does not publish the limit. It promises
# to accept a year's versions, and jaxlib 0.12.2 accepts the five before its own.
_ACCEPTED_FFI_AGE = 5
# The first error in a build's log: a paragraph of CMake's, or a compiler's or a linker's line.
_FIRST_ERROR = re.compile(
    r"^CMake Error.*\n((?:  .*\n|\n)+)|^(.*(?:error: |\bld: (?!warn)).*)", re.M
)


class Libraries(NamedTuple):
    """The libraries of one folder that this processor can run."""

    folder: Path
    by_width: dict[str, ctypes.CDLL]  # Widest first.
    is_surely_accepted: bool  # By this jaxlib.


def register_early() -> None:
    """Register the kernels without starting a backend, for an executable that is deserialized.

    JAX holds a registration back until the CPU backend starts, and a refusal then takes the backend
    down with it. So a library that jaxlib might refuse is left for the first call that wants it.
    """
    found = find()
    if isinstance(found, Libraries) and found.is_surely_accepted:
        register()


@functools.cache
def register() -> Libraries | str:
    """The registered libraries, or why there are none. See `register_early` before calling it."""
    found = find()
    if isinstance(found, str):
        return found
    try:
        for width, library in found.by_width.items():
            for kernel in _KERNELS:
                handler = jax.ffi.pycapsule(getattr(library, f"jaxops_{kernel}"))
                jax.ffi.register_ffi_target(target(kernel, width), handler, platform="cpu")
    except RuntimeError as error:
        return f"jaxlib refused the C++ kernels in {found.folder} ({error}); upgrade jaxops"
    return found


def target(kernel: str, width: str) -> str:
    """The name to give `jax.ffi.ffi_call`.

    The hash keeps an executable that another version serialized from calling these kernels.
    """
    return f"jaxops_{kernel}_{width}_{sources.digest()}"


def path(folder: Path, width: str) -> Path:
    return folder / f"libjaxops_{width}.so"


@functools.cache
def find() -> Libraries | str:
    """The first libraries that fit, or what is wrong with each folder."""
    if sys.platform == "win32":
        return "the C++ kernels do not support Windows; use WSL to get them"
    reasons = []
    for folder in _folders():
        # build_backend.py leaves this log in place of the libraries.
        if (log := folder / "failed-build.log").is_file():
            reasons.append(_failed_build(log))
        if path(folder, "baseline").is_file():
            if isinstance(opened := _open(folder), Libraries):
                return opened
            reasons.append(opened)
    return "; also, ".join(dict.fromkeys(reasons)) or (
        f"the C++ kernels were not built for {Path(__file__).parents[1]}; install jaxops with pip"
    )


def _folders() -> Iterator[Path]:
    yield Path(__file__).parent.resolve() / "lib"
    # Python started in the root of a clone imports the checkout, which may hold no library.
    for distribution in importlib.metadata.distributions(name="jaxops"):
        yield Path(str(distribution.locate_file("jaxops/_simd/lib"))).resolve()


def _failed_build(log: Path) -> str:
    text = log.read_text("utf-8", errors="replace")
    error = _FIRST_ERROR.search(text)
    cause = " ".join(((error[1] or error[2]) if error else text[-300:]).split())[:400]
    return (
        f"the C++ kernels were not built, because the build failed with '{cause}' (see {log}); "
        "mend that, then install jaxops again with --no-cache-dir"
    )


def _open(folder: Path) -> Libraries | str:
    try:
        baseline = ctypes.CDLL(str(path(folder, "baseline")))  # Every processor runs this one.
        paths = {w: path(folder, w) for w in _ask(baseline, "jaxops_supported_widths").split()}
        by_width = {w: ctypes.CDLL(str(file)) for w, file in paths.items() if file.is_file()}
        hashes = {_ask(library, "jaxops_source_hash") for library in by_width.values()}
        # Arrays are passed by position, so kernels from other sources would misread them.
        if hashes != {sources.digest()}:
            return f"the C++ kernels in {folder} are from another version; install jaxops again"
    except OSError as error:
        return f"the C++ kernels did not load ({error}); install jaxops again"

    running = _ffi_of_jaxlib()
    if running is None:
        return Libraries(folder, by_width, is_surely_accepted=False)
    built = {(one.jaxops_ffi_major(), one.jaxops_ffi_minor()) for one in by_width.values()}
    if (newest := max(built)) > running:
        return (
            f"the C++ kernels in {folder} were built for XLA's FFI {newest[0]}.{newest[1]}, and "
            f"this jaxlib has {running[0]}.{running[1]}; upgrade jax, or install jaxops again"
        )
    return Libraries(folder, by_width, min(built) >= (running[0], running[1] - _ACCEPTED_FFI_AGE))


def _ask(library: ctypes.CDLL, query: str) -> str:
    """What a function in src/cpu.cc returns, or "" if the library is too old to have it."""
    if not hasattr(library, query):
        return ""
    return ctypes.CFUNCTYPE(ctypes.c_char_p)((query, library))().decode()


def _ffi_of_jaxlib() -> tuple[int, ...] | None:
    """The major and minor version, which only jaxlib's headers give. A package may omit them."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_bytes() if header.is_file() else b""
    numbers = re.findall(rb"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)
    return tuple(map(int, numbers)) if len(numbers) == 2 else None
