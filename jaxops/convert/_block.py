"""The block layout of `lstm_block_cell`, TensorFlow and Deeplearning4j: one matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._ops.recurrent.block import BLOCK_GATES, as_lstm_weights, check_block_weights
from jaxops._ops.recurrent.kinds import GRU, kind_of
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import reorder_gates
from jaxops.convert._reading import weight
from jaxops.convert._writing import copied, only_layer


def from_block(w: Any, b: Any, peephole: Any = None) -> Layers:
    """The one layer of a block LSTM.

    `forget_bias` and `cell_clip` are not weights: give them to the call.

    Args:
        w: `[I + H, 4H]`, with the gates i, z, f, o.
        b: `[4H]`, in that order too.
        peephole: `(wci, wcf, wco)`, each `[H]`, or None.

    >>> ((forward,),) = jaxops.convert.from_block(jnp.ones((3, 4)), jnp.arange(4.0))
    >>> forward.kernel.shape, forward.bias.tolist()
    ((2, 4), [0.0, 2.0, 1.0, 3.0])
    """
    w, b = weight("w", w, ["I + H", "4H"]), weight("b", b, ["4H"])
    peephole = None if peephole is None else weight("peephole", peephole, ["3", "H"])
    return ((as_lstm_weights(check_block_weights(w, b, peephole, in_features=None)),),)


def to_block(layers: LayersLike) -> tuple[Array, Array, tuple[Array, ...] | None]:
    """The `(w, b, peephole)` of `lstm_block_cell` and `lstm_block_time_loop`.

    Args:
        layers: One layer with one direction, as for `stacked_lstm`. A GRU raises `ValueError`.

    >>> w, b, peephole = jaxops.convert.to_block([(jaxops.lstm_init(jax.random.key(0), 3, 2),)])
    >>> w.shape, b.shape, peephole
    ((5, 8), (8,), None)
    """
    layers = check_layers(layers)
    if kind_of(layers[0][0]) is GRU:
        raise ValueError("layers holds a GRU, and the block layout is only for an LSTM")
    (kernel, recurrent_kernel, bias, peephole), *backward = only_layer(layers, "the block layout")
    if backward:
        raise ValueError(
            "layers[0] has a backward direction, which the block layout does not have; "
            "convert each direction by itself, as [(weights,)]"
        )
    w = jnp.concatenate([kernel, recurrent_kernel])
    w, b = (reorder_gates(array, "ifgo", BLOCK_GATES) for array in (w, bias))
    return copied((w, b, None if peephole is None else tuple(peephole)))
