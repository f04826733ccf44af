"""Softmax over each sequence of a flat array."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes, ids
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import CpuImplementation
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.plan import Offer, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.sparse import summation


def sequence_softmax(
    x: ArrayLike, offsets: ArrayLike, *, implementation: CpuImplementation | None = None
) -> Array:
    """The softmax of each sequence `x[offsets[s] : offsets[s + 1]]`.

    A NaN or an infinity affects only its own sequence.

    Args:
        x: Scores `[N]`. For several sets of scores, such as attention heads, use `jax.vmap`.
        offsets: Ascending integers `[S + 1]` between 0 and N. Sequences may be empty.
        implementation: "xla", "simd", or None for the best.

    Returns:
        `[N]`, with zeros at the positions before the first offset and from the last one on.

    >>> jaxops.sequence_softmax(jnp.zeros(4), [0, 1, 1, 3]).tolist()
    [1.0, 0.5, 0.5, 0.0]
    """
    check.implementation(implementation, CpuImplementation)
    x = check.ranked("x", x, ("N",))
    check.within_int32("the length of x", x.size)
    offsets = ids.offsets("offsets", offsets, x.size)
    return _choose_and_run(x, offsets, implementation, find_target((x, offsets)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _choose_and_run(
    x: Array, offsets: Array, requested: CpuImplementation | None, target: Target
) -> Array:
    dtype = jnp.result_type(x, 0.0)
    x = x.astype(dtypes.accumulator(dtype))
    op, sizes = "sequence_softmax", (x.size, offsets.size)
    plan = choose(op, requested, target, sizes, cpu=Offer(op, {"floats": [x.dtype]}))
    run = with_reference(plan.kernel, _plain, plan.guard(_plain)) if plan.kernel else _plain
    run = sharding.auto_sharded(run, jax.typeof(x).sharding.spec)
    args = plan.recorded(x), ids.reported_offsets("offsets", offsets, x.size)
    return run(*sharding.vary_alike(args)).astype(dtype)


def _plain(x: Array, offsets: Array) -> Array:
    if x.size == 0:
        return x
    # Treat the values before the first offset, and those after the last, as sequences of zeros.
    sequence, count = ids.segments(offsets, x.size) + 1, offsets.size + 1
    inside = (sequence > 0) & (sequence < offsets.size)
    x = jnp.where(inside, x, 0)
    largest = jax.ops.segment_max(lax.stop_gradient(x), sequence, count, indices_are_sorted=True)
    weights = jnp.exp(x - summation.take_sorted(largest, sequence))
    totals = summation.segment_sum(weights, sequence, count)
    return jnp.where(inside, weights / summation.take_sorted(totals, sequence), 0)
