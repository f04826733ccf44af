"""A `vmap` of a sparse product is one product: wider, taller, or one for each head."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._checks import check, indexing
from jaxops._dispatch import sharding
from jaxops._dispatch.target import find_mesh
from jaxops._ops.sparse.primitive import Contraction, contract, leading_axes, touches_few
from jaxops._ops.sparse.sharded import Operands
from jaxops._ops.sparse.structure import is_broken, stack

_MOST_XLA_HEADS = 32  # On XLA, each head holds a chunk of entries x width.


def batch(
    bound: Sequence[Array], dims: Sequence[int | None], *, product: Contraction
) -> tuple[Array, int]:
    operands, axes = product.restore(bound), product.restore(dims)
    if axes.column is not None:
        operands = operands._replace(column=jnp.take(operands.column, 0, axes.column))
    only_dense = product.want != "values" and all(axis is None for axis in axes[:3])
    # Either the structure is copied or `inner` is transposed. Pick the smaller of the two.
    if only_dense and not product.vmaps and not touches_few(operands.indices, product.inner_size):
        result = _batch_as_width(operands, axes, product)
        return result, result.ndim - 2
    if _has_heads(operands, axes, product):
        return _batch_as_heads(operands, axes, product), 0
    if product.vmaps:  # Undo the inner `vmap`s, since this one must merge its axis with the rows.
        how = product.how._replace(keeps_vmaps=False)
        one = functools.partial(contract, product._replace(vmaps=(), how=how))
        return jax.vmap(product.mapped(one), (axes,))(operands), 0
    return _batch_as_rows(operands, axes, product), 0


def _has_heads(operands: Operands, axes: Any, product: Contraction) -> bool:
    """Whether examples share a structure, and it pays to keep their axis and not copy it."""
    is_local = product.how.partition is not None and sharding.is_local(find_mesh(operands))
    if not (product.how.keeps_vmaps and is_local) or operands.offsets is None:
        return False
    if not product.vmaps and _maps_structure(axes):
        return False
    mapped = jax.eval_shape(functools.partial(_with_leading_axis, axes=axes), operands)
    count = math.prod(mapped.second.shape[:-2])
    outer_size = mapped.offsets.shape[-1] - 1
    if any(map(jax.export.is_symbolic_dim, (count, outer_size, product.inner_size))):
        return False
    # A shared `inner` is copied for each head, and so is its gradient. A table is too large.
    is_table = product.want != "inner" and axes.second is None and product.inner_size > outer_size
    return not is_table and (product.how.plan.implementation == "simd" or count <= _MOST_XLA_HEADS)


def _batch_as_heads(operands: Operands, axes: Any, product: Contraction) -> Array:
    product = product._replace(vmaps=(_maps_structure(axes), *product.vmaps))
    return contract(product, _with_leading_axis(operands, axes))


def _with_leading_axis(operands: Operands, axes: Any) -> Operands:
    return jax.vmap(lambda xs: xs, (axes,), leading_axes(_maps_structure(axes)))(operands)


def _maps_structure(axes: Any) -> bool:
    return axes.indices is not None or axes.offsets is not None


def _batch_as_width(operands: Operands, axes: Any, product: Contraction) -> Array:
    """One sparse matrix times many dense ones is one wider product."""
    dense = jax.vmap(lambda *xs: xs, axes[3:5], -2)(*operands[3:5])
    second, initial = jax.tree.map(lambda x: lax.collapse(x, x.ndim - 2), dense)
    result = contract(product, operands._replace(second=second, initial=initial))
    return result.reshape(*result.shape[:-1], *dense[0].shape[-2:])


def _batch_as_rows(operands: Operands, axes: Any, product: Contraction) -> Array:
    """Many sparse matrices are one taller one. If they share `inner`, it has one gradient."""
    shared = product.want != "inner" and axes.second is None  # A given `inner` is the second part.
    out_axes = (0, 0, 0, None, 0) if shared else 0
    mapped = Operands(*jax.vmap(lambda *xs: xs, axes[:5], out_axes)(*operands[:5]))
    indices, offsets = mapped[:2]
    count = indices.shape[0]
    inner_size = product.inner_size if shared else count * product.inner_size
    for size in indices.size, 0 if offsets is None else offsets.size, inner_size:
        check.within_int32("under vmap, the number of entries or rows in all", size)
    if shared and offsets is None:  # The batch axes of bags stay apart, and so stay sharded.
        return contract(product, mapped._replace(column=operands.column))

    structure = stack(indices, offsets, None if shared else product.inner_size)
    merge = functools.partial(jax.tree.map, lambda part: lax.collapse(part, 0, 2))
    parts: Any = (
        (merge(mapped.first), mapped.second, None, operands.column) if shared else merge(mapped[2:])
    )
    stacked = Operands(structure.indices, None if offsets is None else structure.offsets, *parts)
    result = contract(product._replace(inner_size=inner_size), stacked)
    result = result.reshape(count, *product.shape(jax.tree.map(_one_of, mapped)))
    if offsets is None:
        return result
    spoil = jax.vmap(lambda offsets, x: indexing.spoil(is_broken(offsets, indices.shape[1]), x))
    return spoil(offsets, result)


def _one_of(batch: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(batch.shape[1:], batch.dtype)
