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
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._dispatch import plan as planning
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.plan import Offer, Plan
from jaxops._dispatch.target import Target
from jaxops._ops import checks, dtypes
from jaxops._ops.sparse import xla
from jaxops._ops.sparse.structure import Structure, stack

Part = Literal["values", "outer", "inner"]
PARTS: tuple[Part, ...] = ("values", "outer", "inner")


def plan(
    op: str,
    requested: Implementation | None,
    target: Target,
    *operands: Array | None,
    entries: int,
    width: int,
    xla_wins: str | None = None,
) -> Plan:
    """Choose the implementation, given the operands, a dense one first, and one device's work."""
    arrays = jax.tree.leaves(operands)
    sizes, types = [n for x in arrays for n in x.shape], [x.dtype for x in arrays]
    cpu = Offer("sparse", {"dtypes": types}, xla_wins)
    # A type that the kernel declines has to be shown to it.
    dtype = next((t for t in types if t not in (jnp.float32, jnp.bfloat16, jnp.float16)), types[0])
    problem = {"dtype": dtype, "op": op, "entries": entries, "width": width}
    unknown = "the shapes are symbolic" if jax.export.is_symbolic_dim(entries) else None
    gpu = Offer("sparse", problem, xla_wins or unknown, streamed=("entries", "width"))
    return planning.plan(op, requested, target, sizes, cpu=cpu, gpu=gpu)


def gather(
    plan: Plan, structure: Structure, values: Array | None, inner: Array, dtype: np.dtype
) -> Array:
    """The part "outer". With no `values`, they are all 1."""
    spec = _Spec("outer", inner.shape[0], dtype, plan)
    return _contract(spec, *structure, values, inner)


def scatter(
    plan: Plan,
    structure: Structure,
    values: Array | None,
    outer: Array,
    inner_size: int,
    dtype: np.dtype,
) -> Array:
    """The part "inner"."""
    return _contract(_Spec("inner", inner_size, dtype, plan), *structure, values, outer)


def scatter_into(plan: Plan, structure: Structure, outer: Array, initial: Array) -> Array:
    """`initial` plus the part "inner" for values of 1, in place where XLA can arrange it."""
    spec = _Spec("inner", initial.shape[0], initial.dtype, plan)
    return _contract(spec, *structure, None, outer, initial)


def sample(plan: Plan, structure: Structure, outer: Array, inner: Array, dtype: np.dtype) -> Array:
    """The part "values"."""
    return _contract(_Spec("values", inner.shape[0], dtype, plan), *structure, outer, inner)


# The primitive. Its operands are the structure, the two given parts in the order of PARTS, and
# perhaps an initial value. Absent offsets and values are left out: as empty arrays they would be
# saved for the backward pass, on which jax 0.11.2's compiler crashes under `shard_map`.


class _Spec(NamedTuple):
    want: Part
    inner_size: int
    dtype: np.dtype
    plan: Plan
    present: tuple[bool, ...] = ()  # Which of the operands are bound.

    def restore(self, bound: Sequence[Any]) -> list[Any]:
        """One item for each operand, with None for an absent one."""
        items = iter(bound)
        return [next(items) if present else None for present in self.present]

    @property
    def given(self) -> list[Part]:
        return [part for part in PARTS if part != self.want]

    def shape(self, indices: Any, offsets: Any, second: Any) -> tuple[int, ...]:
        if self.want == "values":
            return indices.shape
        rows = Structure(indices, offsets).outer_size if self.want == "outer" else self.inner_size
        return rows, second.shape[1]


def _contract(spec: _Spec, indices: Array, offsets: Array | None, *parts: Array | None) -> Array:
    operands = indices, None if indices.ndim == 2 else offsets, *parts
    bound = [x for x in operands if x is not None]
    spec = spec._replace(present=tuple(x is not None for x in operands))
    return _contract_p.bind(*sharding.vary_alike(bound, like=bound), spec=spec)


def _abstract_eval(*bound: Any, spec: _Spec) -> Any:
    indices, offsets, _, second, *_ = spec.restore(bound)
    shape = spec.shape(indices, offsets, second)
    whole = second.sharding.update(spec=jax.P(*[None] * len(shape)))
    result = second.update(shape=shape, dtype=spec.dtype, weak_type=False, sharding=whole)
    interpreted = spec.plan.decision.implementation == "interpret"
    return result, _effects_of_interpreting() if interpreted else frozenset()


def _effects_of_interpreting() -> Any:
    """The interpreter works through ordered callbacks, an effect with no public name."""
    return jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects


def _evaluate(*bound: Array, spec: _Spec) -> Array:
    indices, offsets, first, second, *initial = spec.restore(bound)
    # The implementations take an empty array for an absent one.
    offsets = jnp.zeros(0, jnp.int32) if offsets is None else offsets
    first = jnp.zeros(0, jnp.float32) if first is None else first
    shape = spec.shape(indices, offsets, second)
    sizes = (*shape, *indices.shape, *second.shape, Structure(indices, offsets).outer_size)
    symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    # Scattering into a wide copy of a narrow result is faster, unless few rows are touched, or the
    # entries are sorted anyway.
    direct = spec.plan.is_pallas or _touches_few(indices.size, spec)
    narrow = spec.want == "outer" or (spec.want == "inner" and direct)
    like = jax.ShapeDtypeStruct(shape, spec.dtype if narrow else dtypes.accumulator(spec.dtype))
    operands = indices, offsets, first, second, *(x.astype(like.dtype) for x in initial)

    run = plain = functools.partial(xla.contract, want=spec.want, like=like)
    kernel = spec.plan.kernel
    if kernel and not symbolic and 0 not in sizes:  # vmap may have changed the sizes.
        run = spec.plan.guard(functools.partial(kernel, want=spec.want, like=like), plain)
    return run(*operands).astype(spec.dtype)


def _touches_few(entries: int, spec: _Spec) -> bool:
    """Whether there are known to be fewer entries than `inner` has rows."""
    known = not any(map(jax.export.is_symbolic_dim, (entries, spec.inner_size)))
    return known and entries < spec.inner_size


def _differentiate(
    bound: Sequence[Array], tangents: Sequence[Any], *, spec: _Spec
) -> tuple[Array, Array]:
    indices, offsets, first, second, *initial = spec.restore(bound)
    tangents = spec.restore([None if isinstance(x, ad.Zero) else x for x in tangents])
    d_first, d_second, *d_initial = tangents[2:]
    result = _contract(spec, indices, offsets, first, second, *initial)
    terms = [term for term in d_initial if term is not None]
    if d_first is not None:
        terms.append(_contract(spec, indices, offsets, d_first, second))
    if d_second is not None:
        terms.append(_contract(spec, indices, offsets, first, d_second))
    return result, functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *bound: Any, spec: _Spec) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(bound)
    indices, offsets, first, second, *initial = spec.restore(bound)
    parts = {spec.want: cotangent, **dict(zip(spec.given, (first, second), strict=True))}

    def gradient(part: Part) -> Array | None:
        if not ad.is_undefined_primal(parts[part]):
            return None
        other = spec._replace(want=part, dtype=parts[part].aval.dtype)
        return _contract(other, indices, offsets, *(parts[given] for given in other.given))

    d_initial = [cotangent if ad.is_undefined_primal(x) else None for x in initial]
    gradients = None, None, *map(gradient, spec.given), *d_initial
    return list(itertools.compress(gradients, spec.present))


def _batch(bound: Sequence[Array], axes: Sequence[int | None], *, spec: _Spec) -> tuple[Array, int]:
    operands, axes = spec.restore(bound), spec.restore(axes)
    only_dense = spec.want != "values" and all(axis is None for axis in axes[:3])
    # Of copying the structure and transposing `inner`, take the smaller.
    if only_dense and not _touches_few(operands[0].size, spec):
        return _batch_as_width(operands, axes, spec), 1
    return _batch_as_rows(operands, axes, spec), 0


def _batch_as_width(operands: Sequence[Array], axes: Sequence[int | None], spec: _Spec) -> Array:
    """One sparse matrix times many dense ones is one wider product."""
    dense = jax.vmap(lambda *xs: xs, tuple(axes[3:]), 1)(*operands[3:])
    result = _contract(spec, *operands[:3], *(lax.collapse(x, 1) for x in dense))
    return result.reshape(result.shape[0], *dense[0].shape[1:])


def _batch_as_rows(operands: Sequence[Array], axes: Sequence[int | None], spec: _Spec) -> Array:
    """Many sparse matrices are one taller one. If they share `inner`, it has one gradient."""
    inner_axis = axes[3]  # Wherever `inner` is given, it is the second part.
    shared = spec.want != "inner" and inner_axis is None
    out_axes = (0, 0, 0, None) if shared else 0
    indices, offsets, *parts = jax.vmap(lambda *xs: xs, tuple(axes), out_axes)(*operands)
    count = indices.shape[0]
    inner_size = spec.inner_size if shared else count * spec.inner_size
    for size in indices.size, 0 if offsets is None else offsets.size, inner_size:
        checks.within_int32("under vmap, the number of entries or rows in all", size)

    structure = stack(indices, offsets, None if shared else spec.inner_size)
    merge = functools.partial(jax.tree.map, lambda part: lax.collapse(part, 0, 2))
    parts = [merge(parts[0]), parts[1]] if shared else merge(parts)
    result = _contract(spec._replace(inner_size=inner_size), *structure, *parts)
    indices, offsets = jax.tree.map(_one_of, (indices, offsets))
    return result.reshape(count, *spec.shape(indices, offsets, parts[1]))


def _one_of(batch: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(batch.shape[1:], batch.dtype)


_contract_p = Primitive("jaxops_contraction")
_contract_p.def_impl(_evaluate)
_contract_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_contract_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_contract_p] = _differentiate
ad.primitive_transposes[_contract_p] = _transpose
batching.primitive_batchers[_contract_p] = _batch
