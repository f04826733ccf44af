"""`batch_fc` with a bias and a ReLU, and its three gradients."""

import functools
from typing import Any

import jax
from jax import Array

import jaxops
from jaxops._dispatch.choice import GpuImplementation
from jaxops._dispatch.guard import Function

# Slots, batch, and features in and out.
_SIZES = [
    (2, 4, 8, 8),
    (16, 256, 32, 32),
    (16, 32, 256, 256),
    (16, 1024, 128, 128),
    (1, 65536, 64, 64),
    (2048, 4, 64, 64),
    (128, 8192, 8, 8),
    (128, 2048, 64, 64),
    (64, 2048, 128, 128),
    (32, 2048, 256, 256),
    (64, 2048, 256, 16),
    (64, 2048, 16, 256),
    (16, 256, 11, 11),
    (128, 4096, 11, 19),
    (64, 2048, 101, 50),
]


def _problem(dtype: str, *sizes: int) -> dict[str, Any]:
    names = "slots", "batch", "in_features", "out_features"
    aligned = all(features % 8 == 0 for features in sizes[2:])
    return {"dtype": dtype, **dict(zip(names, sizes, strict=True)), "aligned": aligned}


PROBLEMS = [_problem(t, *sizes) for t in ("bfloat16", "float16", "float32") for sizes in _SIZES]
REHEARSAL = _problem("float32", 2, 3, 8, 8)


def trial(
    problem: dict[str, Any], activation: str = "relu", slot_axis: int = 0
) -> tuple[Function, tuple[Array, ...]]:
    slots, batch = problem["slots"], problem["batch"]
    in_features, out_features = problem["in_features"], problem["out_features"]
    rows = (batch, slots) if slot_axis else (slots, batch)
    shapes = (*rows, in_features), (slots, in_features, out_features), (slots, out_features)
    # Every type holds these and sums them exactly. Rounding could tip a ReLU the other way.
    x, w, b, dy = (
        jax.random.randint(jax.random.key(seed), shape, -8, 9).astype(problem["dtype"]) / 16
        for seed, shape in enumerate((*shapes, (*rows, out_features)))
    )
    return functools.partial(step, activation=activation, slot_axis=slot_axis), (x, w, b, dy)


def step(
    implementation: GpuImplementation, x: Array, w: Array, b: Array, dy: Array, **options: Any
) -> tuple[Array, ...]:
    layer = functools.partial(jaxops.batch_fc, implementation=implementation, **options)
    y, pullback = jax.vjp(layer, x, w, b)
    return y, *pullback(dy)
