"""Which problems the `batch_fc` kernels accept, and the `custom_vjp` around them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.batch_fc import backward, forward, tiling
from pallas_kernels.batch_fc.pipeline import FCKernelOptions
from pallas_kernels.batching import with_vmap_size
from pallas_kernels.launch import PyTree
from pallas_kernels.options import ActivationProtocol, KernelConfig, reason_against_layer

MAX_FEATURES = 256  # The most rows of one TMA copy, and the most columns of one `wgmma`.

Residuals = tuple[Array, Array, Array | None, Array | None]  # x, w, b and y.


def plan(
    *,
    dtype: DTypeLike,
    slots: int,
    batch: int,
    in_features: int,
    out_features: int,
    aligned: bool,
    activation: ActivationProtocol,
    precision: lax.Precision | None,
    interpret: bool = False,
) -> KernelConfig | str:
    """Return a configuration, or the reason why the kernel declines this problem."""
    del slots, batch, aligned  # Any will do.
    if reason := reason_against_layer(dtype, precision, activation):
        return reason
    if max(in_features, out_features) > MAX_FEATURES:
        return (
            f"the GPU kernel takes up to {MAX_FEATURES} features in and out, "
            f"not {in_features} and {out_features}"
        )
    return KernelConfig(interpret)


def batch_fc(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    activation: ActivationProtocol,
    slot_axis: int,
    config: KernelConfig,
) -> Array:
    """`activation(x[s] @ w[s] + b[s])`, for arrays of one type with no empty axis."""
    return _batch_fc(FCKernelOptions(activation, slot_axis, config.interpret), x, w, b)


def _forward(
    options: FCKernelOptions, x: Array, w: Array, b: Array | None
) -> tuple[Array, Residuals]:
    def run(examples: int, x: Array, w: Array, b: Array | None) -> Array:
        chosen = tiling.for_forward(_sizes(examples, x, w, options.slot_axis))
        return forward.run(_aligned(x), _aligned(w, axes=2), _aligned(b), options, chosen)

    y = with_vmap_size(run)(x, w, b)[..., : w.shape[2]]
    return y, (x, w, b, None if options.activation.name == "linear" else y)


def _backward(options: FCKernelOptions, residuals: Residuals, dy: Array) -> PyTree:
    x, w, b, y = residuals
    has_bias = b is not None

    def run(examples: int, x: Array, w: Array, y: Array | None, dy: Array) -> PyTree:
        sizes = _sizes(examples, x, w, options.slot_axis)
        chosen = tiling.for_backward(sizes, reads_y=y is not None)
        operands = _aligned(x), _aligned(w, axes=2), _aligned(y), _aligned(dy)
        return backward.run(*operands, options, chosen, has_bias=has_bias)

    grads = with_vmap_size(run)(x, w, y, dy)
    return jax.tree.map(lambda grad, a: grad[tuple(map(slice, a.shape))], grads, (x, w, b))


def _sizes(examples: int, x: Array, w: Array, slot_axis: int) -> tiling.FCSizes:
    return tiling.FCSizes(x.dtype, examples * len(w), x.shape[1 - slot_axis], *w.shape[1:])


def _aligned(array: PyTree, axes: int = 1) -> PyTree:
    """Pad the last axes with zeros, because TMA needs each row to be aligned to 16 bytes."""

    def pad(array: Array) -> Array:
        extra = [(0, -size % (16 // array.dtype.itemsize)) for size in array.shape[-axes:]]
        return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + extra)

    return jax.tree.map(pad, array)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _batch_fc(options: FCKernelOptions, x: Array, w: Array, b: Array | None) -> Array:
    return _forward(options, x, w, b)[0]


_batch_fc.defvjp(_forward, _backward)
