"""Measure a call's peak resident memory, on Linux."""

import ctypes
import re
from pathlib import Path

import jax

from benchmarks.race import Contender


def set_up() -> None:
    """Call this before JAX starts, or a worker may free one call's buffers during the next."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def peak_mebibytes(contender: Contender) -> float:
    """How far the second call raises resident memory. XLA's own estimate is too low on a CPU."""

    def peak() -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024

    contender()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    contender()
    return peak() - before
