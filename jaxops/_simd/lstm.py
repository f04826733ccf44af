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

Weights = tuple[Array, Array, Array, Array | None]  # kernel, recurrent kernel, bias, peephole
Carry = tuple[Array, Array]  # c, h
Outputs = tuple[Carry, Array, Array | None]  # the final carry, every h, every c

_ACTIVATIONS = ("sigmoid", "relu", "tanh", "linear")  # In the order of src/activations.h.
_DTYPES = ("float32", "bfloat16", "float16")


class Config(NamedTuple):
    """How to run the kernel. src/lstm/schedule.h explains groups, rounds and chunks."""

    width: str  # One of `library.widths()`.
    time_major: bool  # The layout that the caller's arrays really have in memory.
    max_groups: int  # Threads go first to separate groups of sequences, up to this many,
    max_team: int  # and then up to this many share each group.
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
) -> Config | str:
    """Return a configuration for these sizes, or the reason why the kernel cannot run them."""
    if jnp.dtype(dtype).name not in _DTYPES:
        return f"the SIMD kernel takes {', '.join(_DTYPES)}, not {jnp.dtype(dtype).name}"
    if cell.gate_fn.name not in _ACTIVATIONS or cell.activation_fn.name not in _ACTIVATIONS:
        return f"the SIMD kernel has no custom activations, only {', '.join(_ACTIVATIONS)}"
    if reason := library.unavailable():
        return reason

    recurrent_size = 4 * hidden * hidden
    threads = steps * batch * (4 * hidden * in_features + recurrent_size) // 2**20
    sequences_per_group = 1 if recurrent_size <= 2**17 else 32
    return Config(
        width=library.widths()[0],
        time_major=time_major,
        max_groups=max(1, min(threads, batch // sequences_per_group)),
        max_team=max(1, min(threads, max(batch, 4) * recurrent_size // 2**17)),
        chunk_steps=256,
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
    config: Config,
) -> Outputs:
    """Run the LSTM over time-major `x`, skipping steps that are not `live`.

    The carry is zeroed before each step in `clear`. 16-bit types are computed in float32, with `h`
    rounded at every step as if it were stored.
    """

    def swap_layout(sequences: Any) -> Any:
        # This undoes the transpose that made batch-major arrays time-major, and XLA drops both.
        return sequences if config.time_major else jax.tree.map(_swap_time_and_batch, sequences)

    options = _Options(
        gate_fn=np.int32(_ACTIVATIONS.index(cell.gate_fn.name)),
        activation_fn=np.int32(_ACTIVATIONS.index(cell.activation_fn.name)),
        cell_clip=np.float32(cell.cell_clip or 0),
        dropped_bits=np.int32(jnp.finfo(jnp.float32).nmant - jnp.finfo(x.dtype).nmant),
        reverse=bool(reverse),
        time_major=bool(config.time_major),
        max_groups=np.int64(config.max_groups),
        max_team=np.int64(config.max_team),
        chunk_steps=np.int64(config.chunk_steps),
    )
    static = _Static(config.width, return_cells, options)
    x, live, clear = swap_layout((x, live, clear))
    c_dtype = carry[0].dtype
    (kernel, recurrent_kernel, bias, peephole), carry = _astype((weights, carry), jnp.float32)
    if cell.forget_bias:
        bias += np.repeat(np.float32([0, cell.forget_bias, 0, 0]), len(recurrent_kernel))
    inputs = _Inputs(
        live, clear, (kernel, recurrent_kernel, bias, peephole), tuple(carry), _astype(x, "float32")
    )
    (c, h), ys, cs = _lstm(static, inputs)
    ys, cs = swap_layout((ys, cs))
    return (c.astype(c_dtype), h.astype(x.dtype)), ys.astype(x.dtype), _astype(cs, c_dtype)


def _swap_time_and_batch(array: Array) -> Array:
    return array.swapaxes(0, 1)


def _astype(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), tree)


class _Options(NamedTuple):
    """`Options` in src/lstm/lstm.h."""

    gate_fn: np.int32
    activation_fn: np.int32
    cell_clip: np.float32  # 0 is off.
    dropped_bits: np.int32  # How much shorter the mantissa of h is than float32's.
    reverse: bool
    time_major: bool
    max_groups: np.int64
    max_team: np.int64
    chunk_steps: np.int64


class _Static(NamedTuple):
    width: str
    return_cells: bool
    options: _Options


class _Inputs(NamedTuple):
    """The arrays that both passes take first, in the order of src/lstm/handlers.cc."""

    live: Array | None
    clear: Array | None
    weights: Weights
    carry: Carry
    x: Array


@jax.tree_util.register_static
class _Wanted(NamedTuple):
    """Which of the gradients that can be skipped the backward pass must compute."""

    x: bool


def _call(kernel: str, static: _Static, results: Any, inputs: _Inputs, *more: Any) -> Any:
    """Call a pass with pytrees. None, in `results` too, reaches the C++ as an empty array."""
    flags = [np.zeros(0, bool) if flag is None else flag for flag in inputs[:2]]
    absent = np.zeros(0, np.float32)
    floats = jax.tree.leaves((inputs[2:], more), is_leaf=_is_none)
    result_types, tree = jax.tree.flatten(results, is_leaf=_is_none)
    call = jax.ffi.ffi_call(
        library.target(kernel, static.width),
        [_float32(0) if like is None else _float32(*like.shape) for like in result_types],
        vmap_method="sequential",
    )
    arrays = call(*flags, *(absent if x is None else x for x in floats), **static.options._asdict())
    return tree.unflatten(
        None if like is None else array for like, array in zip(result_types, arrays, strict=True)
    )


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _forward(static: _Static, inputs: _Inputs, *, save: bool) -> tuple[Outputs, Array | None]:
    positions, hidden = inputs.x.shape[:2], inputs.carry[0].shape[1]
    ys = _float32(*positions, hidden)
    outputs = (inputs.carry, ys, ys if static.return_cells else None)
    saved = _float32(*positions, 5 * hidden) if save else None
    return _call("lstm_forward", static, (outputs, saved), inputs)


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
    d_carry = [jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in d_carry]
    d_sequences = [None if isinstance(d, SymbolicZero) else d for d in d_sequences]
    like = (inputs.weights, inputs.carry, inputs.x if wanted.x else None)
    gradients = _call("lstm_backward", static, like, inputs, saved, d_carry, d_sequences)
    return (_Inputs(None, None, *gradients),)


_lstm.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
