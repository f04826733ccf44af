"""The primitive of `contraction.py`: what one product is, and how to bind it.

Absent operands are left out: as empty arrays they would be saved for the backward pass, on which
jax 0.11.2's compiler crashes under `shard_map`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from jaxops._dispatch import sharding
from jaxops._dispatch.partitioning import Partition
from jaxops._dispatch.plan import Plan
from jaxops._ops.sparse.sharded import Operands

Part = Literal["values", "outer", "inner"]
PARTS: tuple[Part, ...] = ("values", "outer", "inner")

contract_p = Primitive("jaxops_contraction")


class ProductPlan(NamedTuple):
    """How a product and its derivatives run."""

    plan: Plan
    partition: Partition | None  # None if only XLA will know how the operands are sharded.
    keeps_vmaps: bool = False  # Whether heads may share one structure: see `batching.py`.


class Contraction(NamedTuple):
    """The static parameters of one product."""

    want: Part
    inner_size: int
    dtype: np.dtype
    how: ProductPlan
    present: tuple[bool, ...] = ()  # Which of the operands are bound.
    # The parts and the result have a leading axis for each `vmap` over heads, and each around it.
    # For each, outermost first: whether the structure has that axis too.
    vmaps: tuple[bool, ...] = ()

    def restore(self, bound: Sequence[Any]) -> Any:
        """`Operands` of one item each, with None for an absent one."""
        items = iter(bound)
        return Operands._make(next(items) if present else None for present in self.present)

    @property
    def given(self) -> list[Part]:
        return [part for part in PARTS if part != self.want]

    def shape(self, operands: Operands) -> tuple[int, ...]:
        indices, offsets, width = operands.indices, operands.offsets, operands.second.shape[-1]
        mapped = operands.second.shape[: len(self.vmaps)]
        if self.want == "values":
            return *mapped, *indices.shape[sum(self.vmaps) :]
        if self.want == "inner":
            return *mapped, self.inner_size, width
        return *mapped, *(indices.shape[:-1] if offsets is None else [offsets.shape[-1] - 1]), width

    def mapped(self, function: Callable[[Operands], Array]) -> Callable[[Operands], Array]:
        """A function of one example's operands, under all of `vmaps`."""
        for maps_structure in reversed(self.vmaps):
            function = jax.vmap(function, (leading_axes(maps_structure),))
        return function


def leading_axes(maps_structure: bool) -> Any:
    """Where the operands have the axis of one of `Contraction.vmaps`."""
    structure: Any = 0 if maps_structure else None
    return Operands._make([structure, structure, 0, 0, None, None])


def contract(product: Contraction, operands: Operands) -> Array:
    bound = jax.tree.leaves(operands)
    product = product._replace(present=tuple(x is not None for x in operands))
    return contract_p.bind(*sharding.vary_alike(bound), product=product)


def touches_few(indices: Array, inner_size: int) -> bool:
    """Whether there are known to be fewer entries than `inner` has rows."""
    known = not any(map(jax.export.is_symbolic_dim, (indices.size, inner_size)))
    return known and indices.size < inner_size
