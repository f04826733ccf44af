"""A fully connected layer with its own weights in each slot."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._dispatch.choice import record_no_kernel
from jaxops._ops import activations, checks, dtypes


def batch_fc(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    activation: activations.ActivationLike = "linear",
    slot_axis: int = 0,
    precision: checks.PrecisionLike = None,
    implementation: Literal["xla"] | None = None,
) -> Array:
    """`activation(x[s] @ w[s] + b[s])` for every slot `s`.

    Args:
        x: Inputs [S, N, I], or [N, S, I] with `slot_axis=1`.
        w: Weights [S, I, O].
        b: Biases [S, O], or None.
        activation: A name in `ACTIVATIONS`, or a function of one slot's [N, O].
        slot_axis: Where the slots are in `x` and in the result: 0 or 1.
        precision: Of the product: a `lax.Precision`, or its name.
        implementation: None or "xla", which are the same.

    Returns:
        [S, N, O], or [N, S, O] with `slot_axis=1`.

    >>> x = jnp.ones((2, 1, 3))
    >>> w = jnp.stack([jnp.full((3, 2), 1.0), jnp.full((3, 2), -1.0)])
    >>> jaxops.batch_fc(x, w, activation="relu").tolist()
    [[[3.0, 3.0]], [[0.0, 0.0]]]
    """
    checks.one_of("slot_axis", slot_axis, (0, 1))
    checks.one_of("implementation", implementation, (None, "xla"))
    resolved = activations.resolve("activation", activation)
    x = checks.ranked("x", x, ("N", "S", "I") if slot_axis else ("S", "N", "I"))
    w = checks.ranked("w", w, ("S", "I", "O"))
    slots, out_features = x.shape[slot_axis], w.shape[2]
    w = checks.shaped("w", w, (slots, x.shape[2], out_features), "[S, I, O], to match x")
    if b is not None:
        b = checks.shaped("b", b, (slots, out_features), "[S, O], to match w")

    # A caller's function stays outside the jit, so it may hold parameters or be new at each call.
    layer = _layer if resolved.name is None else _jitted_layer
    return layer(x, w, b, resolved.forward, slot_axis, checks.precision(precision))


def _layer(
    x: Array,
    w: Array,
    b: Array | None,
    activation: Callable[[Array], Array],
    slot_axis: int,
    precision: lax.Precision | None,
) -> Array:
    sums = _affine(x, w, b, slot_axis=slot_axis, precision=precision)
    y = jax.vmap(activation, slot_axis, slot_axis)(sums)
    dtype = jnp.result_type(*jax.tree.leaves((x, w, b)))
    return y.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else y


_jitted_layer = jax.jit(_layer, static_argnums=(3, 4, 5))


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

    return jax.vmap(dense, (slot_axis, 0, 0), slot_axis)(record_no_kernel("batch_fc", x), w, b)
