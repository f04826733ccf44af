"""The three sparse products, as one primitive that is its own derivative.

Take a structure, `values` [capacity], `outer` [outer, width] and `inner` [inner, width], and form

    the sum over entries e of values[e] * dot(outer[row of e], inner[indices[e]]).

Its gradient for any one of the three parts is a product of the other two:

    "outer"   sparse @ inner        a weighted gather-and-sum of rows
    "inner"   sparse.T @ outer      a scatter-add
    "values"  outer @ inner.T       sampled at the entries

So the derivatives of each, to any order, are these three again. They all keep the kernel, and none
builds an array of entries x width, which a `custom_vjp` with a plain reference could not promise.

Padding and spare entries take no part. An index past the end reads NaN, and updates nothing.
Invalid offsets, which a matrix that lost an entry has, make every result NaN.
On a mesh, call a product inside `sharding.auto_sharded`, with the partition read from outside it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.interpreters import ad, mlir

from jaxops._checks import dtypes, indexing
from jaxops._dispatch import partitioning, sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import Function
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, Plan, choose
from jaxops._dispatch.primitives import register_batching
from jaxops._dispatch.target import Target, find_mesh
from jaxops._ops.sparse import sharded, xla
from jaxops._ops.sparse.batching import batch
from jaxops._ops.sparse.primitive import (
    Contraction,
    Part,
    ProductPlan,
    contract,
    contract_p,
    touches_few,
)
from jaxops._ops.sparse.sharded import Operands
from jaxops._ops.sparse.structure import Structure, is_broken


def choose_kernel(
    op: str,
    requested: Implementation | None,
    target: Target,
    *operands: Array | None,
    entries: int,
    width: int,
    xla_wins: str | None = None,
) -> Plan:
    """The first operand is a dense one. `entries` and `width` are one device's share."""
    arrays = jax.tree.leaves(operands)
    sizes, types = [n for x in arrays for n in x.shape], [x.dtype for x in arrays]
    cpu = Offer("sparse", {"floats": types}, xla_wins)
    # The problem has one type. If the kernel would decline any, give it that one.
    dtype = next((t for t in types if t not in (jnp.float32, jnp.bfloat16, jnp.float16)), types[0])
    problem = {"dtype": dtype, "op": op, "entries": entries, "width": width}
    unknown = "the shapes are symbolic" if jax.export.is_symbolic_dim(entries) else None
    gpu = Offer("sparse", problem, xla_wins or unknown, Rule(streamed=("entries", "width")))
    return choose(op, requested, target, sizes, cpu=cpu, gpu=gpu)


def gather(
    how: ProductPlan, structure: Structure, values: Array | None, inner: Array, dtype: np.dtype
) -> Array:
    """The part "outer". With no `values`, they are all 1."""
    return _start(how, "outer", inner.shape[0], dtype, structure, values, inner)


def scatter(
    how: ProductPlan, structure: Structure, values: Any, outer: Array, size: int, dtype: np.dtype
) -> Array:
    """The part "inner", which has `size` rows."""
    return _start(how, "inner", size, dtype, structure, values, outer)


def scatter_into(how: ProductPlan, structure: Structure, outer: Array, initial: Array) -> Array:
    """`initial` plus the part "inner" for values of 1, in place where XLA can arrange it."""
    return _start(how, "inner", initial.shape[0], initial.dtype, structure, None, outer, initial)


def sample(how: ProductPlan, structure: Structure, outer: Array, inner: Array, dtype: Any) -> Array:
    """The part "values"."""
    return _start(how, "values", inner.shape[0], dtype, structure, outer, inner)


def _start(
    how: ProductPlan, want: Part, inner_size: int, dtype: Any, structure: Structure, *parts: Any
) -> Array:
    mesh = find_mesh((structure, parts))
    partition = partitioning.usable(how.partition, mesh, interpreted=how.plan.is_interpreted)
    product = Contraction(want, inner_size, dtype, how._replace(partition=partition))
    offsets = None if structure.is_bags else structure.offsets
    return contract(product, Operands(structure.indices, offsets, *parts))


# The primitive's rules.


def _abstract_eval(*bound: Any, product: Contraction) -> Any:
    operands = product.restore(bound)
    result = sharding.replicated_type(operands.second, product.shape(operands), product.dtype)
    return result, _effects_of_interpreting() if product.how.plan.is_interpreted else frozenset()


def _effects_of_interpreting() -> Any:
    """The interpreter works through ordered callbacks, an effect with no public name."""
    return jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects


def _evaluate(*bound: Array, product: Contraction) -> Array:
    operands = product.restore(bound)
    like = jax.ShapeDtypeStruct(product.shape(operands)[len(product.vmaps) :], product.dtype)
    local = functools.partial(_on_one_device, want=product.want, plan=product.how.plan)
    if product.vmaps:
        return product.mapped(lambda operands: local(operands, like))(operands)
    # To update a few rows in place, gather the batch: a psum of the results would touch every row.
    few = operands.initial is not None and touches_few(operands.indices, product.inner_size)
    return sharded.run(
        local, operands, like, product.how.partition, want=product.want, gather_batch=few
    )


def _on_one_device(
    operands: Operands, result: jax.ShapeDtypeStruct, *, want: Part, plan: Plan
) -> Array:
    indices, offsets, first, second, initial, _ = operands
    shape = result.shape
    if offsets is None:
        indices, first, second = jax.tree.map(_merge_batch_axes, (indices, first, second))
        shape = math.prod(shape[:-1]), shape[-1]
    # The implementations take an empty array for an absent one.
    offsets = jnp.zeros(0, jnp.int32) if offsets is None else offsets
    first = jnp.zeros(0, jnp.float32) if first is None else first
    sizes = (*shape, *indices.shape, *second.shape, Structure(indices, offsets).outer_size)
    symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    # Scattering into a wide copy of a narrow result is faster, unless few rows are touched, or the
    # entries are sorted anyway.
    narrow = want == "outer" or (
        want == "inner" and (plan.is_pallas or touches_few(indices, shape[0]))
    )
    like = jax.ShapeDtypeStruct(shape, result.dtype if narrow else dtypes.accumulator(result.dtype))
    start = [] if initial is None else [initial.astype(like.dtype)]

    run = _spoiled_if_broken(functools.partial(xla.contract, want=want, like=like))
    if not symbolic and 0 not in sizes:  # vmap may have changed the sizes since the plan.
        run = plan.guarded(run, want=want, like=like)
        run = _spoiled_if_broken(run) if plan.is_pallas else run  # The CPU kernel does this itself.
    return run(indices, offsets, first, second, *start).astype(result.dtype).reshape(result.shape)


def _spoiled_if_broken(product: Function) -> Function:
    def run(indices: Array, offsets: Array, *parts: Array) -> Array:
        result = product(indices, offsets, *parts)
        if offsets.size == 0:
            return result
        return indexing.replace_bad(is_broken(offsets, indices.size), result)

    return run


def _merge_batch_axes(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _differentiate(
    bound: Sequence[Array], tangents: Sequence[Any], *, product: Contraction
) -> tuple[Array, Array]:
    operands = product.restore(bound)
    d = product.restore([None if isinstance(x, ad.Zero) else x for x in tangents])
    factors = operands._replace(initial=None)
    terms = [] if d.initial is None else [d.initial]
    if d.first is not None:
        terms.append(contract(product, factors._replace(first=d.first)))
    if d.second is not None:
        if product.how.partition is None and product.want != "inner" and operands.second.size != 0:
            factors = factors._replace(column=lax.stop_gradient(operands.second)[:, 0])
        terms.append(contract(product, factors._replace(second=d.second)))
    return contract(product, operands), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *bound: Any, product: Contraction) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(bound)
    indices, offsets, first, second, initial, column = product.restore(bound)
    parts = {product.want: cotangent, **dict(zip(product.given, (first, second), strict=True))}

    def gradient(part: Part) -> Array | None:
        if not ad.is_undefined_primal(parts[part]):
            return None
        other = product._replace(want=part, dtype=parts[part].aval.dtype)
        first, second = (parts[given] for given in other.given)
        return contract(other, Operands(indices, offsets, first, second, column=column))

    d_initial = cotangent if ad.is_undefined_primal(initial) else None
    gradients = None, None, *map(gradient, product.given), d_initial, None
    return list(itertools.compress(gradients, product.present))


contract_p.def_impl(_evaluate)
contract_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(contract_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[contract_p] = _differentiate
ad.primitive_transposes[contract_p] = _transpose
register_batching(contract_p, batch)
