"""`batch_fc` and its gradients. The timed cases have a bias and a ReLU."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

import jaxops
from jaxops._dispatch.choice import GpuImplementation
from jaxops._dispatch.guard import Function
from jaxops._ops.dense.activations import IN_KERNELS

ACTIVATIONS = IN_KERNELS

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
SMOKE_TEST = _problem("float32", 2, 3, 8, 8)


def checks(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An odd batch in the other layout, and every activation with and without a bias."""
    small = _problem(case["dtype"], 3, 131, *((24, 40) if case["aligned"] else (11, 19)))
    return [
        {**case, "batch": case["batch"] + 1, "slot_axis": 1},
        *(
            {**small, "activation": activation, "slot_axis": int(bias), "bias": bias}
            for activation in jaxops.ACTIVATIONS
            for bias in (False, True)
        ),
    ]


def trial(case: Mapping[str, Any]) -> tuple[Function, tuple[Array | None, ...]]:
    activation, slot_axis = case.get("activation", "relu"), case.get("slot_axis", 0)
    slots, batch = case["slots"], case["batch"]
    in_features, out_features = case["in_features"], case["out_features"]
    rows = (batch, slots) if slot_axis else (slots, batch)
    shapes = (*rows, in_features), (slots, in_features, out_features), (slots, out_features)
    # These values and their sums are exact in every type, so no rounding can flip a ReLU.
    x, w, b, dy = (
        jax.random.randint(jax.random.key(seed), shape, -8, 9).astype(case["dtype"]) / 16
        for seed, shape in enumerate((*shapes, (*rows, out_features)))
    )
    b = b if case.get("bias", True) else None
    return functools.partial(step, activation=activation, slot_axis=slot_axis), (x, w, b, dy)


def step(
    implementation: GpuImplementation,
    x: Array,
    w: Array,
    b: Array | None,
    dy: Array,
    **options: Any,
) -> tuple[Array, ...]:
    layer = functools.partial(jaxops.batch_fc, implementation=implementation, **options)
    y, pullback = jax.vjp(layer, x, w, b)
    return y, *pullback(dy)
