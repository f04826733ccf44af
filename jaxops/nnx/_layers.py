"""`BatchFC`, `Embed` and `PReLU` for NNX."""

from collections.abc import Mapping
from typing import Any, Literal, Required, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PromoteDtypeFn
from jax import Array
from jax.typing import ArrayLike

from jaxops import batch_fc, embedding_bag, embedding_lookup
from jaxops._checks import check
from jaxops._dispatch.choice import GpuImplementation, Implementation
from jaxops._flax import layers
from jaxops._ops.dense.activations import ActivationLike


class BatchFC(nnx.Module):
    """A `flax.nnx.Linear` for each slot, run by `jaxops.batch_fc`.

    The parameters are `kernel` `[S, I, O]` and `bias` `[S, O]`, and each initialiser is called once
    with that shape. S is the number of slots, and N below is the batch size. The default kernel is
    LeCun normal with a fan-in of I.

    >>> layer = BatchFC(4, 3, 8, activation="relu", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 3))).shape
    (4, 10, 8)

    `activation`, `slot_axis`, `precision` and `implementation` are as in `jaxops.batch_fc`, and
    the other options as in `flax.nnx.Linear`.
    """

    def __init__(
        self,
        num_slots: int,
        in_features: int,
        out_features: int,
        *,
        activation: ActivationLike = "linear",
        slot_axis: int = 0,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: check.PrecisionLike = None,
        kernel_init: Initializer = layers.PER_SLOT_LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: GpuImplementation | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        shape = layers.kernel_shape(num_slots, in_features, out_features)
        kernel = kernel_init(rngs.params(), shape, param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: nnx.Param[Array] | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), (num_slots, out_features), param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

        self.num_slots = num_slots
        self.in_features = in_features
        self.out_features = out_features
        self.activation = activation
        self.slot_axis = slot_axis
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.implementation: GpuImplementation | None = implementation

    def __call__(self, inputs: ArrayLike) -> Array:
        """Maps `[S, N, I]` to `[S, N, O]`, or `[N, S, I]` to `[N, S, O]` with `slot_axis=1`."""
        bias = None if self.bias is None else self.bias[...]
        inputs = layers.slot_inputs(inputs, self.slot_axis, self.num_slots, self.in_features)
        arrays = inputs, self.kernel[...], bias
        return batch_fc(
            *promote_dtype(arrays, dtype=self.dtype),  # pyright: ignore[reportArgumentType]
            activation=self.activation,
            slot_axis=self.slot_axis,
            precision=self.precision,
            implementation=self.implementation,
        )


class _EmbedOptions(TypedDict, total=False):
    dtype: Dtype | None
    param_dtype: Dtype
    embedding_init: Initializer
    promote_dtype: PromoteDtypeFn
    rngs: Required[nnx.Rngs]
    embedding_metadata: Mapping[str, Any]


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, run by `jaxops.embedding_lookup`, with `bag` to pool the rows.

    Arguments, state and `attend` are Flax's. A negative id is padding, and reads zeros. `dtype`
    casts the rows that were read, not the table.

    >>> embed = Embed(100, 8, rngs=nnx.Rngs(0))
    >>> ids = jnp.array([[3, 7, -1], [5, -1, -1]])
    >>> embed(ids).shape, embed.bag(ids, combiner="mean").shape
    ((2, 3, 8), (2, 8))

    Args:
        num_embeddings: The number of rows.
        features: The width of a row.
        implementation: The one that `bag` uses, as in `jaxops.embedding_bag`.
        **flax_options: As in `flax.nnx.Embed`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        implementation: Implementation | None = None,
        **flax_options: Unpack[_EmbedOptions],
    ) -> None:
        super().__init__(num_embeddings, features, **flax_options)
        self.implementation: Implementation | None = implementation

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> Array:
        """The row of each id in `inputs`."""
        rows = self._cast(embedding_lookup(self.embedding[...], inputs))
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

    def bag(
        self,
        ids: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        combiner: Literal["sum", "mean"] = "sum",
    ) -> Array:
        """The rows pooled over the last axis of `ids`, as in `jaxops.embedding_bag`."""
        table = self.embedding[...]
        pooled = embedding_bag(
            table, ids, weights=weights, combiner=combiner, implementation=self.implementation
        )
        return self._cast(pooled)

    def _cast(self, rows: Array) -> Array:
        return self.promote_dtype((rows,), dtype=self.dtype, inexact=False)[0]


class _PReLUOptions(TypedDict, total=False):
    dtype: Dtype | None
    promote_dtype: PromoteDtypeFn
    negative_slope_metadata: Mapping[str, Any]


class PReLU(nnx.PReLU):
    """`flax.nnx.PReLU`, run by `jaxops.prelu`, with one slope or several.

    >>> PReLU(0.5, num_slopes=2)(jnp.array([-2.0, 3.0, -4.0, 1.0])).tolist()
    [-1.0, 3.0, -2.0, 1.0]

    Args:
        negative_slope_init: The initial value of every slope.
        num_slopes: K, for slopes `[K]` that cover the last axis in K equal blocks. With None the
            slope is a scalar, as in Flax.
        **flax_options: As in `flax.nnx.PReLU`.
    """

    def __init__(
        self,
        negative_slope_init: float = 0.01,
        *,
        num_slopes: int | None = None,
        param_dtype: Dtype = jnp.float32,
        **flax_options: Unpack[_PReLUOptions],
    ) -> None:
        slopes: Any = layers.initial_slopes(negative_slope_init, num_slopes, param_dtype)
        super().__init__(slopes, param_dtype=param_dtype, **flax_options)
        self.num_slopes = num_slopes

    def __call__(self, inputs: ArrayLike) -> Array:
        inputs, slope = check.array("inputs", inputs), self.negative_slope[...]
        if self.dtype is not None:
            inputs, slope = self.promote_dtype((inputs, slope), dtype=self.dtype)
        return layers.prelu_in_input_type(inputs, slope)
