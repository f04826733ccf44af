"""What the NNX and Linen `BatchFC` and `PReLU` share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import check
from jaxops._ops.dense.per_channel import prelu

# Without `batch_axis`, the number of slots would count towards the fan-in.
PER_SLOT_LECUN_NORMAL = jax.nn.initializers.lecun_normal(batch_axis=0)


def kernel_shape(num_slots: int, in_features: int, out_features: int) -> check.Shape:
    sizes = {"num_slots": num_slots, "in_features": in_features, "out_features": out_features}
    return tuple(check.integer(name, size, at_least=1) for name, size in sizes.items())


def ranked_inputs(inputs: ArrayLike, slot_axis: int) -> Array:
    check.one_of("slot_axis", slot_axis, (0, 1))
    return check.ranked("inputs", inputs, ("N", "S", "I") if slot_axis else ("S", "N", "I"))


def slot_inputs(inputs: ArrayLike, slot_axis: int, num_slots: int, in_features: int) -> Array:
    """Checked here, since the error from `batch_fc` would name the weights."""
    inputs = ranked_inputs(inputs, slot_axis)
    batch = inputs.shape[1 - slot_axis]
    shape = (batch, num_slots, in_features) if slot_axis else (num_slots, batch, in_features)
    return check.shaped("inputs", inputs, shape, "to match the layer")


def initial_slopes(value: float, num_slopes: int | None, dtype: DTypeLike) -> Array:
    """Without `num_slopes` it is a scalar, as in Flax's checkpoints."""
    shape = () if num_slopes is None else (check.integer("num_slopes", num_slopes, at_least=1),)
    if callable(value):
        raise TypeError("negative_slope_init must be a number, as in Flax, got a function")
    return jnp.full(shape, value, dtype)


def prelu_in_input_type(inputs: ArrayLike, slope: Array) -> Array:
    """As in Flax, float32 slopes do not widen 16-bit inputs."""
    inputs = check.array("inputs", inputs)
    is_float = jnp.issubdtype(inputs.dtype, jnp.floating)
    return prelu(inputs, jnp.asarray(slope, inputs.dtype) if is_float else slope)
