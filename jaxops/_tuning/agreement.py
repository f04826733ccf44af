"""Compile contenders and check their results against XLA's, for `tune` and for the GPU report."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._tuning.clock import Contender, Jitted
from jaxops._tuning.jobs import Step, Steps, failure_from, gpu_step

# The error allowed in each array, relative to its norm: a few roundings of the type, or of TF32.
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 3e-3}


class ContenderSpec(NamedTuple):
    build: Callable[[], Contender]
    tolerance: float
    is_kernel: bool = False  # A kernel's program is never autotuned, which can only slow it.
    convert: Callable[[Any], Any] = lambda result: result  # To the form of XLA's result.
    select: Callable[[Any], Any] = lambda result: result  # The part of a result that must agree.


def compile_and_check(
    xla: Jitted,
    specs: Mapping[str, ContenderSpec],
    *,
    autotune: bool,
    strict: bool = False,
    norm: float = 2,
) -> Steps:
    """Returns the contenders that passed, "XLA" included, and why each of the rest was dropped.

    A failure raises instead if `strict` is set, if XLA fails, or if a kernel faults the GPU.
    """
    built, dropped, to_autotune = {}, {}, {}

    @contextlib.contextmanager
    def drop_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = failure_from(error)
            if strict or name == "XLA" or (specs[name].is_kernel and failure.fatal):
                raise
            dropped[name] = failure.reason
            built.pop(name, None)

    for name, spec in {"XLA": ContenderSpec(lambda: xla, 0), **specs}.items():
        yield Step(f"compiling {name}")
        with drop_on_failure(name):
            contender = built[name] = spec.build()
            if isinstance(contender, Jitted) and autotune and not spec.is_kernel:
                contender.lower()
                to_autotune[name] = contender
            elif isinstance(contender, Jitted):
                contender.compile()
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(xla.lower())]
    _errors.lower(shapes, shapes, norm).compile()  # Now, while no other job has to wait for it.
    for name, contender in to_autotune.items():
        yield Step(f"autotuning {name}", exclusive=True)
        with drop_on_failure(name):
            contender.compile(autotune=True)

    yield gpu_step("running XLA")
    expected = xla()
    for name, spec in specs.items():
        if name in built:
            yield gpu_step(f"running {name}")
            with drop_on_failure(name):
                actual = spec.select(spec.convert(built[name]()))
                check(actual, spec.select(expected), spec.tolerance, norm)
    return built, dropped


def check(actual: Any, expected: Any, tolerance: float, norm: float = 2) -> None:
    """Raise unless integers are equal, and floats are within `tolerance` in this norm."""
    got, wanted = jax.tree.leaves(actual), jax.tree.leaves(expected)
    shapes = [[jnp.shape(array) for array in arrays] for arrays in (got, wanted)]
    if shapes[0] != shapes[1]:
        raise ArithmeticError(f"the results have shapes {shapes[0]}, not {shapes[1]}")
    for shape, error in zip(shapes[0], jax.device_get(_errors(got, wanted, norm)), strict=True):
        if not error <= tolerance:  # A NaN error fails too.
            raise ArithmeticError(f"a result of shape {shape} is off by {error:.2g}")


@functools.partial(jax.jit, static_argnums=2)
def _errors(actual: list[Array], expected: list[Array], norm: float) -> list[Array]:
    def error(got: Array, wanted: Array) -> Array:
        if not jnp.issubdtype(wanted.dtype, jnp.floating):
            return jnp.where((got == wanted).all(), 0, jnp.inf)
        got, wanted = (array.astype(jnp.float32).ravel() for array in (got, wanted))
        difference = jnp.linalg.norm(got - wanted, norm)
        return jnp.where(difference == 0, 0, difference / jnp.linalg.norm(wanted, norm))

    return list(map(error, actual, expected))
