"""Run a cell's `Step` on the chosen implementation: its operands, devices and derivative rule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from jaxops._cell.graph import Operands, Step, Wanted
from jaxops._cell.parts import Fused, Parts, blocks_of
from jaxops._dispatch import sharding
from jaxops._dispatch.guard import Guard, guarded
from jaxops._ops.recurrent.chunks import in_chunks
from jaxops._ops.recurrent.reference import Leaves, Results, Shared

# (operands, *, wanted) -> (results, pullback). docs/contributing/architecture.md has the contract.
Passes = Callable[..., tuple[Results, Any]]


def step_for(fused: Fused, shared: Shared) -> Step:
    """A vector that differs between the sequences is one more input."""
    return fused.step.with_inputs([v in shared.per_sequence for v in fused.vectors])


def loop(
    shared: Shared,
    carry: Leaves,
    inputs: Leaves,
    live: Array | None,
    clear: Array | None,
    *,
    parts: Parts,
    passes: Passes,
    guard: Guard | None,
    spec: Sequence[sharding.MeshAxes],
    chunk: int | None,
    reverse: bool,
) -> Results:
    """`reference.loop`, with first derivatives in reverse mode only.

    `passes` is plain JAX if there is no `guard`. `spec` shards time and the batch axes.
    """
    fused, types = parts.fused, parts.cell.types
    assert isinstance(fused, Fused)
    axes = len(spec)

    def flat(arrays: Leaves, leading: int) -> list[Array]:
        floats = (a.astype(jnp.float32) if a.dtype == bool else a for a in arrays)
        return [a.reshape(*a.shape[:leading], math.prod(a.shape[leading:])) for a in floats]

    def restore(arrays: Leaves, variables: Sequence[int]) -> list[Array]:
        pairs = zip(arrays, (types[v] for v in variables), strict=True)
        return [a.reshape((*a.shape[:-1], *like.shape)).astype(like.dtype) for a, like in pairs]

    def on_one_device(
        weights: tuple, carry: Leaves, own: Leaves, inputs: Leaves, *flags: Any
    ) -> Results:
        batch_shape = carry[0].shape[:-1]
        own = [lax.broadcast(a, inputs[0].shape[:1]) for a in own]
        # An input that the step does not read is there only to give the number of steps.
        inputs = [*inputs[: len(fused.inputs)], *own] or inputs

        def merge(tree: Any, axis: int) -> Any:
            return jax.tree.map(lambda a: lax.collapse(a, axis, axis + len(batch_shape)), tree)

        def split(a: Array) -> Array:
            return a.reshape(*a.shape[:-2], *batch_shape, a.shape[-1])

        def run(weights: tuple, carry: Leaves, inputs: Leaves, live: Any, clear: Any) -> Results:
            matrices, blocks, vectors, reset_carry = weights
            operands = Operands(
                matrices, vectors, list(carry), reset_carry, inputs, live, clear, blocks
            )
            return _with_gradients(passes, guard)(sharding.vary_alike(operands))

        chunked = in_chunks(run, chunk, 1, reverse)
        return jax.tree.map(split, chunked(weights, merge(carry, 0), *merge((inputs, *flags), 1)))

    rows, sequences = PartitionSpec(*spec[1:]), PartitionSpec(*spec)
    in_specs = sharding.REPLICATED, rows, rows, sequences, sequences, sequences
    out_specs = rows, sequences
    run = sharding.per_device(on_one_device, in_specs, out_specs) if guard else on_one_device
    constants, per_sequence, reset_carry = shared
    blocks = [blocks_of(matrix, constants) for matrix in fused.matrices]
    weights = (
        [lax.concatenate(each, 1) for each in blocks],
        lax.stop_gradient(blocks) if guard and any(len(each) > 1 for each in blocks) else None,
        flat([constants[v] for v in fused.vectors if v in constants], 0),
        reset_carry and flat(reset_carry, 0),
    )
    own = flat([per_sequence[v] for v in fused.vectors if v in per_sequence], axes - 1)
    last, outputs = run(weights, flat(carry, axes - 1), own, flat(inputs, axes), live, clear)
    return restore(last, parts.carry), restore(outputs, parts.cell.results[len(carry) :])


def from_scratch(
    passes: Passes, wanted: Wanted, operands: Operands, cotangents: Results
) -> Operands:
    """The gradients, from a forward pass of their own."""
    return passes(operands, wanted=wanted)[1](operands, *cotangents)


def _with_gradients(passes: Passes, guard: Guard | None) -> Callable[[Operands], Results]:
    """A guard's fallback saves nothing, since only the kernel's own backward pass could read it."""

    def results_of(passes: Passes) -> Callable[[Operands], Results]:
        return lambda operands: passes(operands, wanted=None)[0]

    @jax.custom_vjp
    def run(operands: Operands) -> Results:
        return guarded(results_of(passes), guard and guard.map(results_of), operands)

    def forward(primals: Operands) -> tuple[Results, tuple]:
        operands = custom_vjp_primal_tree_values(primals._replace(blocks=None))
        groups = primals.matrices, primals.vectors, primals.inputs
        wanted = Wanted(*(tuple(x.perturbed for x in group) for group in groups))
        saving = functools.partial(passes, wanted=wanted)
        results, pullback = guarded(saving, guard and guard.map(results_of), operands)
        return results, (operands, pullback, wanted)

    def backward(residuals: tuple, cotangents: Results) -> tuple[Operands]:
        operands, pullback, wanted = residuals

        def from_saved(operands: Operands, cotangents: Results, pullback: Any) -> Operands:
            return pullback(operands, *cotangents)

        def fallback(passes: Passes) -> Callable[..., Operands]:
            return lambda operands, cotangents, _: from_scratch(
                passes, wanted, operands, cotangents
            )

        cotangents = jax.tree.map(_instantiate, cotangents)
        args = sharding.vary_alike((operands, cotangents, pullback))
        return (guarded(from_saved, guard and guard.map(fallback), *args),)

    run.defvjp(forward, backward, symbolic_zeros=True)
    return run


def _instantiate(x: Any) -> Array:
    return jnp.zeros(x.shape, cast(Any, x).dtype) if isinstance(x, SymbolicZero) else x
