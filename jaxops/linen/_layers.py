"""`BatchFC`, `Embed` and `PReLU` for Linen."""

from typing import Any, Literal

import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxops import batch_fc, embedding_bag, embedding_lookup
from jaxops._checks import check
from jaxops._dispatch.choice import GpuImplementation, Implementation
from jaxops._flax import layers
from jaxops._ops.dense.activations import ActivationLike


class BatchFC(nn.Module):
    """A `flax.linen.Dense` for each slot, run by `jaxops.batch_fc`.

    The parameters are `kernel` `[S, I, O]` and `bias` `[S, O]`, and each initialiser is called once
    with that shape. S is the number of slots, and N below is the batch size. The default kernel is
    LeCun normal with a fan-in of I.

    >>> layer, x = BatchFC(8, activation="relu"), jnp.ones((4, 10, 3))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (4, 10, 8)

    `activation`, `slot_axis`, `precision` and `implementation` are as in `jaxops.batch_fc`, and
    the other attributes as in `flax.linen.Dense`.
    """

    features: int
    activation: ActivationLike = "linear"
    slot_axis: int = 0
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: check.PrecisionLike = None
    kernel_init: Initializer = layers.PER_SLOT_LECUN_NORMAL
    bias_init: Initializer = nn.initializers.zeros
    implementation: GpuImplementation | None = None

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Maps `[S, N, I]` to `[S, N, O]`, or `[N, S, I]` to `[N, S, O]` with `slot_axis=1`."""
        x = layers.ranked_inputs(inputs, self.slot_axis)
        slots, features = x.shape[self.slot_axis], check.integer("features", self.features)
        shape = layers.kernel_shape(slots, x.shape[2], features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (slots, features), self.param_dtype)
        return batch_fc(
            *promote_dtype(x, kernel, bias, dtype=self.dtype),
            activation=self.activation,
            slot_axis=self.slot_axis,
            precision=self.precision,
            implementation=self.implementation,
        )


class Embed(nn.Embed):
    """`flax.linen.Embed`, run by `jaxops.embedding_lookup`, with `bag` to pool the rows.

    Attributes, variables and `attend` are Flax's. A negative id is padding, and reads zeros.
    `dtype` casts the rows that were read, not the table.

    >>> embed, ids = Embed(100, 8), jnp.array([[3, 7, -1], [5, -1, -1]])
    >>> variables = embed.init(jax.random.key(0), ids)
    >>> embed.apply(variables, ids).shape, embed.apply(variables, ids, method="bag").shape
    ((2, 3, 8), (2, 8))

    Attributes:
        implementation: The one that `bag` uses, as in `jaxops.embedding_bag`.
    """

    implementation: Implementation | None = None

    def __call__(self, inputs: ArrayLike) -> Array:
        """The row of each id in `inputs`."""
        return self._cast(embedding_lookup(self.embedding, inputs))

    def bag(
        self,
        ids: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        combiner: Literal["sum", "mean"] = "sum",
    ) -> Array:
        """The rows pooled over the last axis of `ids`, as in `jaxops.embedding_bag`."""
        table = self.embedding
        pooled = embedding_bag(
            table, ids, weights=weights, combiner=combiner, implementation=self.implementation
        )
        return self._cast(pooled)

    @nn.nowrap
    def _cast(self, rows: Array) -> Any:
        return self.promote_dtype(rows, dtype=self.dtype, inexact=False)[0]


class PReLU(nn.PReLU):
    """`flax.linen.PReLU`, run by `jaxops.prelu`, with one slope or several.

    >>> layer, x = PReLU(negative_slope_init=0.5, num_slopes=2), jnp.array([-2.0, 3.0, -4.0, 1.0])
    >>> layer.apply(layer.init(jax.random.key(0), x), x).tolist()
    [-1.0, 3.0, -2.0, 1.0]

    Attributes:
        num_slopes: K, for slopes `[K]` that cover the last axis in K equal blocks. With None the
            slope is a scalar, as in Flax.
        dtype: The type of the result, or None for that of the inputs.
    """

    num_slopes: int | None = None
    dtype: Dtype | None = None

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        options = self.negative_slope_init, self.num_slopes, self.param_dtype
        slope = self.param("negative_slope", lambda _: layers.initial_slopes(*options))
        inputs = check.array("inputs", inputs)
        if self.dtype is not None:
            inputs, slope = promote_dtype(inputs, slope, dtype=self.dtype)
        return layers.prelu_in_input_type(inputs, slope)
