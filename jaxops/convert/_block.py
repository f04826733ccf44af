"""The block layout of `lstm_block_cell`, TensorFlow and Deeplearning4j: one matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._checks import check
from jaxops._ops.recurrent.stack import Layers, LayersLike, check_layers
from jaxops._ops.recurrent.weights import LSTMWeights
from jaxops.convert._reading import lstm_weights, reorder, weight
from jaxops.convert._writing import only_layer

_GATES = "igfo"  # The block form calls g z.


def from_block(w: Any, b: Any, peephole: Any = None) -> Layers:
    """The one layer of a block LSTM.

    `forget_bias` and `cell_clip` are not weights: give them to the call.

    Args:
        w: [I + H, 4H], with the gates i, z, f, o.
        b: [4H], in that order too.
        peephole: `(wci, wcf, wco)`, each [H], or None.

    >>> ((forward,),) = jaxops.convert.from_block(jnp.ones((3, 4)), jnp.arange(4.0))
    >>> forward.kernel.shape, forward.bias.tolist()
    ((2, 4), [0.0, 2.0, 1.0, 3.0])
    """
    w = weight("w", w, ["I + H", "4H"])
    hidden, extra = divmod(w.shape[1], 4)
    if extra or len(w) < hidden:
        raise ValueError(f"w must have shape [I + H, 4H], got {w.shape}")
    kernel, recurrent_kernel = jnp.split(w, [len(w) - hidden])
    weights = lstm_weights(("w", kernel), ("w", recurrent_kernel), ("b", b))
    if peephole is not None:
        peephole = check.shaped(
            "peephole", weight("peephole", peephole, ["3", "H"]), (3, hidden), "wci, wcf and wco"
        )
    arrays = (reorder(array, _GATES, "ifgo") for array in weights[:3])
    return ((LSTMWeights(*arrays, peephole=peephole),),)


def to_block(layers: LayersLike) -> tuple[Array, Array, tuple[Array, ...] | None]:
    """The `(w, b, peephole)` of `lstm_block_cell` and `lstm_block_time_loop`.

    Args:
        layers: One layer with one direction, as for `stacked_lstm`.

    >>> w, b, peephole = jaxops.convert.to_block([(jaxops.lstm_init(jax.random.key(0), 3, 2),)])
    >>> w.shape, b.shape, peephole
    ((5, 8), (8,), None)
    """
    (kernel, recurrent_kernel, bias, peephole), *backward = only_layer(
        check_layers(layers), "the block layout"
    )
    if backward:
        raise ValueError(
            "layers[0] has a backward direction, which the block layout does not have; "
            "convert each direction by itself, as [(weights,)]"
        )
    w, b = (reorder(a, "ifgo", _GATES) for a in (jnp.concatenate([kernel, recurrent_kernel]), bias))
    return w, b, None if peephole is None else tuple(peephole)
