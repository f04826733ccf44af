"""Measure memory: what is resident, on Linux, and the temporaries that XLA counts."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks.common.timing import Contender


def set_up() -> None:
    """Call before JAX starts. Async dispatch could free one call's buffers during the next."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def mebibytes(field: str = "VmRSS") -> float:
    """The resident memory of this process, or with "VmHWM" its peak."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def peak_mebibytes(contender: Contender) -> float:
    """How far a warm call raises resident memory. XLA's own estimate is too low on a CPU."""
    for _ in range(2):
        contender()
        time.sleep(0.5)  # JAX frees large buffers late, which would hide the next call's.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = mebibytes("VmHWM")
    contender()
    return mebibytes("VmHWM") - before


def temporary_mebibytes(function: Callable[..., Any], *args: Any) -> float:
    analysis: Any = jax.jit(function).lower(*args).compile().memory_analysis()
    return analysis.temp_size_in_bytes / 2**20
