"""Use a caller's own function under one of our `jit`s.

`jit` caches by a static function's identity, but the function may read something that has changed
since the last call, or may close over a tracer. So we trace it at each call, and add what it now
computes to the cache's key. The jaxpr is not run: we call the function at other shapes too.

An operation that is cheap to run eagerly needs none of this. It calls the function outside `jit`.
"""

import pickle
from typing import Any

import jax
from jax.core import Tracer

from jaxops._dispatch.guard import ClosedJaxpr, Function, PyTree

Snapshot = bytes | None  # None if the function closes over a tracer.


def snapshot(function: Function, *args: PyTree) -> Snapshot:
    """What `function(*args)` computes now: its jaxpr, and the values that it closes over."""
    # The lambda keeps the function, and so its tracers, out of JAX's caches.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*args)
    if any(isinstance(constant, Tracer) for constant in traced.consts):
        return None
    return pickle.dumps((str(traced), _constants(traced)))


def jit(function: Function, *static_argnames: str) -> Function:
    """`jax.jit`, with a `Snapshot` as a new first argument."""

    def keyed(snapshot: bytes, *args: PyTree, **static: Any) -> PyTree:
        return function(*args, **static)

    keyed.__name__ = function.__name__  # For profiles and jaxprs.
    cached = jax.jit(keyed, static_argnums=0, static_argnames=static_argnames)

    def run(snapshot: Snapshot, *args: PyTree, **static: Any) -> PyTree:
        if snapshot is None:  # A `jit` for this call alone, so that no cache keeps the tracer.
            return jax.jit(lambda *args: function(*args, **static))(*args)
        return cached(snapshot, *args, **static)

    return run


def _constants(traced: ClosedJaxpr) -> list[Any]:
    """A nested `jit` keeps its own constants."""
    params = (param for equation in traced.jaxpr.eqns for param in equation.params.values())
    return [traced.consts, *(_constants(param) for param in params if hasattr(param, "consts"))]
