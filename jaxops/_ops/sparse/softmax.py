"""Softmax over the entries of each row or column of a sparse matrix."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import check, dtypes, indexing
from jaxops._checks.check import INT32_MAX
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import CpuImplementation
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.plan import Offer, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.sparse import compressed, structure, summation
from jaxops._ops.sparse.compressed import Compressed, Matrix
from jaxops._ops.sparse.structure import Structure


def sparse_softmax(x: Matrix, axis: int, implementation: CpuImplementation | None) -> Matrix:
    """`jaxops.softmax` of a sparse matrix."""
    x = compressed.checked("x", x)
    check.one_of("axis", axis, (0, 1, -1, -2))
    return compressed.with_data(x, _choose_and_run(x, axis % 2, implementation, find_target(x)))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _choose_and_run(
    matrix: Compressed, axis: int, requested: CpuImplementation | None, target: Target
) -> Array:
    x = compressed.values_of(matrix)
    dtype = jnp.result_type(x, 0.0)
    x = x.astype(dtypes.accumulator(dtype))
    offer = Offer("sparse_softmax", {"floats": [x.dtype]})
    plan = choose("softmax", requested, target, (x.size, *matrix.shape), cpu=offer)
    by_indices = compressed.is_by_rows(matrix) == (axis == 0)
    static = {"inner_size": compressed.inner_size(matrix), "by_indices": by_indices}
    run = plain = functools.partial(_plain, **static)
    if plan.kernel:
        run = with_reference(functools.partial(plan.kernel, **static), plain, plan.guard(plain))
    args = plan.recorded(x), *sharding.auto_sharded(compressed.structure_of)(matrix)
    return sharding.auto_sharded(run)(*sharding.vary_alike(args)).astype(dtype)


def _plain(x: Array, indices: Array, offsets: Array, *, inner_size: int, by_indices: bool) -> Array:
    outer, inner = structure.coordinates(Structure(indices, offsets))
    real = outer != INT32_MAX
    lost = structure.is_broken(offsets, x.size) | (real & (inner >= inner_size)).any()
    groups, count = (inner, inner_size) if by_indices else (outer, offsets.size - 1)
    y = jnp.where(real, indexing.spoil(lost, x), 0)
    if 0 not in (count, x.size):
        y = _in_groups(y, groups, count)
    return indexing.spoil(lost, y)


def _in_groups(x: Array, groups: Array, count: int) -> Array:
    """The softmax of each of `count` groups. What is in none of them gets 0."""
    real, nearest = groups < count, jnp.minimum(groups, count - 1)
    shifts = jnp.full_like(x, -jnp.inf, shape=(count,))
    shifts = shifts.at[nearest].max(jnp.where(real, lax.stop_gradient(x), -jnp.inf))
    weights = jnp.exp(jnp.where(real, x - shifts[nearest], 0))
    totals = summation.scatter_add(jnp.zeros_like(shifts), groups, weights)
    total = summation.take_broadcast(totals[None], groups, groups)
    return jnp.where(real, weights / jnp.where(real, total, 1), 0)
