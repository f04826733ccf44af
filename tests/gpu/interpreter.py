"""Takes the waste out of Pallas's interpreter, and leaves what it simulates alone.

The tests of tuning start processes of their own, which run it as users do.
"""

import contextlib
import threading
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import shared_memory

from tests.support.programs import quick_compiles

_compiling = threading.Lock()


def _call_with_numpy(*args, callback, **_):
    """Each access to memory is a callback. JAX would first put its arguments on a device."""
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _to_int(x, otherwise=shared_memory._to_int):
    return x.item() if isinstance(x, np.ndarray) else otherwise(x)


def _run_block(jaxpr, consts, *args):
    """The blocks start together, so each would find the cache empty and lower the kernel."""
    with _compiling:
        run = jax.jit(thread_map._run, static_argnums=0).lower(jaxpr, consts, *args).compile()
    run(consts, *args)


@contextlib.contextmanager
def without_waste():
    with (
        mock.patch.object(callback, "io_callback_impl", _call_with_numpy),
        mock.patch.object(shared_memory, "_to_int", _to_int),
        mock.patch.object(thread_map, "_run_jaxpr", _run_block),
        quick_compiles(),
    ):
        yield
