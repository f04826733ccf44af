"""Products of sparse and dense matrices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.partitioning import Partition
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.sharding import REPLICATED
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.sparse import compressed, contraction, sharded
from jaxops._ops.sparse.compressed import Compressed, Matrix, is_by_rows
from jaxops._ops.sparse.primitive import ProductPlan
from jaxops._ops.sparse.structure import Structure, broken_if


def sparse_matmul(
    a: ArrayLike | Compressed,
    b: ArrayLike | Compressed,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """The dense product `a @ b`, where one side is a `CSR` or a `CSC`.

    Transposing a sparse matrix with `.T` is free. What is not stored takes no part, so it never
    turns an infinity on the dense side into NaN. A pattern, which is a matrix whose `data` is None,
    takes the dense side's type.

    Args:
        a: A sparse matrix `[M, K]`, or a dense `[..., K]`.
        b: A dense `[K]` or `[..., K, N]`, or a sparse matrix `[K, N]`.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    >>> s = jaxops.CSR.from_coo([2.0, 3.0], rows=[0, 1], cols=[2, 0], shape=(2, 3))
    >>> jaxops.sparse_matmul(s, jnp.array([1.0, 10.0, 100.0])).tolist()
    [200.0, 3.0]
    >>> jaxops.sparse_matmul(jnp.array([[1.0, 10.0]]), s).tolist()
    [[30.0, 0.0, 2.0]]
    """
    check.implementation(implementation, Implementation)
    if isinstance(a, Compressed) == isinstance(b, Compressed):
        raise TypeError(
            "one of a and b must be a jaxops.CSR or CSC and the other dense, "
            f"got {type(a).__name__} and {type(b).__name__}"
        )
    if isinstance(a, Compressed):
        sparse = a = compressed.checked("a", a)
        dense = b = check.ranked("b", b, ("*batch", "K"))
        contracted = 1, max(dense.ndim - 2, 0)
    else:
        dense = a = check.ranked("a", a, ("*batch", "K"))
        sparse = b = compressed.checked("b", b)
        contracted = 0, dense.ndim - 1
    if sparse.shape[contracted[0]] != dense.shape[contracted[1]]:
        raise ValueError(f"a must have as many columns as b has rows, got {a.shape} and {b.shape}")
    compressed.check_intact("a" if sparse is a else "b", sparse, sparse.data, dense)
    return _multiply(sparse, dense, contracted, implementation, find_target((sparse, dense)))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _multiply(
    sparse: Compressed,
    dense: Array,
    contracted: tuple[int, int],
    requested: Implementation | None,
    target: Target,
) -> Array:
    """Contract an axis of `sparse` with one of `dense`. The other axis of `sparse` replaces it."""
    sparse_axis, axis = contracted
    size, gathers = sparse.shape[1 - sparse_axis], is_by_rows(sparse) == (sparse_axis == 1)
    dtype = _product_type(*jax.tree.leaves((sparse.data, dense)))
    values = None if sparse.data is None else sparse.data.astype(dtypes.accumulator(dtype))
    dense = _as_operand(dense, dtype)
    structure = _structure(sparse, reads_nan=gathers and jnp.issubdtype(dtype, jnp.floating))
    batch = sharding.batch_spec(target.mesh, dense, range(axis))
    local = sharding.local_shape(target.mesh, dense.shape, batch)
    width = math.prod(local[:axis] + local[axis + 1 :])
    plan = contraction.choose_kernel(
        "sparse_matmul", requested, target, dense, values, entries=sparse.capacity, width=width
    )
    names = sharded.INNER if gathers else ("outer", "width")
    partition = partitioning.explicit_partition(target.mesh, (dense, names if axis == 0 else ()))
    how = _product_plan(plan, partition, target)

    def multiply(structure: Structure, values: Array | None, dense: Array) -> Array:
        dense = jnp.moveaxis(dense, axis, 0)
        flat = dense.reshape(dense.shape[0], math.prod(dense.shape[1:]))
        if gathers:
            sums = contraction.gather(how, structure, values, flat, dtype)
        else:
            sums = contraction.scatter(how, structure, values, flat, size, dtype)
        return jnp.moveaxis(sums.reshape(size, *dense.shape[1:]), 0, axis)

    if axis == 0:  # `dense` may be a table, so keep its rows sharded as they are.
        spec = PartitionSpec(None, *sharding.explicit_spec(dense)[1:])
        run = sharding.auto_sharded(multiply, spec)
    else:
        spec = PartitionSpec(*batch)
        run = sharding.per_device(multiply, (REPLICATED, REPLICATED, spec), spec)
    return run(structure, values, plan.recorded(dense))


def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: Matrix,
    *,
    implementation: Implementation | None = None,
) -> Matrix:
    """The product `a @ b`, computed only where `pattern` has entries.

    Args:
        a: `[M, K]`.
        b: `[K, N]`.
        pattern: A sparse matrix `[M, N]`, whose values are ignored.
        implementation: "xla", "simd", "pallas", "interpret", or None for the best.

    Returns:
        A matrix with the structure of `pattern`. Every entry holds the product at its position,
        so a repeated entry does too. Spare entries hold zero.

    >>> diagonal = jaxops.CSR.fromdense(jnp.eye(2))
    >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jaxops.sampled_matmul(a, a.T, diagonal).todense().tolist()
    [[5.0, 0.0], [0.0, 25.0]]
    """
    check.implementation(implementation, Implementation)
    pattern = compressed.checked("pattern", pattern)
    rows, cols = pattern.shape
    a = check.ranked("a", a, ("M", "K"))
    a = check.shaped("a", a, (rows, a.shape[1]), "[M, K], for a pattern [M, N]")
    b = check.shaped("b", b, (a.shape[1], cols), "[K, N], for a [M, K] and a pattern [M, N]")
    compressed.check_intact("pattern", pattern, a, b)
    data = _sample(a, b, pattern, implementation, find_target((a, b, pattern)))
    return compressed.with_data(pattern, data)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sample(
    a: Array, b: Array, pattern: Compressed, requested: Implementation | None, target: Target
) -> Array:
    dtype = _product_type(a, b)
    a, b = _as_operand(a, dtype), _as_operand(b, dtype)
    structure = _structure(pattern, reads_nan=jnp.issubdtype(dtype, jnp.floating))
    plan = contraction.choose_kernel(
        "sampled_matmul", requested, target, a, b, entries=pattern.capacity, width=a.shape[1]
    )

    a = plan.recorded(a)
    outer, inner = (a, b.T) if is_by_rows(pattern) else (b.T, a)
    partition = partitioning.explicit_partition(target.mesh, (inner, sharded.INNER))
    how = _product_plan(plan, partition, target)
    sample = functools.partial(contraction.sample, how, dtype=dtype)
    return sharding.auto_sharded(sample)(structure, outer, inner)


def _product_plan(plan: Plan, partition: Partition | None, target: Target) -> ProductPlan:
    """A GPU takes a `vmap` over heads as one tall matrix, which is one launch."""
    return ProductPlan(plan, partition, keeps_vmaps=target.platform == "cpu" and not plan.is_pallas)


@sharding.auto_sharded
def _structure(matrix: Compressed, *, reads_nan: bool) -> Structure:
    """Unless an index past the end reads NaN, a product would drop it. So break the offsets."""
    indices, offsets = compressed.structure_of(matrix)
    if not reads_nan:
        offsets = broken_if(compressed.has_index_past_the_end(matrix), offsets)
    return Structure(indices, offsets)


def _as_operand(dense: Array, dtype: np.dtype) -> Array:
    """A narrower float is widened as it is read, with no copy."""
    fits = jnp.issubdtype(dense.dtype, jnp.floating) and dense.itemsize <= dtype.itemsize
    return dense if fits else dense.astype(dtype)


def _product_type(*operands: Any) -> np.dtype:
    """As in `jnp`, except that booleans are counted."""
    return jnp.result_type(*operands, 0)
