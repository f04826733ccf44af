"""Finds the compiled kernels and registers them with XLA.

There is one library for each vector width, all built from the same source.
"""

import ctypes
import functools
import importlib.metadata
import importlib.resources
import platform
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

_KERNELS = (
    "extremum",
    "lstm_backward",
    "lstm_forward",
    "rows",
    "sequence_softmax",
    "sparse",
    "top_k",
)
_FLOATS = ("float32", "bfloat16", "float16")
_INTERFACE = 2  # Must equal `jaxops_interface` in src/cpu.cc.
_BASELINE = "baseline"  # The width that every processor of the architecture can run.
_lock = threading.Lock()


class SimdConfig(NamedTuple):
    """The configuration of a kernel that schedules its own work: just which library to call."""

    width: str  # One of `widths()`.


def widest(*, floats: Sequence[np.dtype] = ()) -> SimdConfig | str:
    """The best library for this processor and these operands, or the reason why there is none."""
    for dtype in floats:
        if dtype.name not in _FLOATS:
            return f"the SIMD kernel takes {', '.join(_FLOATS)}, not {dtype.name}"
    return unavailable() or SimdConfig(widths()[0])


def widths() -> tuple[str, ...]:
    """The vector widths that are built and that this processor runs, widest first."""
    loaded = _load()
    return () if isinstance(loaded, str) else loaded


def unavailable() -> str | None:
    """Why the kernels cannot be used, or None if they can."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def describe() -> str:
    """One line on the state of the kernels."""
    if reason := unavailable():
        return f"unavailable: {reason}"
    width = widths()[0]
    baseline = {"x86_64": "SSE2", "aarch64": "NEON", "arm64": "NEON"}.get(platform.machine())
    name = {"avx512": "AVX-512", "avx2": "AVX2"}.get(width, baseline or "portable")
    return f"{name} ({_find(width)})"


def target(kernel: str, width: str) -> str:
    """The name to give `jax.ffi.ffi_call`."""
    return f"jaxops_{kernel}_{width}"


def _load() -> tuple[str, ...] | str:
    with _lock:
        return _load_once()


@functools.cache
def _load_once() -> tuple[str, ...] | str:
    baseline = _find(_BASELINE)
    if baseline is None:
        return (
            "the C++ kernels were not built; install a C++20 compiler (GCC or Clang), "
            "then reinstall jaxops"
        )
    try:
        # Registration waits for the backend to start, and a refusal then takes the backend down
        # with it. Once it has started, a refusal is an exception here.
        jax.devices("cpu")
        supported = ctypes.CDLL(baseline).jaxops_supported_widths
        supported.restype = ctypes.c_char_p
        paths = {width: path for width in supported().decode().split() if (path := _find(width))}
        for width, path in paths.items():
            library = ctypes.CDLL(path)
            # Arrays are passed by position, so another version's kernels would misread them.
            if library.jaxops_interface() != _INTERFACE:
                return f"the C++ kernels in {path} are from another version; install jaxops again"
            _register(width, library)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"the C++ kernels did not load ({error}); reinstall or upgrade jaxops"
    return tuple(paths)


def _register(width: str, library: ctypes.CDLL) -> None:
    for kernel in _KERNELS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxops_{kernel}"))
        jax.ffi.register_ffi_target(target(kernel, width), handler, platform="cpu")


def _find(width: str) -> str | None:
    name = f"_simd/lib/libjaxops_{width}.so"
    paths = [str(importlib.resources.files("jaxops").joinpath(name))]
    # Python started in the root of a clone imports the checkout, which holds no library.
    for distribution in importlib.metadata.distributions(name="jaxops"):
        paths.append(str(distribution.locate_file(f"jaxops/{name}")))
    return next((path for path in paths if Path(path).is_file()), None)
