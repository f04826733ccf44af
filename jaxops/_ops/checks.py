"""Argument checks. Each error names the argument, what was expected and what came."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.debug_check import debug_checked

Shape = tuple[int, ...]
PrecisionLike = lax.Precision | str | None


def array(name: str, value: Any) -> Array:
    """`value` as a JAX array of booleans, integers or real floats."""
    if not isinstance(value, Array):
        try:
            value = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"{name} must be an array of numbers, got {type(value).__name__}"
            ) from error
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def shaped(name: str, value: Any, shape: Shape, meaning: str) -> Array:
    """`value` as an array of exactly this shape. `meaning` says where the shape comes from."""
    value = array(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {value.shape}")
    return value


def ranked(name: str, value: Any, axes: Sequence[str]) -> Array:
    """`value` as an array with these axes. One named like "*batch" stands for any number."""
    value = array(name, value)
    fixed = sum(not axis.startswith("*") for axis in axes)
    if value.ndim < fixed or value.ndim > fixed == len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {value.shape}")
    return value


def flags(name: str, value: Any, shape: Shape, meaning: str) -> Array | None:
    """An optional array of booleans."""
    if value is None:
        return None
    value = shaped(name, value, shape, meaning)
    if value.dtype != bool and value.size != 0:
        raise TypeError(f"{name} must be boolean, got dtype {value.dtype}; try {name} != 0")
    return value.astype(bool)


def lengths(name: str, value: Any, shape: Shape, meaning: str, *, steps: int) -> Array | None:
    """Optional integer lengths. Host values are range-checked here, before JAX narrows them."""
    if value is None:
        return None
    on_host = not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    if on_host and not jax.export.is_symbolic_dim(steps):
        host = np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)
        if host.dtype.kind in "iu" or all(isinstance(n, numbers.Integral) for n in host.flat):
            outside = host[(host < 0) | (host > steps)]
            if outside.size:
                raise ValueError(f"{name} must be between 0 and {steps}, got {outside[0]}")
    value = shaped(name, value, shape, meaning)
    if not jnp.issubdtype(value.dtype, jnp.integer) and value.size != 0:
        raise TypeError(f"{name} must hold integers, got dtype {value.dtype}")
    return value


def steps_within(name: str, lengths: Array, steps: int) -> Array:
    """Booleans [steps, *lengths.shape]. Lengths outside [0, steps] clamp, and tell `checkify`."""
    if lengths.dtype.itemsize < 4:  # Too narrow to be compared with any number of steps.
        lengths = lengths.astype(jnp.int32)
    message = f"{name} must be between 0 and {steps}"
    lengths = debug_checked(lengths, lambda n: (n >= 0) & (n <= steps), message)
    time = jnp.arange(steps, dtype=lengths.dtype)
    return time.reshape(steps, *[1] * lengths.ndim) < lengths[None]


def integer(name: str, value: Any, *, at_least: int | None = None) -> int:
    """A static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, got {_describe(value)}")
    value = operator.index(value)
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    return value


def number(name: str, value: Any) -> float:
    """A static real number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {_describe(value)}")
    if np.isnan(float(value)):
        raise ValueError(f"{name} must be a number, got nan")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    """A static True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")
    return bool(value)


def one_of(name: str, value: Any, options: Sequence[Any]) -> None:
    """Check a static option, which is a string, an integer or None."""
    expected = f"{name} must be one of {', '.join(map(repr, options))}, got {_describe(value)}"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral | None):
        raise TypeError(expected)
    if value not in options:
        raise ValueError(expected)


def float_dtype(name: str, value: Any) -> np.dtype:
    """A floating-point dtype, narrowed to 32 bits unless JAX is in 64-bit mode."""
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point dtype, got {value!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


def precision(value: Any) -> lax.Precision | None:
    """The precision of a matrix product."""
    if value is None or isinstance(value, lax.Precision):
        return value
    expected = "precision must be None, a lax.Precision or the name of one, such as 'highest'"
    if not isinstance(value, str):
        raise TypeError(f"{expected}, got {value!r}")
    try:
        return lax.Precision(value)
    except ValueError:
        raise ValueError(f"{expected}, got {value!r}") from None


def _describe(value: Any) -> str:
    if isinstance(value, Array):
        return "a JAX array (the argument is static: under jit, list it in static_argnames)"
    return repr(value)
