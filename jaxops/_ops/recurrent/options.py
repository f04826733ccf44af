"""The options that the recurrent functions share, and their checks."""

import math
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import Tracer

from jaxops._checks import check
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.target import Target
from jaxops._ops.dense import activations
from jaxops._ops.recurrent.cells.options import CellOptions


class LoopOptions(NamedTuple):
    """Everything static about one public call."""

    op: str
    target: Target
    implementation: Implementation | None
    time_major: bool = True
    reverse: bool = False
    checkpoint_every: int | None = None
    rough_logistic: bool = False  # See `Step`.
    gpu_config: tuple[tuple[str, int], ...] = ()  # The one that `tune` is trying.
    constant_weights: bool = False  # See `are_constants`.


class Flags(NamedTuple):
    """The caller's `seq_lengths`, `mask` and `resets`."""

    lengths: Array | None = None
    mask: Array | None = None
    resets: Array | None = None


def check_cell(
    forget_bias: Any,
    cell_clip: Any,
    gate_fn: Any = "sigmoid",
    activation_fn: Any = "tanh",
    precision: Any = None,
) -> CellOptions:
    """The options of a step, normalised so that equal options share a compilation."""
    clip = 0.0 if cell_clip is None else check.number("cell_clip", cell_clip)
    return CellOptions(
        forget_bias=check.number("forget_bias", forget_bias),
        cell_clip=clip if 0 < clip < math.inf else None,
        gate_fn=activations.resolve("gate_fn", gate_fn),
        activation_fn=activations.resolve("activation_fn", activation_fn),
        precision=check.precision(precision),
    )


def sequence_axes(time_major: Any) -> tuple[str, ...]:
    return ("T", "*batch", "I") if check.boolean("time_major", time_major) else ("*batch", "T", "I")


def check_sequences(name: str, x: Any, time_major: Any) -> Array:
    """`x` as an array with an axis of time and one of features."""
    return check.ranked(name, x, sequence_axes(time_major))


def split_axes(x: Array, time_major: bool) -> tuple[int, tuple[int, ...]]:
    """The number of steps, and the batch shape."""
    return (x.shape[0], x.shape[1:-1]) if time_major else (x.shape[-2], x.shape[:-2])


def check_flags(x: Array, time_major: bool, seq_lengths: Any, mask: Any, resets: Any) -> Flags:
    steps, batch_shape = split_axes(x, time_major)
    return Flags(
        check.lengths("seq_lengths", seq_lengths, batch_shape, "the batch axes of x", steps=steps),
        check.flags("mask", mask, x.shape[:-1], "x without its last axis"),
        check.flags("resets", resets, x.shape[:-1], "x without its last axis"),
    )


def are_constants(weights: Any, x: Any) -> bool:
    """Whether a traced function closes over the weights, which lowers a threshold in `offers.py`.

    Ask before our own `jit`, inside which every array is a tracer.
    """

    def is_traced(tree: Any) -> bool:
        return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))

    return is_traced(x) and not is_traced(weights)


def check_loop(
    op: str,
    target: Target,
    implementation: Any,
    time_major: bool = True,
    reverse: Any = False,
    checkpoint_every: Any = None,
) -> LoopOptions:
    if checkpoint_every is not None:
        checkpoint_every = check.integer("checkpoint_every", checkpoint_every, at_least=1)
    implementation = check.implementation(implementation, Implementation)
    reverse = check.boolean("reverse", reverse)
    return LoopOptions(op, target, implementation, bool(time_major), reverse, checkpoint_every)
