"""Run a gradient's jaxpr, and find the results that are only sums of look-ups' gradients.

The gradient of a look-up or a bag is a scatter-add into zeros. Every equation still runs, and
beside each such sum we keep the operands of its scatters. A caller that uses those leaves the dense
sum to dead-code removal. Any other equation ends the bookkeeping, so no gradient is ever partial.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxops._cell.trace import Operation, is_float
from jaxops._checks import dtypes

# The gradient of `embedding_lookup` is planned as an `embedding_scatter_add`.
_LOOK_UPS = "embedding_bag", "embedding_scatter_add"
_COPIES = "convert_element_type", "copy", "reshard", "sharding_constraint"
_LINEAR = "add", "add_any", "reshape", *_COPIES


class Scatter(NamedTuple):
    """`table[ids[..., j]] += weights[..., j] * rows[...]` for each `j`."""

    ids: Array  # [*batch, length]
    weights: Array | None  # Like `ids`, or None for ones.
    rows: Array  # [*batch, width]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """The sum of these scatters and of the enclosing jaxpr's inputs at these positions."""

    scatters: tuple[Scatter, ...] = ()
    inputs: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def is_zero(self) -> bool:
        return not (self.scatters or self.inputs)


Sums = list[Sum | None]  # None for an array that is anything else.


def evaluate(closed: Any, *args: Any) -> tuple[list[Any], Sums]:
    """The results of a jaxpr, and what each is a sum of."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    sums: dict[Any, Sum | None] = {var: Sum(inputs=(i,)) for i, var in enumerate(jaxpr.invars)}

    def read(atoms: Sequence[Any]) -> tuple[list[Any], Sums]:
        return (
            [x.val if isinstance(x, Literal) else values[x] for x in atoms],
            [_if_zero(x) if isinstance(x, Literal) else sums.get(x) for x in atoms],
        )

    for equation in jaxpr.eqns:
        results, found = _step(equation, *read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
        sums.update(zip(equation.outvars, found, strict=False))
    return read(jaxpr.outvars)


def _step(equation: JaxprEqn, args: list[Any], sums: Sums) -> tuple[Sequence[Any], Sums]:
    opened = _OPENED.get(equation.primitive.name)
    if opened and _holds_scatter(equation) and not _places_arrays(equation):
        with equation.ctx.manager:
            return opened(equation, args, sums)
    return Operation(None, equation)(*args), [_sum(equation, args, sums)]


def _sum(equation: JaxprEqn, args: list[Any], sums: Sums) -> Sum | None:
    """What the first result of an equation is a sum of."""
    name = equation.primitive.name
    if _is_scatter(equation):
        operands = equation.params["product"].restore(args)
        return Sum((Scatter(operands.indices, operands.first, operands.second),))
    if name == "broadcast_in_dim":
        return sums[0] if sums[0] and sums[0].is_zero else None
    if name in ("div", "mul"):
        return _scaled(name, args, sums)
    total = _total(sums) if name in _LINEAR else None
    if total is None or total.is_zero:
        return total
    result: Any = equation.outvars[0].aval
    if name == "reshape":  # Of each row.
        keeps_rows = equation.params["dimensions"] is None
        keeps_rows &= jnp.shape(args[0])[:1] == result.shape[:1]
    else:
        terms = (x for x, part in zip(args, sums, strict=True) if part and not part.is_zero)
        keeps_rows = all(jnp.shape(x) == result.shape for x in terms)
    if not (keeps_rows and is_float(result)):
        return None
    if name == "convert_element_type" and result.dtype.itemsize < 2:  # It quantizes the sum.
        return None
    if name == "reshard":  # It may leave `auto_sharded`. An update replicates the batch anyway.
        with jax.sharding.use_abstract_mesh(result.sharding.mesh):
            return jax.reshard(total, result.sharding.update(spec=jax.P()))
    return total


def _scaled(name: str, args: list[Any], sums: Sums) -> Sum | None:
    """A sum times or over a scalar, as for the mean of several batches or a scaled loss."""
    first = int(name == "mul" and jnp.ndim(args[0]) == 0)
    total, scalar = sums[first], args[1 - first]
    if not total or total.inputs or jnp.ndim(scalar) or not jnp.ndim(args[first]):
        return None
    apply = jnp.multiply if name == "mul" else jnp.divide

    def scale(rows: Array) -> Array:
        wide = dtypes.accumulator(rows.dtype)
        return apply(rows.astype(wide), jnp.asarray(scalar, wide))

    return Sum(tuple(x._replace(rows=scale(x.rows)) for x in total.scatters))


def _call(equation: JaxprEqn, args: list[Any], sums: Sums) -> tuple[list[Any], Sums]:
    (body,) = (param for param in equation.params.values() if hasattr(param, "eqns"))
    if equation.params.get("differentiated"):  # As `checkpoint` is lowered, so that it recomputes.
        flags = np.broadcast_to(equation.params["prevent_cse"], len(args))
        args = [*args]
        held = {i: x for i, x in enumerate(args) if flags[i] and isinstance(x, Array)}
        for i, x in lax.optimization_barrier(held).items():
            args[i] = x
    results, found = evaluate(body, *args)
    return results, [_substituted(inner, sums) for inner in found]


def _scan(equation: JaxprEqn, args: list[Any], sums: Sums) -> tuple[list[Any], Sums]:
    """A carry that only gains scatters is their sum over the steps, so stack their operands."""
    body = equation.params["jaxpr"]
    carries = _unstacked(equation.outvars, body.out_avals)
    end = _unstacked(equation.invars, body.in_avals)
    start = end - carries

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], tuple[list[Any], Sums]]:
        results, found = evaluate(body, *args[:start], *carry, *xs)
        gains = [x if x and x.inputs == (start + i,) else None for i, x in enumerate(found)]
        return results[:carries], (results[carries:], gains[:carries])

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, (ys, gains) = lax.scan(step, args[start:end], args[end:], **options)
    return [*carry, *ys], [_substituted(gain, sums) for gain in gains]


def _cond(equation: JaxprEqn, args: list[Any], sums: Sums) -> tuple[list[Any], Sums]:
    """Every branch returns the scatters of all, with padding for the others' ids."""
    branches = [functools.partial(evaluate, body) for body in equation.params["branches"]]
    layouts = [jax.eval_shape(branch, *args[1:])[1] for branch in branches]

    def joined(parts: Sequence[Sum | None]) -> Sum | None:
        total = _total(parts)
        inputs = {part.inputs for part in parts if part}
        return Sum(total.scatters, *inputs) if total and len(inputs) == 1 else None

    def padding(like: Any) -> Array:
        return jnp.full_like(like, 0 if is_float(like) else -1)

    def run(taken: int, *operands: Any) -> tuple[list[Any], Sums]:
        found = jax.tree.map(padding, layouts)
        results, found[taken] = branches[taken](*operands)
        return results, [joined(parts) for parts in zip(*found, strict=True)]

    runs = [functools.partial(run, i) for i in range(len(branches))]
    results, found = lax.switch(args[0], runs, *args[1:])
    return results, [_substituted(inner, sums[1:]) for inner in found]


_OPENED = {
    **dict.fromkeys(("closed_call", "eval_jaxpr", "jit", "remat2"), _call),
    "cond": _cond,
    "scan": _scan,
}


def _is_scatter(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jaxops_contraction":
        return False
    product = equation.params["product"]
    into_zeros = product.want == "inner" and product.restore(equation.invars).initial is None
    return into_zeros and product.how.plan.op in _LOOK_UPS


def _holds_scatter(equation: JaxprEqn) -> bool:
    inner = (other for jaxpr in jaxprs_in_params(equation.params) for other in jaxpr.eqns)
    return _is_scatter(equation) or any(map(_holds_scatter, inner))


def _places_arrays(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` with shardings or a choice by platform, which opening would lose."""
    params = equation.params
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    by_platform = params.get("branches_platforms") is not None
    return by_platform or any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def _if_zero(literal: Literal) -> Sum | None:
    aval: Any = literal.aval
    return Sum() if is_float(aval) and not aval.shape and not np.asarray(literal.val) else None


def _total(parts: Sequence[Sum | None]) -> Sum | None:
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    return Sum(sum((x.scatters for x in known), ()), sum((x.inputs for x in known), ()))


def _substituted(inner: Sum | None, operands: Sums) -> Sum | None:
    """A sum inside a call, in the caller's terms."""
    return inner and _total([Sum(inner.scatters), *(operands[i] for i in inner.inputs)])


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's operands or results have no axis of steps. They come first."""
    return sum(a.aval.shape == b.shape for a, b in zip(outer, inner, strict=True))
