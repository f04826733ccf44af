"""One-line displays of records, which may hold anything that JAX puts in a pytree."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

_MOST_VALUES_SHOWN = 8


def brief(leaf: Any) -> str:
    """An array's type and shape, unless it has few enough values to show. Else the usual `repr`."""
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return repr(leaf)
    if isinstance(leaf, Tracer | jax.ShapeDtypeStruct) or leaf.size > _MOST_VALUES_SHOWN:
        return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    return " ".join(repr(leaf).split())


def brief_repr(record: Any) -> str:
    """A `__repr__` for a named tuple, which keeps every field `brief`."""
    fields = ", ".join(f"{name}={brief(leaf)}" for name, leaf in record._asdict().items())
    return f"{type(record).__name__}({fields})"
