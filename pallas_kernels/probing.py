"""A helper for each kernel's `probes.py`.

A *probe* is a call that is lowered and never run. jaxops hashes the lowered probes to tell whether
a kernel has changed since it was tuned, so the probes should reach every branch of the kernel.
"""

from collections.abc import Callable
from typing import Any

import jax


def with_gradients(function: Callable[..., Any], *args: Any) -> Any:
    results, pullback = jax.vjp(function, *args)
    return results, pullback(results)
