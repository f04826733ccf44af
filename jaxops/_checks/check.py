"""Argument checks. Each error names the argument, what was expected and what came."""

import contextlib
import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxops._checks import dtypes
from jaxops._checks.debug_check import debug_checked

Shape = tuple[int, ...]
PrecisionLike = lax.Precision | str | None

INT32_MAX = 2**31 - 1
_REAL_KINDS = jnp.floating, jnp.integer, np.bool_
_X64_ADVICE = "; for 64-bit integers, call jax.config.update('jax_enable_x64', True)"


def array(name: str, value: Any) -> Array:
    """`value` as a JAX array of booleans, integers or real floats."""
    if not isinstance(value, Array):
        not_masked(name, value)
        integers_fit(name, value)
        try:
            value = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"{name} must be an array of numbers, got {type(value).__name__}"
            ) from error
    if not any(jnp.issubdtype(value.dtype, kind) for kind in _REAL_KINDS):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def arrays(name: str, values: Any) -> list[Array]:
    """A list or tuple of one array or more."""
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list or tuple of arrays, got {type(values).__name__}")
    if not values:
        raise ValueError(f"{name} must hold at least one array, got none")
    return [array(f"{name}[{i}]", x) for i, x in enumerate(values)]


def not_masked(name: str, value: Any) -> None:
    """A conversion would drop the mask, and use the values that it hides."""
    if _holds(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} must not be a masked array; fill in its missing values with .filled()"
        )


def is_on_host(value: Any) -> bool:
    """Whether nothing in this pytree is a JAX array yet."""
    return not _holds(value, Array)


def is_known(value: Any) -> bool:
    """Whether this array can be read now: it is not traced, and no part is in another process."""
    if isinstance(value, Tracer):
        return False
    return not isinstance(value, Array) or value.is_fully_addressable or value.is_fully_replicated


def host_integers(value: Any) -> np.ndarray | None:
    """`value` as an exact NumPy array, if it holds integers and is not yet a JAX array."""
    if _holds(value, Array | np.ma.MaskedArray):
        return None
    try:
        host = np.asarray(value)
    except (TypeError, ValueError):  # `array` raises the error.
        return None
    if host.dtype.kind in "fO" and isinstance(value, int | list | tuple):
        host = np.asarray(value, object)  # Python's integers may fit no NumPy type.
        return host if all(isinstance(n, numbers.Integral) for n in host.flat) else None
    return host if host.dtype.kind in "iu" else None


def first_outside(host: np.ndarray, lowest: int, highest: Any) -> int | None:
    """The first of these integers that is not in [lowest, highest], if there is one."""
    if host.size == 0 or lowest <= int(host.min()) <= int(host.max()) <= highest:
        return None
    return int(host[(host < lowest) | (host > highest)][0])


def integers_fit(name: str, value: Any, dtype: np.dtype | None = None) -> None:
    """Check host integers against `dtype`, or else the type that JAX will give them.

    JAX would silently keep their low bits.
    """
    host = host_integers(value)
    if host is None:
        if isinstance(value, list | tuple) and _holds(value, Array):
            for item in value:
                integers_fit(name, item, dtype)
        return
    if dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(host.dtype if hasattr(value, "dtype") else int)
    if not jnp.issubdtype(dtype, jnp.integer):
        return
    if (outside := first_outside(host, *dtypes.extremes(dtype).tolist())) is not None:
        advice = _X64_ADVICE if dtype.itemsize == 4 else ""
        raise ValueError(f"{name} holds {outside}, which does not fit {dtype}{advice}")


def _holds(value: Any, kind: Any) -> bool:
    return any(isinstance(leaf, kind) for leaf in jax.tree.leaves(value))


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


def broadcasting(name: str, value: Any, shape: Shape, owner: str) -> Array:
    """`value` as an array that broadcasts to `shape`, which is that of `owner`."""
    value = array(name, value)
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} must broadcast to {shape}, the shape of {owner}, got {value.shape}"
        )
    return value


def scalar(name: str, value: Any, dtype: np.dtype) -> Array | np.ndarray:
    """A scalar for an array of `dtype`. A host value is cast here, or JAX might round it first."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        not_masked(name, value)
        value = value.item()
    if not isinstance(value, int | float):
        return shaped(name, value, (), "a scalar")
    if not jnp.issubdtype(dtype, jnp.integer):
        if sys.float_info.max < abs(value) < math.inf:
            raise ValueError(f"{name} must fit {dtype}, got an integer that no float can hold")
        return np.asarray(float(value)).astype(dtype)
    lowest, highest = dtypes.extremes(dtype).tolist()
    is_finite = abs(value) < math.inf
    if not (is_finite and lowest <= math.trunc(value) <= highest):
        narrowed = is_finite and dtype.itemsize == 4 and not jax.config.read("jax_enable_x64")
        raise ValueError(f"{name} must fit {dtype}, got {value}{_X64_ADVICE * narrowed}")
    return np.asarray(math.trunc(value), dtype)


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
    host = None if jax.export.is_symbolic_dim(steps) else host_integers(value)
    if host is not None and (outside := first_outside(host, 0, steps)) is not None:
        raise ValueError(f"{name} must be between 0 and {steps}, got {outside}")
    return integers(name, shaped(name, value, shape, meaning))


def integers(name: str, value: Any) -> Array:
    """`value` as an array of integers, or as an empty one of any type."""
    value = array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer) and value.size != 0:
        raise TypeError(f"{name} must hold integers, got dtype {value.dtype}")
    return value


def steps_within(name: str, lengths: Array, steps: int) -> Array:
    """Booleans [steps, *lengths.shape]. A length outside [0, steps] is clamped and reported."""
    if lengths.dtype.itemsize < 4:  # Too narrow to be compared with any number of steps.
        lengths = lengths.astype(jnp.int32)
    message = f"{name} must be between 0 and {steps}"
    lengths = debug_checked(lengths, (lengths >= 0) & (lengths <= steps), message)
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


def size(name: str, value: Any) -> Any:
    """The static size of an axis, which may be symbolic."""
    return value if jax.export.is_symbolic_dim(value) else integer(name, value, at_least=0)


def axis(name: str, value: Any, x: Array) -> int:
    """One of the axes of `x`, counted from the first."""
    if not -x.ndim <= integer(name, value) < x.ndim:
        raise ValueError(f"{name} must name an axis of an array of shape {x.shape}, got {value}")
    return operator.index(value) % x.ndim


def within_int32(what: str, size: int) -> None:
    """Check a size that int32 indices must reach. `what` describes it for the error."""
    if not jax.export.is_symbolic_dim(size) and size > INT32_MAX:
        raise ValueError(f"{what} must be at most {INT32_MAX}, the limit of int32, got {size}")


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


def implementation(value: Any, accepted: Any) -> Any:
    """None, or a name in the `Literal` type that the operation's signature has."""
    if value is not None:  # A shortcut: checks take most of a small eager call's time.
        one_of("implementation", value, (None, *get_args(accepted)))
    return value


def one_of(name: str, value: Any, options: Sequence[Any]) -> None:
    """Check a static option, which is a string, an integer or None."""
    expected = f"{name} must be one of {', '.join(map(repr, options))}, got {_describe(value)}"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral | None):
        raise TypeError(expected)
    if value not in options:
        raise ValueError(expected)


def float_dtype(name: str, value: Any) -> np.dtype:
    return _dtype(name, value, [jnp.floating], "floating-point")


def real_dtype(name: str, value: Any) -> np.dtype:
    return _dtype(name, value, _REAL_KINDS, "boolean, integer or real float")


def _dtype(name: str, value: Any, kinds: Sequence[Any], described: str) -> np.dtype:
    """The dtype, narrowed to 32 bits unless JAX is in 64-bit mode."""
    with contextlib.suppress(TypeError):
        if any(jnp.issubdtype(jnp.dtype(value), kind) for kind in kinds):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    raise TypeError(f"{name} must be a {described} dtype, got {value!r}")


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
