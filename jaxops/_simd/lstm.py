"""The LSTM kernel for CPUs: when it applies, how it shares out work, and its derivative."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from jaxops._simd import library
from jaxops._simd.call import call_in_float32

Weights = tuple[Array, Array, Array, Array | None]  # kernel, recurrent kernel, bias, peephole
Carry = tuple[Array, Array]  # c, h
Outputs = tuple[Carry, Array, Array | None]  # the final carry, every h, every c

_ACTIVATIONS = ("sigmoid", "relu", "tanh", "linear")  # In the order of src/activations.h.

# The multiply-adds that pay for waking a thread, and for a team's barrier in every round.
_WORK_PER_THREAD = 2**20
_WORK_PER_ROUND = 2**18

# Each group reads all the weights in every round, so it needs enough sequences to pay for that.
_MAX_CACHED_HIDDEN = 128  # Up to here the weights stay in the cache, and one sequence is enough.
_HIDDEN_PER_SEQUENCE = 32  # Beyond it, a group needs a sequence for every so many units.
_SINGLE_STEP_GROUP = 64  # The sequences that a group needs if it has only one round.

# Each group after the first sums its own copy of the weights' gradients. Together they may take
# this many floats (64 MiB), but one copy is allowed at any size.
_MAX_COPIES_SIZE = 2**24


class SimdLSTMConfig(NamedTuple):
    """How to run the kernel. src/lstm/schedule.h explains groups, rounds and chunks."""

    width: str  # One of `library.widths()`.
    time_major: bool  # The layout that the caller's arrays really have in memory.
    max_groups: int  # Threads go first to separate groups of sequences, up to this many,
    max_team: int  # and then up to this many share each group, counting threads that join late.
    chunk_steps: int  # The most steps in a chunk, over all its sequences.


def plan(
    *,
    steps: int,
    batch: int,
    in_features: int,
    hidden: int,
    dtype: DTypeLike,
    cell: Any,
    time_major: bool = True,
) -> SimdLSTMConfig | str:
    """Return a configuration for these sizes, or the reason why the kernel cannot run them."""
    if cell.gate_fn.name not in _ACTIVATIONS or cell.activation_fn.name not in _ACTIVATIONS:
        return f"the SIMD kernel has no custom activations, only {', '.join(_ACTIVATIONS)}"
    best = library.widest(floats=[jnp.dtype(dtype)])
    if isinstance(best, str):
        return best

    recurrent_size = 4 * hidden * hidden
    weights_size = 4 * hidden * in_features + recurrent_size
    # Fewer than four sequences take as long as four: the time goes on reading the weights.
    threads = max(1, steps * max(batch, 4) * weights_size // _WORK_PER_THREAD)
    team = max(batch, 4) * (recurrent_size if steps > 1 else weights_size) // _WORK_PER_ROUND
    smallest_group = 1 if hidden <= _MAX_CACHED_HIDDEN else hidden // _HIDDEN_PER_SEQUENCE
    groups = batch // (smallest_group if steps > 1 else _SINGLE_STEP_GROUP)
    copies = max(1, _MAX_COPIES_SIZE // weights_size)
    return SimdLSTMConfig(
        width=best.width,
        time_major=time_major,
        max_groups=min(max(groups, 1), 1 + copies, threads),
        max_team=min(max(team, 1), threads),
        # Short chunks fit the L2 cache beside small weights. Long chunks reread large weights less.
        chunk_steps=96 if weights_size <= 2**17 else 512,
    )


def lstm(
    weights: Weights,
    carry: Carry,
    x: Array,
    live: Array | None,
    clear: Array | None,
    *,
    cell: Any,
    reverse: bool,
    return_cells: bool,
    config: SimdLSTMConfig,
) -> Outputs:
    """Run the LSTM over time-major `x`, skipping steps that are not `live`.

    The carry is zeroed before each step in `clear`. 16-bit types are computed in float32, with `h`
    rounded to the type at every step.
    """
    attributes = {  # `Options` in src/lstm/lstm.h.
        "gate_fn": np.int32(_ACTIVATIONS.index(cell.gate_fn.name)),
        "activation_fn": np.int32(_ACTIVATIONS.index(cell.activation_fn.name)),
        "cell_clip": np.float32(cell.cell_clip or 0),  # 0 is off.
        "h_type": np.int32(library.FLOATS.index(x.dtype.name)),
        "reverse": bool(reverse),
        "time_major": bool(config.time_major),
        "max_groups": np.int64(config.max_groups),
        "max_team": np.int64(config.max_team),
        "chunk_steps": np.int64(config.chunk_steps),
    }
    kernel, recurrent_kernel, bias, peephole = weights
    if cell.forget_bias:
        offsets = np.array([0, cell.forget_bias, 0, 0], np.float32)
        bias = bias.astype(jnp.float32) + np.repeat(offsets, len(recurrent_kernel))
    inputs = _Inputs((kernel, recurrent_kernel, bias, peephole), carry, x, live, clear)
    return _lstm(_Static(config, return_cells, tuple(attributes.items())), inputs)


class _Static(NamedTuple):
    config: SimdLSTMConfig
    return_cells: bool
    attributes: tuple[tuple[str, Any], ...]


class _Inputs(NamedTuple):
    """The arrays that both passes take first, in the order of src/lstm/handlers.cc."""

    weights: Weights
    carry: Carry
    x: Array
    live: Array | None
    clear: Array | None


@jax.tree_util.register_static
class _Wanted(NamedTuple):
    """Which of the gradients that can be skipped the backward pass must compute."""

    x: bool


def _run_pass(name: str, static: _Static, like: Any, inputs: _Inputs, *more: Any) -> Any:
    """Call the C++ with every array in the caller's own layout, and return results `like` these."""

    def swap_layout(tree: Any) -> Any:
        # This undoes the transpose that made batch-major arrays time-major, and XLA drops both.
        if static.config.time_major:
            return tree
        return jax.tree.map(lambda a: a.swapaxes(0, 1) if a.ndim == 3 else a, tree)

    # Give the flags a third axis, so that `swap_layout` transposes them too.
    live, clear = jax.tree.map(lambda flags: flags[..., None], (inputs.live, inputs.clear))
    args = swap_layout((inputs._replace(live=live, clear=clear), more))
    like = jax.eval_shape(swap_layout, like)
    results = call_in_float32(name, static.config.width, like, args, dict(static.attributes))
    return swap_layout(results)


def _forward(static: _Static, inputs: _Inputs, *, save: bool) -> tuple[Outputs, Array | None]:
    c, h = inputs.carry

    def sequences(size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*inputs.x.shape[:2], size * h.shape[1]), dtype)

    ys = sequences(1, h.dtype)
    cs = sequences(1, c.dtype) if static.return_cells else None
    saved = sequences(5, jnp.float32) if save else None
    return _run_pass("lstm_forward", static, (((c, h), ys, cs), saved), inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lstm(static: _Static, inputs: _Inputs) -> Outputs:
    return _forward(static, inputs, save=False)[0]


def _forward_rule(static: _Static, primals: Any) -> tuple[Outputs, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    outputs, saved = _forward(static, inputs, save=True)
    return outputs, (inputs, saved, _Wanted(x=primals.x.perturbed))


def _backward_rule(static: _Static, residuals: Any, cotangents: Any) -> tuple[_Inputs]:
    inputs, saved, wanted = residuals
    d_carry, *d_sequences = cotangents
    d_carry = [
        jnp.zeros_like(state) if isinstance(d, SymbolicZero) else d
        for state, d in zip(inputs.carry, d_carry, strict=True)
    ]
    d_sequences = [None if isinstance(d, SymbolicZero) else d for d in d_sequences]
    like = (inputs.weights, inputs.carry, inputs.x if wanted.x else None)
    gradients = _run_pass("lstm_backward", static, like, inputs, saved, d_carry, d_sequences)
    return (_Inputs(*gradients, live=None, clear=None),)


_lstm.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
