"""The LSTM in plain JAX, arranged for speed: what runs wherever no kernel does.

Only the recurrent product stays in the time loops. The input product and the gradients of the
weights and of x are single large products outside them. The backward pass keeps the gates' sums and
c, 5 T B H numbers, and recomputes the activations, so it works for any activation function.

A GPU spends most of a step on launching kernels. There each loop iteration takes several steps,
which then share the launches that advance the counter and stack the results.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._ops.recurrent import reference
from jaxops._ops.recurrent.reference import (
    Carry,
    CellOptions,
    Flags,
    Inputs,
    Peephole,
    Results,
    Weights,
    apply_gates,
    clip,
    dot,
    drop_rows,
    keep_rows,
)
from jaxops._ops.sparse.summation import may_drift

# Each of these functions is s * tanh(s * x) + (1 - s), for this s.
_TANH_SCALES: dict[str | None, float] = {"sigmoid": 0.5, "tanh": 1.0}
_GPU_UNROLLS = 4, 5, 3  # More would save few launches, and take over twice as long to compile.


class _ScanOptions(NamedTuple):
    cell: CellOptions
    reverse: bool
    return_cells: bool
    unroll: int


def lstm(
    weights: Weights,
    carry: Carry,
    x: Inputs,
    live: Flags,
    clear: Flags,
    *,
    cell: CellOptions,
    reverse: bool,
    return_cells: bool,
    platform: str = "cpu",
) -> Results:
    """`reference.lstm`, as a `custom_vjp`. `platform` affects only the speed."""
    steps = x.shape[0]
    unroll = _unroll(steps) if platform == "gpu" else 1
    # Without padding, `lax.scan` would compile the remaining steps again, and copy every stack.
    inputs = pad_steps(unroll, x, live, clear)
    loop = _ScanOptions(cell, reverse, return_cells, unroll)
    last, *outputs = _lstm(loop, weights, carry, *inputs)
    ys, cs = jax.tree.map(lambda a: a[:steps], outputs)
    return last, ys, cs


def pad_steps(multiple: int, x: Inputs, live: Flags, clear: Flags) -> tuple:
    """Add steps that are not live, until their number is a multiple of `multiple`."""
    padding = -x.shape[0] % multiple
    if padding == 0:
        return x, live, clear

    def pad(a: Array) -> Array:
        return jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1))

    live = jnp.ones_like(x, bool, shape=x.shape[:2]) if live is None else live
    return jax.tree.map(pad, (x, live, clear))


def _unroll(steps: int) -> int:
    """The steps in each iteration on a GPU. Padding costs launches, so prefer a divisor."""
    if jax.export.is_symbolic_dim(steps):
        return 1
    return next((n for n in _GPU_UNROLLS if steps % n == 0), min(steps, _GPU_UNROLLS[0]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lstm(loop: _ScanOptions, *operands: Any) -> Results:
    def hoisted(*operands: Any) -> Results:
        return _forward(loop, *operands)[0]

    (cell, reverse, return_cells, _), peephole, x = loop, operands[0][3], operands[2]
    if _takes_one_tanh(cell, peephole) or x.dtype == jnp.bfloat16:  # See `_to_bits`.
        return hoisted(*operands)
    # With separate gates and nothing to save, a CPU is faster with the input product in the loop.
    plain = functools.partial(reference.lstm, cell=cell, reverse=reverse, return_cells=return_cells)
    return lax.platform_dependent(*operands, cpu=plain, default=hoisted)


def _forward(
    loop: _ScanOptions, weights: Weights, carry: Carry, x: Inputs, live: Flags, clear: Flags
) -> tuple[Results, tuple]:
    cell, reverse, return_cells, unroll = loop
    kernel, recurrent_kernel, bias, peephole = weights

    def step(carry: Carry, inputs: tuple) -> tuple:
        from_x, live, clear = inputs
        old_c, old_h = (keep_rows(live, drop_rows(clear, state)) for state in carry)
        sums = from_x + dot(old_h, recurrent_kernel, cell) + bias.astype(old_c.dtype)[None]
        c, h = _new_state(sums, old_c, peephole, cell)
        h = h.astype(x.dtype)
        outputs = _to_bits(keep_rows(live, h)), keep_rows(live, c) if return_cells else None
        carry = _materialize(keep_rows(live, c, carry[0]), unroll), keep_rows(live, h, carry[1])
        return carry, (outputs, (sums, old_c))

    from_x = dot(keep_rows(live, x), kernel, cell)
    last, ((ys, cs), saved) = lax.scan(
        step, carry, (from_x, live, clear), reverse=reverse, unroll=unroll
    )
    return (last, _from_bits(ys), cs), (weights, carry[1], x, live, clear, saved)


def _backward(loop: _ScanOptions, residuals: tuple, cotangents: Results) -> tuple:
    cell, reverse, _, unroll = loop
    (kernel, recurrent_kernel, _, peephole), first_h, x, live, clear, saved = residuals
    (dc, dh), dys, dcs = cotangents
    wide = dc.dtype
    peephole = None if peephole is None else peephole.astype(wide)
    if peephole is not None and unroll > 1:
        # A copy for each sequence moves the sums over the batch out of the loop.
        peephole = tuple(jnp.broadcast_to(row, dc.shape) for row in peephole)
    transposed = recurrent_kernel.T

    def step(grads: tuple, inputs: tuple) -> tuple:
        dc, dh, dpeephole, lost = grads
        saved, dy, dc_out, live, clear = inputs
        (_, h), pullback = jax.vjp(functools.partial(_new_state, cell=cell), *saved, peephole)
        dnew_c = keep_rows(live, dc if dc_out is None else dc + dc_out)
        dsums, dold_c, dpeephole_here = pullback((dnew_c, keep_rows(live, dh + dy.astype(wide))))
        dsums = keep_rows(live, dsums).astype(x.dtype)
        dc = _materialize(keep_rows(live, drop_rows(clear, dold_c), dc), unroll)
        dh = keep_rows(live, drop_rows(clear, dot(dsums, transposed, cell)), dh)
        if isinstance(peephole, tuple):
            dpeephole_here = tuple(keep_rows(live, rows) for rows in dpeephole_here)
        terms = dpeephole_here if lost is None else jax.tree.map(jnp.add, dpeephole_here, lost)
        total = jax.tree.map(jnp.add, dpeephole, terms)
        if lost is not None:  # Kahan summation.
            lost = jax.tree.map(lambda term, new, old: term - (new - old), terms, total, dpeephole)
        return (dc, dh, total, lost), (_to_bits(dsums), _to_bits(h.astype(x.dtype)))

    zeros = jax.tree.map(jnp.zeros_like, peephole)
    grads = dc, dh.astype(wide), zeros, zeros if may_drift(x.shape[0], wide) else None
    (dc, dh, dpeephole, _), (dsums, hs) = lax.scan(
        step, grads, (saved, dys, dcs, live, clear), reverse=not reverse, unroll=unroll
    )
    dsums, hs = _from_bits(_materialize(dsums, unroll)), _from_bits(_materialize(hs, unroll))
    old_hs = keep_rows(live, drop_rows(clear, _previous(first_h, hs, live, reverse)))
    dweights = (
        _weight_gradient(keep_rows(live, x), dsums, cell),
        _weight_gradient(old_hs, dsums, cell),
        dsums.sum((0, 1), wide),
        jnp.stack(dpeephole, 1).sum(0) if isinstance(dpeephole, tuple) else dpeephole,
    )
    dx = keep_rows(live, dot(dsums, kernel.T, cell))
    dweights, dh, dx = jax.tree.map(lambda grad: grad.astype(x.dtype), (dweights, dh, dx))
    return dweights, (dc, dh), dx, None, None


_lstm.defvjp(_forward, _backward)


def _materialize(array: Array, unroll: int) -> Array:
    """Keep XLA from fusing unrolled steps into all that follows them, which is slow to compile."""
    return array if unroll == 1 else lax.optimization_barrier(array)


def _to_bits(array: Array) -> Array:
    """On a CPU, a scan in jax 0.10.2 widens all of a bfloat16 output at each step. Stack bits."""
    return lax.bitcast_convert_type(array, jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _from_bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.bfloat16) if array.dtype == jnp.uint16 else array


def _takes_one_tanh(cell: CellOptions, peephole: Peephole) -> bool:
    return peephole is None and {cell.gate_fn.name, cell.activation_fn.name} <= set(_TANH_SCALES)


def _new_state(sums: Array, c: Array, peephole: Peephole, cell: CellOptions) -> Carry:
    """`apply_gates`, with one tanh for all four gates if it can: on a CPU that is much faster."""
    if not _takes_one_tanh(cell, peephole):
        new = apply_gates(sums, c, peephole, cell)
        return new.c, new.h

    def for_each_gate(*values: float) -> np.ndarray:
        return np.repeat(np.array([values], sums.dtype), c.shape[1], axis=1)

    if cell.forget_bias:
        sums = sums + for_each_gate(0.0, cell.forget_bias, 0.0, 0.0)
    gate, activation = _TANH_SCALES[cell.gate_fn.name], _TANH_SCALES[cell.activation_fn.name]
    scale = for_each_gate(gate, gate, activation, gate)
    i, f, g, o = jnp.split(scale * jnp.tanh(scale * sums) + (1 - scale), 4, axis=1)
    c = clip(f * c + i * g, cell.cell_clip)
    return c, o * cell.activation_fn.forward(c)


def _previous(first_h: Array, hs: Array, live: Flags, reverse: bool) -> Array:
    """The h that reached each step: that of the last live step before it, or else the first."""
    if reverse:
        return _previous(first_h, hs[::-1], None if live is None else live[::-1], False)[::-1]
    shifted = jnp.concatenate([first_h[None], hs[:-1]])
    if live is None:
        return shifted
    follows_live = jnp.roll(live, 1, axis=0)
    source = lax.cummax(jnp.where(follows_live, jnp.arange(live.shape[0])[:, None], 0))
    return jnp.take_along_axis(shifted, source[..., None], axis=0, mode="promise_in_bounds")


def _weight_gradient(inputs: Array, dsums: Array, cell: CellOptions) -> Array:
    # Fused with a transpose, what comes before this product can abort jax 0.12.1's CPU compiler.
    inputs = lax.optimization_barrier(inputs)
    # Merging T and B into one axis would make XLA gather a sharded batch.
    wide = dtypes.accumulator(inputs.dtype)
    return jnp.einsum(
        "tbi,tbg->ig", inputs, dsums, precision=cell.precision, preferred_element_type=wide
    )
