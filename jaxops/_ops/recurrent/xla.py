"""The time loop in plain JAX, arranged for speed: what runs a `Step` wherever no kernel does.

Only the recurrent products stay in the loops. The products of the inputs, and the gradients of the
matrices and the inputs, are single large products outside them.

A GPU spends most of a step on launching kernels. There each loop iteration takes several steps,
which then share the launches that advance the counter and stack the results.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._cell import passes
from jaxops._cell.evaluate import evaluate, read
from jaxops._cell.graph import Node, Operands, Part, Step, Value, Wanted, ancestors
from jaxops._cell.passes import Backward
from jaxops._checks import dtypes
from jaxops._ops.recurrent.padding import after_reset, pad_steps, where
from jaxops._ops.recurrent.reference import Leaves, Results
from jaxops._ops.sparse.summation import may_drift

# Each of these functions is s * tanh(s * x) + (1 - s), for this s.
_TANH_SCALES = {"logistic": 0.5, "tanh": 1.0}
_GPU_UNROLLS = 4, 5, 3  # More would save few launches, and take over twice as long to compile.


class _Loop(NamedTuple):
    step: Step
    reverse: bool
    unroll: int


def recurrent(
    operands: Operands, *, step: Step, reverse: bool, wanted: Wanted | None, platform: str = "cpu"
) -> tuple[Results, Any]:
    """The results, and a pullback if any gradient is `wanted`. `platform` affects only speed."""
    steps = operands.inputs[0].shape[0]
    loop = _Loop(step, reverse, _unroll(steps) if platform == "gpu" else 1)
    backward = wanted and passes.backward(step, wanted, early=True)
    last, outputs, saved = _forward(loop, _pad(loop, operands), backward.saved if backward else ())
    results = last, [y[:steps] for y in outputs]
    return results, backward and jax.tree_util.Partial(
        functools.partial(_backward, loop, backward), saved
    )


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
    step, reverse, unroll = loop
    nodes, results = step.nodes, [*step.carry, *step.outputs, saved]
    multiply = functools.partial(_multiply, step, operands.matrices)
    inputs = _leaves(nodes, "input", operands.inputs)
    hoisted = {
        n: multiply(nodes[n], read(nodes[n].args, inputs))
        for n in ancestors(nodes, results)
        if nodes[n].op == "product" and not step.is_recurrent(nodes[n].param)
    }
    streams = {n: inputs[n] for n in ancestors(nodes, results, known=hoisted) if n in inputs}

    def scan_step(carry: Leaves, here: tuple) -> tuple:
        known, live, clear = here
        old = [where(live, leaf) for leaf in after_reset(clear, carry, operands.reset_carry)]
        known = _evaluate(
            step, nodes, results, operands, known | _leaves(nodes, "carry", old), old[0]
        )
        new = [
            where(live, read(v, known).astype(c.dtype), c)
            for v, c in zip(step.carry, carry, strict=True)
        ]
        typed = zip(step.outputs, step.output_dtypes, strict=True)
        outputs = [
            _to_bits(where(live, read(value, known).astype(dtype))) for value, dtype in typed
        ]
        return _materialize(loop, new), (outputs, [read((part,), known) for part in saved])

    sequences = hoisted | streams, operands.live, operands.clear
    steps = operands.inputs[0].shape[0]
    last, (outputs, kept) = lax.scan(
        scan_step, list(operands.carry), sequences, steps, reverse, unroll
    )
    return last, list(map(_from_bits, outputs)), kept


def _backward(
    loop: _Loop,
    backward: Backward,
    saved: Leaves,
    operands: Operands,
    d_last: Leaves,
    d_outputs: Leaves,
) -> Operands:
    step, reverse, unroll = loop
    steps, operands = operands.inputs[0].shape[0], _pad(loop, operands)
    nodes, live, wide = backward.nodes, operands.live, step.dtype
    d_outputs = d_outputs and pad_steps(unroll, d_outputs, None, None, 1)[0]
    after, stacked = _after_the_loop(step, backward)
    # A vector's gradient is summed outside the loop if its terms are stacked anyway.
    summed = {k: v for k, v in enumerate(backward.d_vectors) if v and v not in stacked}
    results = [*backward.d_carry, *stacked, *summed.values()]
    transposes = [matrix.T for matrix in operands.matrices]

    def scan_step(state: tuple, here: tuple) -> tuple:
        (d_new, totals, lost), (known, d_outputs, live, clear) = state, here
        known |= _leaves(nodes, "d_carry", [where(live, d) for d in d_new])
        known |= _leaves(nodes, "d_output", [where(live, d) for d in d_outputs])
        known = _evaluate(
            step, nodes, results, operands._replace(matrices=transposes), known, d_new[0]
        )
        d_old = [read(value, known) for value in backward.d_carry]
        d_reset = [where(clear, d) for d in d_old] if operands.reset_carry else []
        terms = {k: where(live, read(value, known)) for k, value in summed.items()}, d_reset
        d_old = [
            where(live, *pair) for pair in zip(after_reset(clear, d_old, None), d_new, strict=True)
        ]
        stacks = [_to_bits(where(live, read(v, known)).astype(t)) for v, t in stacked.items()]
        return (_materialize(loop, d_old), *_accumulate(totals, lost, terms)), stacks

    def zeros(vector: Array) -> Array:
        return jnp.zeros_like(d_last[0], wide, shape=(d_last[0].shape[0], len(vector)))

    totals = (
        {k: zeros(operands.vectors[k]) for k in summed},
        list(map(zeros, operands.reset_carry or ())),
    )
    state = [d.astype(wide) for d in d_last], totals, totals if may_drift(steps, wide) else None
    streams = _leaves(nodes, "saved", saved) | _leaves(nodes, "input", operands.inputs)
    sequences = (
        {n: streams[n] for n in ancestors(nodes, results) if n in streams},
        d_outputs,
        live,
        operands.clear,
    )
    (d_carry, (totals, d_reset), _), stacks = lax.scan(
        scan_step, state, sequences, operands.inputs[0].shape[0], not reverse, unroll
    )
    stacks = dict(zip(stacked, map(_from_bits, _barrier(unroll, stacks)), strict=True))

    def over_time(value: Value) -> Array:
        return stacks[value] if value in stacks else where(live, read(value, streams))

    def d_matrix(k: int, operand: Value, d_product: Value) -> Array:
        rows = over_time(operand).astype(step.matrix_dtypes[k])
        if (leaf := backward.lags[k]) is not None:
            rows = _previous(operands, leaf, rows, reverse)
        return _outer_products(step, k, rows, stacks[d_product])

    known = {v[0].node: stacks[v].astype(wide) for v in stacks if v == _whole(nodes, v[0].node)}
    for n in after:
        if nodes[n].op == "transposed_product":
            known[n] = _multiply(step, transposes, nodes[n], stacks[nodes[n].args])
    like = jnp.zeros_like(operands.inputs[0], wide)
    evaluate(nodes, backward.d_inputs, known, like=like)
    products = enumerate(zip(backward.operands, backward.d_products, strict=True))
    gradients = operands._replace(
        matrices=[a and b and d_matrix(k, a, b) for k, (a, b) in products],
        vectors=[
            v and (totals[k].sum(0) if k in totals else stacks[v].sum((0, 1), wide))
            for k, v in enumerate(backward.d_vectors)
        ],
        carry=d_carry,
        reset_carry=operands.reset_carry and [d.sum(0) for d in d_reset],
        inputs=[v and where(live, read(v, known))[:steps] for v in backward.d_inputs],
    )
    return operands.as_gradients(gradients)


def _after_the_loop(step: Step, backward: Backward) -> tuple[set[int], dict[Value, Any]]:
    """The nodes that can wait until after the loop, and what the loop must stack, in which type."""
    nodes, after, stacked = backward.nodes, set(), {}
    for k, (operand, d_product) in enumerate(
        zip(backward.operands, backward.d_products, strict=True)
    ):
        if operand and d_product:
            stacked[d_product] = step.matrix_dtypes[k]
            if any(nodes[part.node].op not in ("input", "saved") for part in operand):
                stacked[operand] = step.matrix_dtypes[k]
    reads = [part for value in backward.d_inputs for part in value or ()]
    for n in ancestors(nodes, backward.d_inputs):
        op, _, args, param = nodes[n]
        if op == "transposed_product" and not step.is_recurrent(param):
            after.add(n)
            stacked[args] = step.matrix_dtypes[param]
        elif op == "literal" or any(
            part.node in after and nodes[part.node].op != "literal" for part in args
        ):
            after.add(n)
            reads += args if op != "literal" else ()
    return after, stacked | {
        _whole(nodes, p.node): step.dtype for p in reads if p.node not in after
    }


def _evaluate(
    step: Step,
    nodes: Sequence[Node],
    values: Sequence[Value],
    operands: Operands,
    known: dict[int, Array],
    like: Array,
) -> dict[int, Array]:
    """`known`, with the nodes that `values` need."""
    rows = like.shape[0]
    vectors = [jnp.broadcast_to(v, (rows, len(v))) for v in operands.vectors]
    known = {
        n: a.astype(step.dtype) for n, a in (known | _leaves(nodes, "vector", vectors)).items()
    }
    multiply = functools.partial(_multiply, step, operands.matrices)
    run = functools.partial(
        evaluate, nodes, known=known, multiply=multiply, like=like.astype(step.dtype)
    )
    for source, gates in (
        _gates(nodes, ancestors(nodes, values, known=known)) if step.rough_logistic else ()
    ):
        # One tanh for all the gates is much faster on a CPU.
        run([_whole(nodes, source)])
        scales = [_TANH_SCALES[nodes[n].op] for n in gates]
        scale = np.repeat(np.array([scales], step.dtype), [nodes[n].width for n in gates], axis=1)
        activated = {source: scale * jnp.tanh(scale * known[source]) + (1 - scale)}
        known |= {n: read(nodes[n].args, activated) for n in gates}
    run(values)
    return known


def _gates(nodes: Sequence[Node], order: list[int]) -> Iterable[tuple[int, list[int]]]:
    """Each node that is cut into parts for `tanh` and `logistic`, with those in order."""
    activations = sorted((nodes[n].args[0], n) for n in order if nodes[n].op in _TANH_SCALES)
    for source in sorted({part.node for part, _ in activations}):
        parts, gates = zip(*(pair for pair in activations if pair[0].node == source), strict=True)
        edges = [0, *(part.stop for part in parts)]
        if len(parts) > 1 and edges == [*(part.start for part in parts), nodes[source].width]:
            yield source, list(gates)


def _leaves(nodes: Sequence[Node], op: str, arrays: Leaves) -> dict[int, Array]:
    return {n: arrays[node.param] for n, node in enumerate(nodes) if node.op == op}


def _whole(nodes: Sequence[Node], n: int) -> Value:
    return (Part(n, 0, nodes[n].width),)


def _multiply(step: Step, matrices: Leaves, node: Node, rows: Array) -> Array:
    matrix, precision = matrices[node.param], step.precisions[node.param]
    wide = dtypes.accumulator(matrix.dtype)
    product = jnp.dot(
        rows.astype(matrix.dtype), matrix, precision=precision, preferred_element_type=wide
    )
    return product.astype(step.dtype)


def _outer_products(step: Step, index: int, rows: Array, d_product: Array) -> Array:
    # Fused with a transpose, what comes before this product can abort jax 0.12.1's CPU compiler.
    rows = lax.optimization_barrier(rows)
    # Merging T and B into one axis would make XLA gather a sharded batch.
    options = {"precision": step.precisions[index], "preferred_element_type": step.dtype}
    return jnp.einsum("tbi,tbg->ig", rows, d_product.astype(rows.dtype), **options)


def _previous(operands: Operands, leaf: int, new: Array, reverse: bool) -> Array:
    """The value of a leaf that each live step started from, given its `new` value after each."""
    turn = (lambda a: a if a is None else a[::-1]) if reverse else (lambda a: a)
    old, live = (
        jnp.concatenate([operands.carry[leaf][None].astype(new.dtype), turn(new)[:-1]]),
        turn(operands.live),
    )
    if live is not None:
        source = lax.cummax(
            jnp.where(jnp.roll(live, 1, axis=0), jnp.arange(live.shape[0])[:, None], 0)
        )
        old = jnp.take_along_axis(old, source[..., None], axis=0, mode="promise_in_bounds")
    reset = operands.reset_carry and [operands.reset_carry[leaf].astype(new.dtype)]
    return where(operands.live, *after_reset(operands.clear, [turn(old)], reset))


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
    multiplied = {
        nodes[p.node].param
        for n in nodes
        if n.op == "product"
        for p in n.args
        if nodes[p.node].op == "carry"
    }
    return [x if k in multiplied else _barrier(loop.unroll, x) for k, x in enumerate(carry)]


def _barrier(unroll: int, tree: Any) -> Any:
    return tree if unroll == 1 else jax.tree.map(lax.optimization_barrier, tree)


def _to_bits(array: Array) -> Array:
    """On a CPU, a scan in jax 0.10.2 widens all of a bfloat16 output at each step. Stack bits."""
    return lax.bitcast_convert_type(array, jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _from_bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.bfloat16) if array.dtype == jnp.uint16 else array
