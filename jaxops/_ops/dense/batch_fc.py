"""A fully connected layer with its own weights in each slot."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._checks import check, dtypes
from jaxops._dispatch import sharding
from jaxops._dispatch.batching import call_with_batch_axes
from jaxops._dispatch.choice import GpuImplementation
from jaxops._dispatch.derivatives import with_reference
from jaxops._dispatch.guard import Function
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.plan import Offer, choose
from jaxops._dispatch.target import Target, find_target
from jaxops._ops.dense import activations


class _FCOptions(NamedTuple):
    """Everything static about one call."""

    activation: activations.Activation | activations.CustomActivation
    slot_axis: int
    precision: lax.Precision | None
    implementation: GpuImplementation | None
    target: Target


def batch_fc(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    activation: activations.ActivationLike = "linear",
    slot_axis: int = 0,
    precision: check.PrecisionLike = None,
    implementation: GpuImplementation | None = None,
) -> Array:
    """`activation(x[s] @ w[s] + b[s])` for every slot `s`.

    These are S independent dense layers, one for each slot, such as an input feature. Each takes a
    batch of N from I features to O.

    Args:
        x: Inputs `[S, N, I]`, or `[N, S, I]` with `slot_axis=1`.
        w: Weights `[S, I, O]`.
        b: Biases `[S, O]`, or None.
        activation: A name in `ACTIVATIONS`, or a function of one slot's `[N, O]`.
        slot_axis: Where the slots are in `x` and in the result: 0 or 1.
        precision: The precision of the product, as a `lax.Precision` or its name.
        implementation: "xla", "pallas", "interpret", or None for the best. The GPU kernel takes
            up to 256 features in and out, and only the activations in `ACTIVATIONS`.

    Returns:
        `[S, N, O]`, or `[N, S, O]` with `slot_axis=1`.

    >>> x = jnp.ones((2, 1, 3))
    >>> w = jnp.stack([jnp.full((3, 2), 1.0), jnp.full((3, 2), -1.0)])
    >>> jaxops.batch_fc(x, w, activation="relu").tolist()
    [[[3.0, 3.0]], [[0.0, 0.0]]]
    """
    check.one_of("slot_axis", slot_axis, (0, 1))
    check.implementation(implementation, GpuImplementation)
    resolved = activations.resolve("activation", activation)
    x = check.ranked("x", x, ("N", "S", "I") if slot_axis else ("S", "N", "I"))
    w = check.ranked("w", w, ("S", "I", "O"))
    slots, out_features = x.shape[slot_axis], w.shape[2]
    w = check.shaped("w", w, (slots, x.shape[2], out_features), "[S, I, O], to match x")
    if b is not None:
        b = check.shaped("b", b, (slots, out_features), "[S, O], to match w")

    target = find_target((x, w, b))
    options = _FCOptions(resolved, slot_axis, check.precision(precision), implementation, target)
    # A caller's function stays outside the jit, so it may hold parameters or be new at each call.
    return (_layer if resolved.name is None else _layer_jit)(x, w, b, options)


def _layer(x: Array, w: Array, b: Array | None, options: _FCOptions) -> Array:
    x, w, b = sharding.shard_alike((x, [options.slot_axis]), (w, [0]), (b, [0]))
    default = None if options.target.platform == "gpu" else "xla"
    if (options.implementation or default) == "xla" or options.activation.name is None:
        return _choose_and_run(x, w, b, options)
    # For a kernel, a `vmap` over x alone must add rows, and not a gradient of w for each example.
    batch_axis = 1 - options.slot_axis
    return call_with_batch_axes(
        lambda x, w, b: [_choose_and_run(x, w, b, options)],
        sharding.vary_alike((x, w, b)),
        in_axes=(batch_axis, None, None),
        out_axes=(batch_axis,),
    )[0]


_layer_jit = jax.jit(_layer, static_argnames="options")


def _choose_and_run(x: Array, w: Array, b: Array | None, options: _FCOptions) -> Array:
    """The layer on x [S, *batch, I], or [*batch, S, I]."""
    mesh, dtype = options.target.mesh, jnp.result_type(*jax.tree.leaves((x, w, b)))
    slot_axis = x.ndim - 2 if options.slot_axis else 0
    batch_axes = [axis for axis in range(x.ndim - 1) if axis != slot_axis]
    spec = sharding.batch_spec(mesh, x, [*batch_axes, slot_axis])
    shape = sharding.local_shape(mesh, x.shape, spec)
    problem = {
        "dtype": dtype,
        "slots": shape[slot_axis],
        "batch": math.prod(shape[axis] for axis in batch_axes),
        "in_features": w.shape[1],
        "out_features": w.shape[2],
        # Unaligned rows must be padded first, which may make XLA the faster.
        "aligned": all(size * dtype.itemsize % 16 == 0 for size in w.shape[1:]),
    }
    static = {"activation": options.activation, "precision": options.precision}
    rule = Rule(streamed=("slots", "batch"), activations=activations.IN_KERNELS)
    offer = Offer("batch_fc", problem, _xla_wins(x, w), rule, options=static)
    sizes = *x.shape, w.shape[2]
    plan = choose("batch_fc", options.implementation, options.target, sizes, gpu=offer)
    x, plain = plan.recorded(x), functools.partial(_plain, options=options)
    if plan.kernel is None:
        return plain(x, w, b)

    kernel = functools.partial(
        plan.kernel, activation=options.activation, slot_axis=options.slot_axis
    )
    run = with_reference(_with_batch_axes(kernel, options.slot_axis), plain, plan.guard(plain))
    rows, slots = PartitionSpec(*spec), PartitionSpec(spec[slot_axis])
    run = sharding.per_device(run, (rows, slots, slots), rows)
    return run(*jax.tree.map(lambda array: array.astype(dtype), (x, w, b)))


def _xla_wins(x: Array, w: Array) -> str | None:
    if any(jax.typeof(x).sharding.spec[-1:]) or any(jax.typeof(w).sharding.spec[1:]):
        return "the features are sharded, and the GPU kernel would gather them"
    return None


def _with_batch_axes(kernel: Function, slot_axis: int) -> Function:
    """`kernel` on one device, for any number of batch axes."""

    def flattened(x: Array, w: Array, b: Array | None) -> Array:
        y = kernel(lax.collapse(x, 1 - slot_axis, x.ndim - 1 - slot_axis), w, b)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    return flattened


def _plain(x: Array, w: Array, b: Array | None, options: _FCOptions) -> Array:
    slot_axis = options.slot_axis
    if x.ndim > 3:
        return jax.vmap(lambda x: _plain(x, w, b, options), 1 - slot_axis, 1 - slot_axis)(x)
    sums = _affine(x, w, b, slot_axis=slot_axis, precision=options.precision)
    y = jax.vmap(options.activation.forward, slot_axis, slot_axis)(sums)
    dtype = jnp.result_type(*jax.tree.leaves((x, w, b)))
    return y.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else y


@functools.partial(jax.jit, static_argnames=("slot_axis", "precision"))
def _affine(
    x: Array, w: Array, b: Array | None, *, slot_axis: int, precision: lax.Precision | None
) -> Array:
    dtype = jnp.result_type(*jax.tree.leaves((x, w, b)))
    wide = dtypes.accumulator(dtype)

    def dense(x: Array, w: Array, b: Array | None) -> Array:
        x, w = x.astype(dtype), w.astype(dtype)
        y = jnp.dot(x, w, precision=precision, preferred_element_type=wide)
        return y if b is None else y + b.astype(wide)[None]

    return jax.vmap(dense, (slot_axis, 0, 0), slot_axis)(x, w, b)
