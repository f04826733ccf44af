"""The time loop in plain JAX, arranged for speed: what runs a `Step` wherever no kernel does.

Only the recurrent products stay in the loops. The others are in `around.py`.

A GPU spends most of a step on launching kernels. There each loop iteration takes several steps,
which then share the launches that advance the counter and stack the results.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cell import passes
from jaxops._cell.evaluate import read
from jaxops._cell.graph import Operands, Step, Value, Wanted, ancestors, leaves
from jaxops._cell.passes import Backward
from jaxops._ops.recurrent import around
from jaxops._ops.recurrent.padding import after_reset, pad_steps, where
from jaxops._ops.recurrent.reference import Leaves, Results
from jaxops._ops.recurrent.xla_step import evaluate_step, gates
from jaxops._ops.sparse.summation import may_drift

_GPU_UNROLLS = 4, 5, 3  # More would save few launches, and take over twice as long to compile.


class _Loop(NamedTuple):
    step: Step
    reverse: bool
    unroll: int
    platform: str


def recurrent(
    operands: Operands, *, step: Step, reverse: bool, wanted: Wanted | None, platform: str = "cpu"
) -> tuple[Results, Any]:
    """The results, and a pullback if any gradient is `wanted`. `platform` affects only speed."""
    steps = operands.inputs[0].shape[0]
    loop = _Loop(step, reverse, _unroll(steps) if platform == "gpu" else 1, platform)
    backward = None if wanted is None else passes.backward(step, wanted, early=True)
    last, outputs, saved = _forward(loop, _pad(loop, operands), backward.saved if backward else ())
    results = last, [y[:steps] for y in outputs]
    if backward is None:
        return results, None
    return results, jax.tree_util.Partial(functools.partial(_backward, loop, backward), saved)


def _unroll(steps: int) -> int:
    """The steps in each iteration on a GPU. Padding costs launches, so prefer a divisor."""
    if jax.export.is_symbolic_dim(steps):
        return 1
    return next((n for n in _GPU_UNROLLS if steps % n == 0), min(steps, _GPU_UNROLLS[0]))


def _pad(loop: _Loop, operands: Operands) -> Operands:
    """Without padding, `lax.scan` would compile the remaining steps again, and copy every stack."""
    inputs, live, clear = pad_steps(loop.unroll, operands.inputs, operands.live, operands.clear, 1)
    return operands._replace(inputs=[where(live, x) for x in inputs], live=live, clear=clear)


def _forward(loop: _Loop, operands: Operands, saved: Value) -> tuple[Leaves, Leaves, Leaves]:
    step, reverse, unroll, _ = loop
    nodes, results = step.nodes, [*step.carry, *step.outputs, saved]

    def scan_step(carry: Leaves, here: tuple) -> tuple:
        streams, live, clear = here
        old = [where(live, leaf) for leaf in after_reset(clear, carry, operands.reset_carry)]
        known = streams | leaves(nodes, "carry", old)
        known = evaluate_step(step, nodes, results, operands, known, old[0])

        def result(value: Value, dtype: Any, otherwise: Array | None = None) -> Array:
            return where(live, read(value, known).astype(dtype), otherwise)

        new = [result(v, leaf.dtype, leaf) for v, leaf in zip(step.carry, carry, strict=True)]
        outputs = list(map(_to_bits, map(result, step.outputs, step.output_dtypes)))
        return _materialize(loop, new), (outputs, [read((part,), known) for part in saved])

    # With separate gates and nothing to save, a CPU is faster with every product in the loop.
    # With no outputs either, the products would be the only array that grows with the steps.
    hoists = saved or (step.outputs and gates(step, nodes, ancestors(nodes, results)))
    if loop.platform == "cpu" and not hoists:
        streams = leaves(nodes, "input", operands.inputs)
    else:
        streams = around.forward_streams(step, operands, results)
    xs = streams, operands.live, operands.clear
    last, (outputs, kept) = _scan(scan_step, list(operands.carry), xs, operands, reverse, unroll)
    return last, list(map(_from_bits, outputs)), kept


def _backward(
    loop: _Loop,
    backward: Backward,
    saved: Leaves,
    operands: Operands,
    d_last: Leaves,
    d_outputs: Leaves,
) -> Operands:
    step, reverse, unroll, platform = loop
    steps, operands = operands.inputs[0].shape[0], _pad(loop, operands)
    nodes, wide = backward.nodes, step.dtype
    d_outputs = d_outputs and pad_steps(unroll, d_outputs, None, None, 1)[0]
    # Unless a matrix's gradient needs them, the products' cotangents are not worth stacking.
    is_direct = platform == "cpu" and not any(backward.d_products)
    direct = dict.fromkeys(filter(None, backward.d_inputs), wide)
    stacked = direct if is_direct else around.to_stack(step, backward)
    # A vector's gradient is summed outside the loop if its terms are stacked anyway.
    summed = {k: v for k, v in enumerate(backward.d_vectors) if v and v not in stacked}
    results = [*backward.d_carry, *stacked, *summed.values()]
    transposed = operands._replace(matrices=[matrix.T for matrix in operands.matrices])

    def scan_step(state: tuple, here: tuple) -> tuple:
        (d_new, totals, lost), (known, d_outputs, live, clear) = state, here
        known |= leaves(nodes, "d_carry", [where(live, d) for d in d_new])
        known |= leaves(nodes, "d_output", [where(live, d) for d in d_outputs])
        known = evaluate_step(step, nodes, results, transposed, known, d_new[0])
        d_old = [read(value, known) for value in backward.d_carry]
        d_reset = [where(clear, d) for d in d_old] if operands.reset_carry else []
        terms = {k: where(live, read(value, known)) for k, value in summed.items()}, d_reset
        d_old = list(map(functools.partial(where, live), after_reset(clear, d_old, None), d_new))
        stacks = [_to_bits(where(live, read(v, known)).astype(t)) for v, t in stacked.items()]
        return (_materialize(loop, d_old), *_accumulate(totals, lost, terms)), stacks

    def zeros(vector: Array) -> Array:
        return jnp.zeros_like(d_last[0], wide, shape=(d_last[0].shape[0], len(vector)))

    vectors = {k: operands.vectors[k] for k in summed}
    totals = jax.tree.map(zeros, (vectors, list(operands.reset_carry or ())))
    state = [d.astype(wide) for d in d_last], totals, totals if may_drift(steps, wide) else None
    streams = leaves(nodes, "saved", saved) | leaves(nodes, "input", operands.inputs)
    streams = {n: streams[n] for n in ancestors(nodes, results) if n in streams}
    xs = streams, d_outputs, operands.live, operands.clear
    (d_carry, totals, _), stacks = _scan(scan_step, state, xs, operands, not reverse, unroll)
    stacks = dict(zip(stacked, map(_from_bits, _barrier(unroll, stacks)), strict=True))

    def d_vector(k: int, value: Value) -> Array:
        return totals[0][k].sum(0) if k in summed else stacks[value].sum((0, 1), wide)

    if is_direct:
        d_matrices = list(backward.d_products)  # All None.
        d_inputs = [v and stacks[v] for v in backward.d_inputs]
    else:
        d_matrices, d_inputs = around.gradients(
            step, backward, operands, saved, stacks, reverse=reverse
        )
    gradients = operands._replace(
        matrices=d_matrices,
        vectors=[value and d_vector(k, value) for k, value in enumerate(backward.d_vectors)],
        carry=d_carry,
        reset_carry=operands.reset_carry and [d.sum(0) for d in totals[1]],
        inputs=jax.tree.map(lambda d: d[:steps], d_inputs),
    )
    return operands.as_gradients(gradients)


def _scan(body: Any, state: Any, xs: Any, operands: Operands, reverse: bool, unroll: int) -> Any:
    """`xs` may be empty, and `length` may not be symbolic, so an input gives the length."""
    xs = xs, operands.inputs[0]
    return lax.scan(lambda state, x: body(state, x[0]), state, xs, reverse=reverse, unroll=unroll)


def _accumulate(totals: Any, lost: Any, terms: Any) -> tuple[Any, Any]:
    """The new totals, by Kahan's summation unless `lost` is None, and what they have lost."""
    if lost is None:
        return jax.tree.map(jnp.add, totals, terms), None
    terms = jax.tree.map(jnp.add, terms, lost)
    new = jax.tree.map(jnp.add, totals, terms)
    return new, jax.tree.map(lambda term, new, old: term - (new - old), terms, new, totals)


def _materialize(loop: _Loop, carry: Leaves) -> list[Array]:
    """Keep XLA from fusing unrolled steps into all that follows them, which is slow to compile."""
    nodes = loop.step.nodes
    factors = (nodes[part.node] for node in nodes if node.op == "product" for part in node.args)
    multiplied = {factor.param for factor in factors if factor.op == "carry"}
    return [x if k in multiplied else _barrier(loop.unroll, x) for k, x in enumerate(carry)]


def _barrier(unroll: int, tree: Any) -> Any:
    return tree if unroll == 1 else jax.tree.map(lax.optimization_barrier, tree)


def _to_bits(array: Array) -> Array:
    """On a CPU, a scan in jax 0.10.2 widens all of a bfloat16 output at each step. Stack bits."""
    return lax.bitcast_convert_type(array, jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _from_bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.bfloat16) if array.dtype == jnp.uint16 else array
