"""Chooses which of the compiled libraries to call, or says why none can be."""

import functools
import os
import platform
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxops._simd import loading
from jaxops._simd.loading import target as target

FLOATS = ("float32", "bfloat16", "float16")
# The widths that each value of `--xla_cpu_max_isa` rules out. XLA's other values allow them all.
_ABOVE_CAP = {"SSE4_2": ("avx2", "avx512"), "AVX": ("avx2", "avx512"), "AVX2": ("avx512",)}
_lock = threading.Lock()


class SimdConfig(NamedTuple):
    """The configuration of a kernel that schedules its own work: just which library to call."""

    width: str  # One of `widths()`.


def widest(*, floats: Sequence[np.dtype] = ()) -> SimdConfig | str:
    """The best library for this processor and these operands, or the reason why there is none."""
    for dtype in floats:
        if dtype.name not in FLOATS:
            return f"the SIMD kernel takes {', '.join(FLOATS)}, not {dtype.name}"
    return unavailable() or SimdConfig(widths()[0])


def widths() -> tuple[str, ...]:
    """The vector widths that are built, and that this processor and XLA allow, widest first."""
    loaded = _load()
    if isinstance(loaded, str):
        return ()
    return tuple(width for width in loaded.by_width if width not in _ABOVE_CAP.get(_cap(), ()))


def unavailable() -> str | None:
    """Why the kernels cannot be used, or None if they can."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def describe() -> str:
    """One line on the state of the kernels."""
    loaded = _load()
    if isinstance(loaded, str):
        return f"unavailable: {loaded}"
    width = widths()[0]
    baseline = {"x86_64": "SSE2", "aarch64": "NEON", "arm64": "NEON"}.get(platform.machine())
    name = {"avx512": "AVX-512", "avx2": "AVX2"}.get(width, baseline or "portable")
    capped = "" if widths() == tuple(loaded.by_width) else f", under --xla_cpu_max_isa={_cap()}"
    return f"{name}{capped} ({loading.path(loaded.folder, width)})"


def _load() -> loading.Libraries | str:
    try:
        # Once the backend has started, a refusal of the library cannot take it down.
        jax.devices("cpu")
    except RuntimeError as error:
        return f"JAX cannot start its CPU backend: {error}"
    with _lock:
        return loading.register()


@functools.cache
def _cap() -> str:
    """XLA's limit on the instruction set. As XLA does, read it once the backend starts."""
    flags = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(flags):  # noqa: PTH113, as Path raises on a name that is too long.
        flags = Path(flags).read_text(errors="replace")
    values = re.findall(r"(?<!\S)--xla_cpu_max_isa=(\S*)", flags)
    return values[-1].strip("'\"").upper() if values else ""
