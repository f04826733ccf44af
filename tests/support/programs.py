"""Look inside programs: which kernels they call, what they save, and when they compile."""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.monitoring
from jax._src import compiler

BOTH_PASSES = {"forward", "backward"}

# Compiler options for tests of what we trace, not of what XLA makes of it: compiling takes most of
# the suite's time, and these cut it several times over.
QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False
quick_jit = functools.partial(jax.jit, compiler_options=QUICK)


def quick_compiles():
    """A context in which everything is compiled with `QUICK`, eager operations included."""
    get_options = compiler.get_compile_options

    def get_quick_options(*args, env_options_overrides=None, **kwargs):
        overrides = QUICK | (env_options_overrides or {})
        return get_options(*args, env_options_overrides=overrides, **kwargs)

    return mock.patch.object(compiler, "get_compile_options", get_quick_options)


@contextlib.contextmanager
def small_tiles():
    """Cut even a tiny output layer into tiles, of up to 3 rows and 12 scores on each device.

    JAX caches by shape, so give a call in here a shape that no call outside has.
    """
    with (
        mock.patch.multiple("jaxops._ops.dense.tiles", _CPU_TILE=12, _FEW_TILES=0),
        mock.patch("jaxops._ops.losses.linear_cross_entropy._MOST_ROWS", 3),
        mock.patch("jaxops._ops.top_k.matmul._MOST_ROWS", 3),
    ):
        yield


def simd_passes(text):
    """The passes of the SIMD time loop that are called in a lowered or compiled program."""
    return set(re.findall(r'(?:@|custom_call_target=")jaxops_recurrent_(forward|backward)', text))


def saved_numbers(function, *args):
    """How many floating-point numbers the backward pass of `function` keeps."""
    pullback = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args)
    return sum(leaf.size for leaf in jax.tree.leaves(pullback) if leaf.dtype.kind not in "biu")


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an entry for each compilation."""
    events = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
